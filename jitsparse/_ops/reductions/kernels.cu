// A warp for each row, and no atomics, so the sums repeat bit for bit.

template <typename Offset, typename Value, typename Total>
__global__ void add_up_rows(const Offset* indptr, const Value* values, int64 n_rows, int64 nnz,
                            Total* out, Alarm* alarm) {
  FOR_EACH(thread, n_rows * WARP) {
    const int64 row = thread / WARP, lane = thread % WARP;
    const auto [start, stop] = entries_of(indptr, row, nnz, alarm);
    Total total = 0;
    for (int64 i = start + lane; i < stop; i += WARP) total += converted<Total>(values[i]);
    total = team_sum<WARP>(total);
    if (!lane) out[row] = total;
  }
}
