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

// Lists the first `length` positions of combinations of `r`, from the beginning that `after` other
// beginnings follow. `followers` gets the number of combinations after the last that has each.
__global__ void list_beginnings(const int64* table, int64 columns, int64 r, int64 step, int64 slack,
                                int64 length, int64 after, int64 count, int64* indices,
                                int64* followers) {
  FOR_EACH(i, count) {
    int64 total = 0;
    find(table, columns, length, step, slack, after - i, [&](int64 j, int64 index) {
      indices[i * length + j] = index;
      total += ways(table, columns, r - j, j * step + slack - index);
    });
    followers[i] = total;
  }
}

// A row is one of `heads` and one of `tails`, which are absent if they have a single position. The
// rows that share a head end in the last tails, one after another. So a thread searches only once,
// and a warp then writes TURNS runs of neighbouring words.
//
// `items` is (outer, n, size) and `out` is (outer, count, r, size), of which this writes `rows`
// rows from `first` on. `after` combinations follow the first of them.
template <typename Key>
__global__ void write_rows(const int64* __restrict__ heads, const int64* __restrict__ followers,
                           int64 n_heads, int64 length, const int64* __restrict__ tails,
                           int64 n_tails, int64 r, int64 step, const Key* __restrict__ items,
                           int64 outer, int64 n, int64 size, int64 count, int64 first, int64 rows,
                           int64 after, Key* __restrict__ out) {
  const int64 width = r * size, words = outer * rows * width, span = WARP * TURNS;
  const int64 rows_a_turn = WARP / width, words_a_turn = WARP % width;
  FOR_EACH(thread, (words + span - 1) / span * WARP) {
    const int64 start = thread / WARP * span + thread % WARP, line = start / width;
    int64 set = line / rows, row = line - set * rows, word = start - line * width, head = 0;
    for (int64 last = n_heads - 1; head < last;) {
      const int64 middle = (head + last) / 2;
      if (followers[middle] > after - row) head = middle + 1;
      else last = middle;
    }
    for (int turn = 0; turn < TURNS && set < outer; ++turn) {
      while (followers[head] > after - row) ++head;
      const int64 j = size == 1 ? word : word / size, later = after - row - followers[head];
      int64 index = n - 1 - later;
      if (j < length) index = heads[head * length + j];
      else if (n_tails) index = length * step + tails[(n_tails - later) * (r - length) + j - r];
      out[(set * count + first + row) * width + word] = items[(set * n + index - j) * size + word];
      row += rows_a_turn, word += words_a_turn;
      if (word >= width) word -= width, ++row;
      while (row >= rows) row -= rows, ++set, head = 0;
    }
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
      const int64 index = indices[i * r + j], most = j * step + slack;
      if (index < least || index > most) result = -1;
      else result -= ways(table, columns, r - j, most - index), least = index + step;
    }
    out[i] = result;
  }
}
