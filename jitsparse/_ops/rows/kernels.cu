// A block for each row. `spans` and `chunks` are the tables that chunks.py describes. A launch
// copies the rows of one kind of chunk, whose types are `Index` and `Value`.

template <typename Index, typename Value>
struct Row {
  const Index* __restrict__ columns;
  const Value* __restrict__ values;
  int64 length, width;

  // Writes zeros and then the entries. All threads of the block must call it.
  template <typename OutValue>
  __device__ void densify(OutValue* out, int64 n_columns, Alarm* alarm) const {
    FOR_EACH_IN_BLOCK(column, n_columns) out[column] = OutValue();
    __syncthreads();
    FOR_EACH_IN_BLOCK(i, length) {
      const int64 column = columns[i];
      if (in_range(column, width)) out[column] = converted<OutValue>(values[i]);
      else *alarm = BROKEN_MATRIX;
    }
  }
};

template <typename Index, typename Value>
__device__ Row<Index, Value> row_at(const int64* span, const int64* chunk) {
  return {(const Index*)chunk[INDICES] + span[START], (const Value*)chunk[VALUES] + span[START],
          span[SPAN_COLUMNS + OFFSET] - span[OFFSET], chunk[WIDTH]};
}

// Writes batches of `size` rows end to end. With `coordinates`, the row numbers of each precede its
// columns. Without, each has `size + 1` elements of `out_indptr`.
template <typename Index, typename Value, typename OutIndex, typename OutValue>
__global__ void copy_rows(const int64* spans, const int64* chunks, int64 count, int64 kind,
                          int64 size, int64 coordinates, OutIndex* out_indptr,
                          OutIndex* out_indices, OutValue* out_values, Alarm* alarm) {
  const auto before = [=](int64 row) {
    return spans[row * SPAN_COLUMNS + OFFSET] - spans[OFFSET];
  };
  FOR_EACH_BLOCK(row, count) {
    const int64* span = spans + row * SPAN_COLUMNS;
    const int64* chunk = chunks + span[CHUNK] * CHUNK_COLUMNS;
    if (chunk[KIND] != kind) continue;
    const auto source = row_at<Index, Value>(span, chunk);
    const int64 batch = row / size, first = batch * size, at = before(row);
    const int64 numbers = before(first);
    const int64 columns = coordinates ? before(first + size < count ? first + size : count) : 0;
    if (!coordinates && !threadIdx.x) {
      if (row == first) out_indptr[row + batch] = 0;
      out_indptr[row + batch + 1] = before(row + 1) - numbers;
    }
    FOR_EACH_IN_BLOCK(i, source.length) {
      const int64 column = source.columns[i];
      const bool good = in_range(column, source.width);
      out_values[at + i] = converted<OutValue>(source.values[i]);
      out_indices[columns + at + i] = good ? column : 0;
      if (coordinates) out_indices[numbers + at + i] = row - first;
      if (!good) *alarm = BROKEN_MATRIX;
    }
  }
}

template <typename Index, typename Value, typename OutValue>
__global__ void densify_rows(const int64* spans, const int64* chunks, int64 count, int64 kind,
                             int64 n_columns, OutValue* out, Alarm* alarm) {
  FOR_EACH_BLOCK(row, count) {
    const int64* span = spans + row * SPAN_COLUMNS;
    const int64* chunk = chunks + span[CHUNK] * CHUNK_COLUMNS;
    if (chunk[KIND] != kind) continue;
    row_at<Index, Value>(span, chunk).densify(out + row * n_columns, n_columns, alarm);
  }
}

// Spreads all rows of one matrix, which needs no tables from the host.
template <typename Offset, typename Index, typename Key>
__global__ void densify_matrix(const Offset* indptr, const Index* indices, const Key* values,
                              int64 n_rows, int64 n_columns, int64 nnz, Key* out, Alarm* alarm) {
  FOR_EACH_BLOCK(row, n_rows) {
    const auto [start, stop] = entries_of(indptr, row, nnz, alarm);
    const Row<Index, Key> source{indices + start, values + start, stop - start, n_columns};
    source.densify(out + row * n_columns, n_columns, alarm);
  }
}
