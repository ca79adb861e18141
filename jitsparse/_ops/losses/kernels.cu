// A block takes a tile of a row at a time, as cpu.py does. A `Loss` holds the formulas of
// formulas.py, which cuda.py writes out.

enum { LARGEST, LOGSUMEXP, TOTAL, NORMALISERS };  // the columns of a cross-entropy's normalisers

// What a loss reads. `a` and `b` may be null, and have a stride of 0 if they are one row for all.
// Unless `normalisers` is null, it has a row for each row, which stands for those two.
template <typename Offset, typename Index, typename Sum, typename X, typename A, typename B>
struct Inputs {
  const Offset* indptr;
  const Index* indices;
  const Sum* values;
  int64 width, nnz, needs_counts;
  const X* x;
  const A* a;
  int64 a_stride;
  const B* b;
  int64 b_stride;
  const Sum* normalisers;

  // Applies a formula to one element, in the type of its target `y`.
  template <typename Real, typename Formula>
  __device__ void evaluate(int64 row, int64 column, Real y, Formula formula, Real* results) const {
    Real first = Real(x[row * width + column]);
    Real second = a ? Real(a[row * a_stride + column]) : 0;
    Real third = b ? Real(b[row * b_stride + column]) : 0;
    if (normalisers) {
      const Sum* known = normalisers + row * NORMALISERS;
      first -= known[LARGEST];
      second = known[LOGSUMEXP];
      third = known[TOTAL];
    }
    formula(y, first, second, third, results);
  }

  // Fills `tile` with the results of `size` columns from `first` on: as if the target were zero
  // throughout, and then at its entries. All threads of the block must call it.
  template <typename Loss>
  __device__ void fill(Sum (*tile)[TILE], int64 row, int64 first, int64 size, Alarm* alarm) const {
    const Entries entries = entries_of(indptr, row, nnz, alarm).within(indices, first, size, width);
    FOR_EACH_IN_BLOCK(i, size) {
      Sum results[Loss::RESULTS];
      evaluate(row, first + i, Sum(0), [](Sum, auto... rest) { Loss::zero(rest...); }, results);
      for (int k = 0; k < Loss::RESULTS; ++k) tile[k][i] = results[k];
    }
    __syncthreads();
    FOR_EACH_IN_BLOCK(offset, entries.stop - entries.start) {
      const int64 entry = entries.start + offset;
      const int64 i = indices[entry] - first;
      const float64 y = values[entry];
      if (needs_counts && y < 0) *alarm = NEGATIVE_COUNT;
      if (!in_range(i, size)) {
        *alarm = BROKEN_MATRIX;
      } else if (y != 0) {
        float64 results[Loss::RESULTS];
        evaluate(row, first + i, y, [](auto... all) { Loss::entry(all...); }, results);
        for (int k = 0; k < Loss::RESULTS; ++k) tile[k][i] = Sum(results[k]);
      }
    }
    __syncthreads();
  }
};

// Writes the sum of each tile of each row.
template <typename Loss, typename Offset, typename Index, typename Sum, typename X, typename A,
          typename B>
__global__ void loss_forward(const Offset* indptr, const Index* indices, const Sum* values,
                             int64 n_rows, int64 width, int64 nnz, int64 needs_counts, const X* x,
                             const A* a, int64 a_stride, const B* b, int64 b_stride,
                             const Sum* normalisers, Sum* tile_sums, Alarm* alarm) {
  __shared__ Sum tile[Loss::RESULTS][TILE];
  const Inputs<Offset, Index, Sum, X, A, B> inputs{
      indptr, indices, values, width, nnz, needs_counts, x, a, a_stride, b, b_stride, normalisers};
  const int64 tiles = ceil_div(width, TILE);
  FOR_EACH_BLOCK(block, n_rows * tiles) {
    const int64 first = block % tiles * TILE;
    const int64 size = lesser(width - first, TILE);
    inputs.template fill<Loss>(tile, block / tiles, first, size, alarm);
    if (threadIdx.x < WARP) {
      Sum total = 0;
      for (int64 i = threadIdx.x; i < size; i += WARP) total += tile[0][i];
      total = team_sum<WARP>(total);
      if (!threadIdx.x) tile_sums[block] = total;
    }
    __syncthreads();
  }
}

// Writes a tile of a gradient from `at` on, or adds it to `sums` from `sums_at` on, whichever of
// the two is not null.
template <typename Real, typename Sum>
__device__ void deliver(const Sum* tile, int64 size, Sum scale, Real* out, int64 at, Sum* sums,
                        int64 sums_at) {
  if (out) FOR_EACH_IN_BLOCK(i, size) out[at + i] = Real(scale * tile[i]);
  if (sums) FOR_EACH_IN_BLOCK(i, size) sums[sums_at + i] += scale * tile[i];
}

// Writes the gradients whose pointers are not null. A `Loss` here holds the formulas of the slopes.
// The rows are dealt out to `groups`. For an operand that is one row for all, each group adds its
// rows' gradients into its own row of `a_sums` or `b_sums`, so no atomics are needed.
template <typename Loss, typename Offset, typename Index, typename Sum, typename X, typename A,
          typename B>
__global__ void loss_backward(const Offset* indptr, const Index* indices, const Sum* values,
                              int64 n_rows, int64 width, int64 nnz, int64 needs_counts, const X* x,
                              const A* a, int64 a_stride, const B* b, int64 b_stride,
                              const Sum* normalisers, const Sum* grad, int64 groups, X* x_grad,
                              A* a_grad, B* b_grad, Sum* a_sums, Sum* b_sums, Alarm* alarm) {
  __shared__ Sum tile[Loss::RESULTS][TILE];
  const Inputs<Offset, Index, Sum, X, A, B> inputs{
      indptr, indices, values, width, nnz, needs_counts, x, a, a_stride, b, b_stride, normalisers};
  const int64 tiles = ceil_div(width, TILE);
  FOR_EACH_BLOCK(block, groups * tiles) {
    const int64 group = block / tiles, first = block % tiles * TILE;
    const int64 size = lesser(width - first, TILE);
    for (int64 row = group; row < n_rows; row += groups) {
      inputs.template fill<Loss>(tile, row, first, size, alarm);
      const int64 at = row * width + first, sums_at = group * width + first;
      deliver(tile[0], size, grad[row], x_grad, at, (Sum*)nullptr, 0);
      if constexpr (Loss::RESULTS > 1) {
        deliver(tile[1], size, grad[row], a_grad, at, a_sums, sums_at);
      }
      if constexpr (Loss::RESULTS > 2) {
        deliver(tile[2], size, grad[row], b_grad, at, b_sums, sums_at);
      }
      __syncthreads();
    }
  }
}
