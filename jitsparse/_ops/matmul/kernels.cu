// The entries are cut into chunks. Those that lie within one row are summed first, all in parallel,
// so that no thread of the second kernel walks a long row entry by entry. Indices are guarded even
// after find_fault, since the caller owns them.

constexpr int CHUNK = 128;
constexpr int PACK = 4;

template <typename Offset, typename Index>
__global__ void find_fault(const Offset* indptr, const Index* indices, int64 n_rows,
                           int64 n_columns, int64 nnz, int64* fault) {
  FOR_EACH(row, n_rows + 1) {
    const int64 start = indptr[row];
    const bool good = row == n_rows ? start == nnz : start <= indptr[row + 1];
    if (!good || (row == 0 && start != 0)) *fault = 1;
  }
  FOR_EACH(entry, nnz) {
    if (!in_range(indices[entry], n_columns)) *fault = 1;
  }
}

template <typename Real>
struct alignas(PACK * sizeof(Real)) Pack {
  Real lanes[PACK];
};

// Up to PACK neighbouring columns of one row of the result, held in registers.
template <typename Sum>
struct Strip {
  int64 first, width;
  Sum sums[PACK];

  __device__ Strip(int64 pack, int64 width) : first(pack * PACK), width(width), sums() {}

  template <typename Real>
  __device__ bool is_aligned(const Real* matrix) const {
    return width % PACK == 0 && uint64(matrix) % sizeof(Pack<Real>) == 0;
  }

  template <typename Real>
  __device__ void add(Sum scale, const Real* matrix, int64 row) {
    const Real* source = matrix + row * width + first;
    if (is_aligned(matrix)) {
      const Pack<Real> pack = *(const Pack<Real>*)source;
      for (int k = 0; k < PACK; ++k) sums[k] += scale * Sum(pack.lanes[k]);
    } else {
      for (int k = 0; k < PACK; ++k) {
        if (first + k < width) sums[k] += scale * Sum(source[k]);
      }
    }
  }

  template <typename Index, typename Real>
  __device__ void add_entries(const Index* indices, const Real* values, int64 start, int64 stop,
                              const Real* dense, int64 n_columns) {
#pragma unroll 4
    for (int64 entry = start; entry < stop; ++entry) {
      const int64 column = indices[entry];
      if (in_range(column, n_columns)) add(Sum(values[entry]), dense, column);
    }
  }

  template <typename Real>
  __device__ void store(Real* matrix, int64 row) const {
    for (int k = 0; k < PACK; ++k) {
      if (first + k < width) matrix[row * width + first + k] = Real(sums[k]);
    }
  }
};

template <typename Offset, typename Index, typename Real, typename Sum>
__global__ void sum_chunks(const Offset* indptr, const Index* indices, int64 n_rows,
                           int64 n_columns, int64 nnz, const Real* values, const Real* dense,
                           int64 width, Sum* partials) {
  const int64 packs = (width + PACK - 1) / PACK;
  FOR_EACH(thread, nnz / CHUNK * packs) {
    const int64 chunk = thread / packs, start = chunk * CHUNK;
    if (indptr[locate(indptr, n_rows, start) + 1] < start + CHUNK) continue;
    Strip<Sum> strip(thread % packs, width);
    strip.add_entries(indices, values, start, start + CHUNK, dense, n_columns);
    strip.store(partials, chunk);
  }
}

template <typename Offset, typename Index, typename Real, typename Sum>
__global__ void sum_rows(const Offset* indptr, const Index* indices, int64 n_rows, int64 n_columns,
                         int64 nnz, const Real* values, const Real* dense, int64 width,
                         const Sum* partials, Real* out) {
  const int64 packs = (width + PACK - 1) / PACK;
  FOR_EACH(thread, n_rows * packs) {
    const int64 row = thread / packs, stop = indptr[row + 1];
    int64 start = indptr[row];
    Strip<Sum> strip(thread % packs, width);
    if (0 <= start && stop <= nnz) {
      const int64 first = (start + CHUNK - 1) / CHUNK, last = stop / CHUNK;
      if (first < last) {
        strip.add_entries(indices, values, start, first * CHUNK, dense, n_columns);
        for (int64 chunk = first; chunk < last; ++chunk) strip.add(Sum(1), partials, chunk);
        start = last * CHUNK;
      }
      strip.add_entries(indices, values, start, stop, dense, n_columns);
    }
    strip.store(out, row);
  }
}

// The elements of left @ right.T at the entries.
template <typename Offset, typename Index, typename Real>
__global__ void sample(const Offset* indptr, const Index* indices, int64 n_rows, int64 n_columns,
                       int64 nnz, const Real* left, const Real* right, int64 width, Real* out) {
  using Sum = decltype(Real() * 1.0f);
  FOR_EACH(entry, nnz) {
    const int64 row = locate(indptr, n_rows, entry), column = indices[entry];
    Sum sum = 0;
    if (in_range(column, n_columns)) {
      for (int64 k = 0; k < width; ++k) {
        sum += Sum(left[row * width + k]) * Sum(right[column * width + k]);
      }
    }
    out[entry] = Real(sum);
  }
}
