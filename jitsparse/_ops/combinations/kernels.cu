// The combinatorial number system, as cpu.py describes it. A table of no columns is absent.

__device__ inline int64 ways(const int64* table, int64 columns, int64 k, int64 room) {
  if (columns) return table[k * columns + room];
  const int64 factors = k < room - 1 ? k : room - 1, base = k + room - 1 - factors;
  int64 product = room > 0;
  for (int64 i = 1; i <= factors; ++i) {
    product = product / i * (base + i) + product % i * (base + i) / i;
  }
  return product;
}

// Calls visit(position, index) along the combination that `after` others follow.
template <typename Visit>
__device__ void find(const int64* table, int64 columns, int64 r, int64 step, int64 slack,
                     int64 after, Visit visit) {
  int64 room = slack;
  for (int64 j = 0; j < r; ++j) {
    int64 low = j == r - 1 ? after : 0;
    if (room > after) room = after;
    while (low < room) {
      const int64 middle = room - (room - low) / 2;
      if (ways(table, columns, r - j, middle) <= after) low = middle;
      else room = middle - 1;
    }
    after -= ways(table, columns, r - j, room);
    visit(j, j * step + slack - room);
  }
}

// `items` is (outer, n, size) and `out` is (outer, count, r, size). A thread writes one word of
// every position of one row.
template <typename Key>
__global__ void write_rows(const int64* table, int64 columns, int64 r, int64 step, int64 slack,
                           const Key* items, int64 n, int64 size, int64 count, int64 threads,
                           int64 after, Key* out) {
  FOR_EACH(thread, threads) {
    const int64 row = size == 1 ? thread : thread / size, word = thread - row * size;
    const int64 outer = row < count ? 0 : row / count;
    const Key* source = items + outer * n * size + word;
    Key* target = out + row * r * size + word;
    find(table, columns, r, step, slack, after - (row - outer * count),
         [=](int64 j, int64 index) { target[j * size] = source[index * size]; });
  }
}

__global__ void unrank(const int64* table, int64 columns, int64 r, int64 step, int64 slack,
                       const int64* ranks, int64 count, int64 size, int64* out) {
  FOR_EACH(i, count) {
    find(table, columns, r, step, slack, size - 1 - ranks[i],
         [=](int64 j, int64 index) { out[i * r + j] = index; });
  }
}

// Writes -1 for a row that is not a combination.
__global__ void rank(const int64* table, int64 columns, int64 r, int64 step, int64 slack,
                     const int64* indices, int64 count, int64 size, int64* out) {
  FOR_EACH(i, count) {
    int64 result = size - 1, least = 0;
    for (int64 j = 0; j < r && result >= 0; ++j) {
      const int64 index = indices[i * r + j], room = j * step + slack - index;
      result = index < least || room < 0 ? -1 : result - ways(table, columns, r - j, room);
      least = index + step;
    }
    out[i] = result;
  }
}
