// A block takes a tile of a row at a time, as cpu.py does. A `Loss` holds the formulas of
// formulas.py, which cuda.py writes out.

enum { TILE = 1024 };
enum { LARGEST, LOGSUMEXP, TOTAL, NORMALISERS };

// The first entry in [start, stop) whose column is at least `column`.
template <typename Index>
__device__ int64 first_from(const Index* indices, int64 start, int64 stop, int64 column) {
  while (start < stop) {
    const int64 middle = (start + stop) / 2;
    if (indices[middle] < column) start = middle + 1;
    else stop = middle;
  }
  return start;
}

// Writes a tile of a gradient, or for an operand that is one row for all, adds it to `sums`.
template <typename Real, typename Sum>
__device__ void deliver(const Sum* tile, int64 size, Sum scale, bool is_full, Real* out,
                        Sum* sums) {
  if (is_full) FOR_EACH_IN_BLOCK(i, size) out[i] = Real(scale * tile[i]);
  else FOR_EACH_IN_BLOCK(i, size) sums[i] += scale * tile[i];
}

// Forward, `sums` gets the sum of each tile of each row. Backward, `wanted` has a bit for each
// operand, and `sums` is (operands, groups, width). With `normalises`, `normalisers` has a row for
// each row, and they stand for the second and third operand.
template <typename Loss, typename Offset, typename Index, typename Sum, typename X, typename A,
          typename B>
__global__ void apply(const Offset* indptr, const Index* indices, const Sum* values, int64 n_rows,
                      int64 width, int64 nnz, const X* x, const A* a, int64 a_stride, const B* b,
                      int64 b_stride, int64 normalises, const Sum* normalisers,
                      int64 needs_counts, int64 groups, int64 wanted, const Sum* grad, X* for_x,
                      A* for_a, B* for_b, Sum* sums, Alarm* alarm) {
  __shared__ Sum tile[Loss::RESULTS][TILE];
  const int64 tiles = (width + TILE - 1) / TILE;
  FOR_EACH_BLOCK(block, groups * tiles) {
    const int64 group = block / tiles, first = block % tiles * TILE;
    const int64 size = width - first < TILE ? width - first : TILE;
    for (int64 row = group; row < n_rows; row += groups) {
      // Applies a formula to one column of the tile, in the type of the target `y`.
      const auto evaluate = [&](int64 i, auto formula, auto y) {
        using Real = decltype(y);
        const Sum* known = normalisers + row * NORMALISERS;
        const int64 column = first + i;
        Real given[] = {Real(x[row * width + column]), Real(a[row * a_stride + column]),
                        Real(b[row * b_stride + column])};
        if (normalises) {
          given[0] -= known[LARGEST], given[1] = known[LOGSUMEXP], given[2] = known[TOTAL];
        }
        Real results[Loss::RESULTS];
        formula(y, given[0], given[1], given[2], results);
        for (int k = 0; k < Loss::RESULTS; ++k) tile[k][i] = Sum(results[k]);
      };
      int64 start = indptr[row], stop = indptr[row + 1];
      if (start < 0 || stop < start || stop > nnz) *alarm = BROKEN_MATRIX, start = stop = 0;
      if (first + size < width) stop = first_from(indices, start, stop, first + size);
      if (first) start = first_from(indices, start, stop, first);

      FOR_EACH_IN_BLOCK(i, size) {
        evaluate(i, [](Sum, auto... rest) { Loss::zero(rest...); }, Sum(0));
      }
      __syncthreads();
      FOR_EACH_IN_BLOCK(k, stop - start) {
        const int64 i = indices[start + k] - first;
        const float64 y = values[start + k];
        if (needs_counts && y < 0) *alarm = NEGATIVE_COUNT;
        if (!in_range(i, size)) *alarm = BROKEN_MATRIX;
        else if (y != 0) evaluate(i, [](auto... all) { Loss::entry(all...); }, y);
      }
      __syncthreads();

      const auto send = [&](int k, bool is_full, auto* out) {
        if (k >= Loss::RESULTS || !(wanted >> k & 1)) return;
        Sum* shared = sums + (k * groups + group) * width + first;
        deliver(tile[k], size, grad[row], is_full, out + row * width + first, shared);
      };
      send(0, true, for_x), send(1, a_stride, for_a), send(2, b_stride, for_b);
      if (!wanted && threadIdx.x < WARP) {
        Sum total = 0;
        for (int64 i = threadIdx.x; i < size; i += WARP) total += tile[0][i];
        total = team_sum<WARP>(total);
        if (!threadIdx.x) sums[row * tiles + first / TILE] = total;
      }
      __syncthreads();
    }
  }
}
