// The entries are cut into pieces. Those that lie within one row are summed first, all in parallel,
// so that no thread of the second kernel walks a long row entry by entry. Indices are guarded even
// after find_fault, since the caller owns them. The guard is a clamp: a branch between the loads
// would keep them from overlapping.

template <typename Offset, typename Index>
__global__ void find_fault(const Offset* indptr, const Index* indices, int64 n_rows,
                           int64 n_columns, int64 nnz, int64 address) {
  Alarm* fault = (Alarm*)address;
  FOR_EACH(row, n_rows + 1) {
    const int64 start = indptr[row];
    const bool good = row == n_rows ? start == nnz : start <= indptr[row + 1];
    if (!good || (row == 0 && start != 0)) *fault = 1;
  }
  bool strayed = false;
#pragma unroll 8
  FOR_EACH(entry, nnz) strayed |= !in_range(indices[entry], n_columns);
  if (strayed) *fault = 1;
}

template <typename Real, int LANES>
struct alignas(LANES * sizeof(Real)) Pack {
  Real lanes[LANES];
};

// LANES neighbouring columns of one row of the result, in the registers of MEMBERS threads, which
// take the entries in turn.
template <int LANES, int MEMBERS, typename Sum>
struct Strip {
  int64 row, first, width;
  int member;
  Sum sums[LANES] = {};
  bool strayed = false;

  static __device__ int64 threads(int64 rows, int64 width) {
    return rows * (width / LANES) * MEMBERS;
  }

  __device__ Strip(int64 thread, int64 width)
      : row(thread / threads(1, width)),
        first((thread - row * threads(1, width)) / MEMBERS * LANES),
        width(width),
        member(thread % MEMBERS) {}

  template <typename Real>
  __device__ void add(Sum scale, const Real* matrix, int64 at) {
    const auto pack = *(const Pack<Real, LANES>*)(matrix + at * width + first);
    for (int k = 0; k < LANES; ++k) sums[k] += scale * Sum(pack.lanes[k]);
  }

  template <typename Index, typename Real>
  __device__ void add_entries(const Index* indices, const Real* values, int64 start, int64 stop,
                              const Real* dense, int64 n_columns) {
#pragma unroll 4
    for (int64 entry = start + member; entry < stop; entry += MEMBERS) {
      const int64 column = indices[entry];
      strayed |= !in_range(column, n_columns);
      add(Sum(values[entry]), dense, in_range(column, n_columns) ? column : 0);
    }
  }

  __device__ void add_rows(const Sum* matrix, int64 start, int64 stop) {
#pragma unroll 4
    for (int64 at = start + member; at < stop; at += MEMBERS) add(Sum(1), matrix, at);
  }

  template <typename Real>
  __device__ void store(Real* matrix, Alarm* alarm) const {
    Pack<Real, LANES> pack;
    for (int k = 0; k < LANES; ++k) pack.lanes[k] = Real(team_sum<MEMBERS>(sums[k]));
    if (!member) *(Pack<Real, LANES>*)(matrix + row * width + first) = pack;
    if (strayed) *alarm = BROKEN_MATRIX;
  }
};

// Calls `work` with the strip of each of this thread's turns. Rows that are not `packed` get a
// thread for each column, and a single column gets a team, so that all reads are coalesced.
template <typename Sum, typename Work>
__device__ void each_strip(int64 rows, int64 width, bool packed, Work work) {
  using Packed = Strip<PACK, 1, Sum>;
  using Plain = Strip<1, 1, Sum>;
  using Shared = Strip<1, TEAM, Sum>;
  if (packed) FOR_EACH(thread, Packed::threads(rows, width)) work(Packed(thread, width));
  else if (width > 1) FOR_EACH(thread, Plain::threads(rows, width)) work(Plain(thread, width));
  else FOR_EACH(thread, Shared::threads(rows, width)) work(Shared(thread, width));
}

template <typename Offset, typename Index, typename Real, typename Sum>
__global__ void sum_pieces(const Offset* __restrict__ indptr, const Index* __restrict__ indices,
                           int64 n_rows, int64 n_columns, int64 nnz,
                           const Real* __restrict__ values, const Real* __restrict__ dense,
                           int64 width, int64 packed, Sum* __restrict__ partials, Alarm* alarm) {
  each_strip<Sum>(nnz / PIECE, width, packed, [&](auto strip) {
    const int64 start = strip.row * PIECE;
    if (indptr[locate(indptr, n_rows, start) + 1] < start + PIECE) return;
    strip.add_entries(indices, values, start, start + PIECE, dense, n_columns);
    strip.store(partials, alarm);
  });
}

template <typename Offset, typename Index, typename Real, typename Sum>
__global__ void sum_rows(const Offset* __restrict__ indptr, const Index* __restrict__ indices,
                         int64 n_rows, int64 n_columns, int64 nnz, const Real* __restrict__ values,
                         const Real* __restrict__ dense, int64 width, int64 packed,
                         const Sum* __restrict__ partials, Real* __restrict__ out, Alarm* alarm) {
  each_strip<Sum>(n_rows, width, packed, [&](auto strip) {
    auto [start, stop] = entries_of(indptr, strip.row, nnz, alarm);
    const int64 first = ceil_div(start, PIECE), last = stop / PIECE;
    if (first < last) {
      strip.add_entries(indices, values, start, first * PIECE, dense, n_columns);
      strip.add_rows(partials, first, last);
      start = last * PIECE;
    }
    strip.add_entries(indices, values, start, stop, dense, n_columns);
    strip.store(out, alarm);
  });
}

// Spreads the entries of a row that lie in the `size` columns from `first` on into `band`. Returns
// a bit for each place that it has filled.
template <typename Index, typename Real, typename Sum>
__device__ uint32 spread(Entries entries, const Index* indices, const Real* values, int64 first,
                         int64 size, Sum* band, Alarm* alarm) {
  uint32 filled = 0;
  for (int64 entry = entries.start; entry < entries.stop; ++entry) {
    const int64 place = indices[entry] - first;
    if (!in_range(place, size)) {
      *alarm = BROKEN_MATRIX;
      continue;
    }
    const bool is_repeated = filled >> place & 1;
    band[place] = (is_repeated ? band[place] : Sum(0)) + Sum(values[entry]);
    filled |= 1u << place;
  }
  return filled;
}

// Writes dense.T @ A for sorted rows, without transposing A. A block takes BAND columns of A, and
// each of its threads one column of `dense`. The block walks down the band, TILE_ROWS rows at a
// time. Places without an entry are skipped, so that an infinity in `dense` makes no NaN there.
template <typename Offset, typename Index, typename Real>
__global__ void sum_bands(const Offset* __restrict__ indptr, const Index* __restrict__ indices,
                          int64 n_rows, int64 n_columns, int64 nnz, const Real* __restrict__ values,
                          const Real* __restrict__ dense, int64 width, Real* __restrict__ out,
                          Alarm* alarm) {
  using Sum = decltype(Real() * 1.0f);
  __shared__ Sum tile[TILE_ROWS][BAND];
  __shared__ uint32 filled[TILE_ROWS];
  const int64 bands = ceil_div(n_columns, BAND);
  const int64 blocks_per_band = ceil_div(width, blockDim.x);
  FOR_EACH_BLOCK(block, bands * blocks_per_band) {
    const int64 first = block / blocks_per_band * BAND;
    const int64 size = lesser(n_columns - first, BAND);
    const int64 dense_column = block % blocks_per_band * blockDim.x + threadIdx.x;
    Sum sums[BAND] = {};
    for (int64 top = 0; top < n_rows; top += TILE_ROWS) {
      const int64 height = lesser(n_rows - top, TILE_ROWS);
      FOR_EACH_IN_BLOCK(i, height) {
        const Entries row = entries_of(indptr, top + i, nnz, alarm);
        const Entries in_band = row.within(indices, first, size, n_columns);
        filled[i] = spread(in_band, indices, values, first, size, tile[i], alarm);
      }
      __syncthreads();
      if (dense_column < width) {
#pragma unroll 4
        for (int i = 0; i < height; ++i) {
          const Sum factor = Sum(dense[(top + i) * width + dense_column]);
#pragma unroll
          for (int place = 0; place < BAND; ++place) {
            if (filled[i] >> place & 1) sums[place] += tile[i][place] * factor;
          }
        }
      }
      __syncthreads();
    }
    if (dense_column < width) {
      Real* out_band = out + dense_column * n_columns + first;
#pragma unroll
      for (int place = 0; place < BAND; ++place) {
        if (place < size) out_band[place] = Real(sums[place]);
      }
    }
  }
}

// One member's share of a dot product.
template <int LANES, typename Sum, typename Real>
__device__ Sum dot(const Real* left, const Real* right, int64 width, int member) {
  Sum sum = 0;
#pragma unroll 4
  for (int64 i = member; i < width / LANES; i += TEAM) {
    const auto a = ((const Pack<Real, LANES>*)left)[i], b = ((const Pack<Real, LANES>*)right)[i];
    for (int k = 0; k < LANES; ++k) sum += Sum(a.lanes[k]) * Sum(b.lanes[k]);
  }
  return sum;
}

// The elements of left @ right.T at the entries, with a team for each.
template <typename Offset, typename Index, typename Real>
__global__ void sample(const Offset* __restrict__ indptr, const Index* __restrict__ indices,
                       int64 n_rows, int64 n_columns, int64 nnz, const Real* __restrict__ left,
                       const Real* __restrict__ right, int64 width, int64 packed,
                       Real* __restrict__ out, Alarm* alarm) {
  using Sum = decltype(Real() * 1.0f);
  FOR_EACH(thread, nnz * TEAM) {
    const int64 entry = thread / TEAM, member = thread % TEAM;
    int64 column = indices[entry];
    if (!in_range(column, n_columns)) *alarm = BROKEN_MATRIX, column = 0;
    const Real *a = left + locate(indptr, n_rows, entry) * width, *b = right + column * width;
    const Sum sum = team_sum<TEAM>(packed ? dot<PACK, Sum>(a, b, width, member)
                                          : dot<1, Sum>(a, b, width, member));
    if (!member) out[entry] = Real(sum);
  }
}
