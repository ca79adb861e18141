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

__device__ inline void increment(int64* count) { atomicAdd((uint64*)count, uint64(1)); }

template <typename Key>
__global__ void mark(const Key* keys, int64 n, int64 lowest, int64 count, int64* table) {
  FOR_EACH(i, n) {
    int64* slot = table + (keys[i] - lowest);
    if (count) increment(slot);
    else if (!*slot) *slot = 1;
  }
}

// `inverse` may be `keys` itself.
template <typename Key>
__global__ void look_up(const Key* keys, int64 n, int64 lowest, const int64* ranks,
                        int64* inverse) {
  FOR_EACH(i, n) inverse[i] = ranks[keys[i] - lowest];
}

constexpr int MOST_PROBES = 64;

// Notes each key's slot in `inverse`. Sets `failed` if any key finds none within MOST_PROBES.
template <typename Key>
__global__ void insert(const Key* keys, int64 n, int64 free, int64 table_bits, int64 want_inverse,
                       int64 want_counts, int64* table, int64* inverse, int64* tally,
                       int64* failed) {
  const int64 size = int64(1) << table_bits;
  FOR_EACH(i, n) {
    const int64 key = keys[i];
    uint64 mixed = uint64(key) * 0x9E3779B97F4A7C15ull;
    mixed = (mixed ^ mixed >> 32) * 0xBF58476D1CE4E5B9ull;
    int64 slot = key == free ? size : int64(mixed >> (64 - table_bits));
    for (int probes = 0;; ++probes, slot = (slot + 1) & (size - 1)) {
      int64 held = table[slot];  // a stale read can only say "free", which the exchange corrects
      if (held == free) held = atomicCAS((uint64*)table + slot, uint64(free), uint64(key));
      if (held == key || held == free) break;
      if (probes == MOST_PROBES) {
        *failed = 1;
        return;
      }
    }
    if (want_inverse) inverse[i] = slot;
    if (want_counts) increment(tally + slot);
  }
}

// The running sum of the flags is each sorted key's rank.
template <typename Key, typename Index>
__global__ void flag_runs(const Key* keys, int64 n, Index* flags) {
  FOR_EACH(i, n) flags[i] = i && keys[i] != keys[i - 1];
}

template <typename Key, typename Index>
__global__ void collect(const Key* keys, const int64* order, const Index* ranks, int64 n,
                        int64 want_inverse, int64 want_counts, Key* values, int64* inverse,
                        int64* starts) {
  FOR_EACH(i, n) {
    const int64 rank = ranks[i];
    if (want_inverse) inverse[order[i]] = rank;
    if (i && rank == ranks[i - 1]) continue;
    values[rank] = keys[i];
    if (want_counts) starts[rank] = i;
  }
}
