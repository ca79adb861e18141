// One thread per entry, so uneven rows cost nothing and writes are coalesced.
// `plan` holds five vectors of `count + 1` elements. For each row, they give the entries before it,
// its first entry in its matrix, the addresses of that matrix's indices and values, and its kind.
// A launch copies the rows of one kind, whose types the two unused pointers carry.

template <typename Index, typename Value>
struct Entry {
  int64 row, kind;
  const Index* column;
  const Value* value;

  __device__ Entry(const int64* plan, int64 count, int64 position)
      : row(locate(plan, count, position)) {
    const int64 *facts = plan + row, step = count + 1, at = facts[step] + position - facts[0];
    column = (const Index*)facts[2 * step] + at;
    value = (const Value*)facts[3 * step] + at;
    kind = facts[4 * step];
  }
};

// With `coordinates`, the row numbers of each batch of `size` rows precede its columns.
template <typename Index, typename Value, typename OutIndex, typename OutValue>
__global__ void copy_rows(const int64* plan, int64 count, int64 nnz, int64 kind,
                          const Index* index_type, const Value* value_type, int64 size,
                          int64 coordinates, OutIndex* out_indices, OutValue* out_values) {
  FOR_EACH(position, nnz) {
    const Entry<Index, Value> entry(plan, count, position);
    if (entry.kind != kind) continue;
    int64 columns = 0;
    if (coordinates) {
      const int64 number = entry.row % size, first = entry.row - number;
      out_indices[plan[first] + position] = number;
      columns = plan[first + size < count ? first + size : count];
    }
    out_indices[columns + position] = *entry.column;
    out_values[position] = converted<OutValue>(*entry.value);
  }
}

// `out` must hold zeros.
template <typename Index, typename Value, typename OutValue>
__global__ void spread_rows(const int64* plan, int64 count, int64 nnz, int64 kind,
                            const Index* index_type, const Value* value_type, int64 n_columns,
                            OutValue* out) {
  FOR_EACH(position, nnz) {
    const Entry<Index, Value> entry(plan, count, position);
    if (entry.kind == kind && in_range(*entry.column, n_columns)) {
      out[entry.row * n_columns + *entry.column] = converted<OutValue>(*entry.value);
    }
  }
}
