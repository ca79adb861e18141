// One thread per entry of the batch, so uneven rows cost nothing and writes are coalesced.
// `spans` holds `count + 1` starts in the matrix, then `count + 1` starts in the batch.

struct Source {
  int64 row;    // in the batch
  int64 entry;  // in the matrix
};

__device__ inline Source source_of(const int64* spans, int64 count, int64 position) {
  const int64* offsets = spans + count + 1;
  const int64 row = locate(offsets, count, position);
  return {row, spans[row] + position - offsets[row]};
}

// The columns go to the last of the `index_rows` rows of `out_indices`, row numbers above them.
template <typename Index, typename Value, typename OutIndex, typename OutValue>
__global__ void copy_rows(const Index* indices, const Value* values, const int64* spans,
                          int64 count, int64 nnz, int64 index_rows, OutIndex* out_indices,
                          OutValue* out_values) {
  FOR_EACH(position, nnz) {
    const Source source = source_of(spans, count, position);
    if (index_rows == 2) out_indices[position] = source.row;
    out_indices[(index_rows - 1) * nnz + position] = indices[source.entry];
    out_values[position] = OutValue(values[source.entry]);
  }
}

// `out` must hold zeros.
template <typename Index, typename Value, typename OutValue>
__global__ void spread_rows(const Index* indices, const Value* values, const int64* spans,
                            int64 count, int64 nnz, int64 n_columns, OutValue* out) {
  FOR_EACH(position, nnz) {
    const Source source = source_of(spans, count, position);
    const int64 column = indices[source.entry];
    if (in_range(column, n_columns)) {
      out[source.row * n_columns + column] = OutValue(values[source.entry]);
    }
  }
}
