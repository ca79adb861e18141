// Keys are signed integers of the element's size. keys.py defines flip, infinity and mask.

template <typename Key>
__global__ void encode(const Key* bits, int64 n, int64 flip, int64 infinity, int64 mask,
                       Key* keys) {
  FOR_EACH(i, n) {
    const int64 element = bits[i], magnitude = element & mask;
    if (!infinity) keys[i] = element ^ flip;
    else if (magnitude > infinity) keys[i] = infinity + 1;
    else keys[i] = element < 0 ? -magnitude : magnitude;
  }
}

template <typename Key>
__global__ void decode(Key* keys, int64 n, int64 flip, int64 infinity, int64 mask) {
  FOR_EACH(i, n) {
    const int64 key = keys[i];
    keys[i] = !infinity ? key ^ flip : key < 0 ? -key | ~mask : key;
  }
}

__device__ inline int32 increment(int32* count) { return atomicAdd(count, 1); }
__device__ inline int64 increment(int64* count) { return atomicAdd((uint64*)count, uint64(1)); }

// The slot of a key in a table from `lowest` on. Keys outside it share one more slot, at the end.
__device__ inline int64 place(int64 key, int64 lowest, int64 slots) {
  const uint64 distance = uint64(key) - uint64(lowest);
  return distance < uint64(slots) ? distance : slots;
}

// Neighbouring threads count in different copies of the table.
template <typename Key, typename Index>
__global__ void mark(const Key* __restrict__ keys, int64 n, int64 lowest, int64 want_counts,
                     int64 copies, int64 slots, Index* tables) {
  Index* table = tables + (blockIdx.x * blockDim.x + threadIdx.x) % uint32(copies) * (slots + 1);
  FOR_EACH(i, n) {
    Index* slot = table + place(keys[i], lowest, slots);
    if (want_counts) increment(slot);
    else if (!*slot) *slot = 1;
  }
}

// `through` counts the slots in use up to and including each.
template <typename Key, typename Index>
__global__ void list_used(const Index* table, const Index* through, int64 slots, int64 lowest,
                          int64 want_counts, Key* values, int64* counts) {
  FOR_EACH(slot, slots) {
    if (!table[slot]) continue;
    values[through[slot] - 1] = lowest + slot;
    if (want_counts) counts[through[slot] - 1] = table[slot];
  }
}

// `inverse` may be `keys` itself.
template <typename Key, typename Index>
__global__ void look_up(const Key* keys, int64 n, int64 lowest, int64 slots,
                        const Index* __restrict__ through, int64* inverse) {
  FOR_EACH(i, n) inverse[i] = through[place(keys[i], lowest, slots)] - 1;
}

__device__ inline uint64 scramble(int64 number) {
  const uint64 mixed = uint64(number) * 0x9E3779B97F4A7C15ull;
  return (mixed ^ mixed >> 32) * 0xBF58476D1CE4E5B9ull;
}

constexpr int MOST_PROBES = 64;

// The slot of a key in a hash table of zeros, or -1 if it finds none within MOST_PROBES. A table
// holds how each key differs from the first, so the first has one more slot, at the end.
__device__ inline int64 claim(int64 key, int64 first, int64* table, int64 table_bits) {
  const int64 size = int64(1) << table_bits, difference = key ^ first;
  if (!difference) return size;
  int64 slot = scramble(key) >> (64 - table_bits);
  for (int probes = 0; probes < MOST_PROBES; ++probes, slot = (slot + 1) & (size - 1)) {
    int64 held = table[slot];  // a stale read can only say "free", which the exchange corrects
    if (!held) held = atomicCAS((uint64*)table + slot, uint64(0), uint64(difference));
    if (!held || held == difference) return slot;
  }
  return -1;
}

// Looks at one key in each of `count` equal stretches. `facts` are zeros, which become the lowest
// and highest key, in a code whose maximum finds both, and how many keys occur at least once, twice
// and three times. After them lie a hash table and its counts.
template <typename Key>
__global__ void survey(const Key* keys, int64 n, int64 count, int64 table_bits, int64* facts) {
  int64 *table = facts + 5, *tally = table + (int64(1) << table_bits);
  FOR_EACH(i, count) {
    const int64 key = keys[i * (n / count) + (scramble(i) >> 32) % (n / count)];
    const uint64 code = uint64(key) ^ uint64(1) << 63;
    if (~code > uint64(facts[0])) atomicMax((uint64*)facts, ~code);
    if (code > uint64(facts[1])) atomicMax((uint64*)facts + 1, code);
    const int64 slot = claim(key, keys[0], table, table_bits);
    const int64 before = slot < 0 ? 0 : tally[slot] < 3 ? increment(tally + slot) : 3;
    for (int k = 0; k < 3; ++k) {
      if (before == k) increment(facts + 2 + k);
    }
  }
}

// Notes each key's slot in `inverse`. The table's last element is set if a key finds none.
template <typename Key, typename Index>
__global__ void insert(const Key* __restrict__ keys, int64 n, int64 table_bits, int64 want_inverse,
                       int64 want_counts, int64* table, int64* inverse, int64 copies,
                       Index* tallies) {
  const int64 size = int64(1) << table_bits;
  Index* tally = tallies + (blockIdx.x * blockDim.x + threadIdx.x) % uint32(copies) * (size + 1);
  FOR_EACH(i, n) {
    const int64 slot = claim(keys[i], keys[0], table, table_bits);
    if (slot < 0) {
      table[size] = 1;
      return;
    }
    if (want_inverse) inverse[i] = slot;
    if (want_counts) increment(tally + slot);
  }
}

// The running sum of the flags is each sorted key's rank.
template <typename Key>
__global__ void flag_runs(const Key* keys, int64 n, int32* flags) {
  FOR_EACH(i, n) flags[i] = i && keys[i] != keys[i - 1];
}

template <typename Key>
__global__ void collect(const Key* keys, const int64* order, const int32* ranks, int64 n,
                        int64 want_counts, Key* values, int64* inverse, int64* starts) {
  FOR_EACH(i, n) {
    const int64 rank = ranks[i];
    inverse[order[i]] = rank;
    if (i && rank == ranks[i - 1]) continue;
    values[rank] = keys[i];
    if (want_counts) starts[rank] = i;
  }
}
