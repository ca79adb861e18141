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

__device__ inline void increment(int32* count) { atomicAdd(count, 1); }
__device__ inline void increment(int64* count) { atomicAdd((uint64*)count, uint64(1)); }

// Neighbouring threads count in different copies of the table.
template <typename Key, typename Index>
__global__ void mark(const Key* keys, int64 n, int64 lowest, int64 count, int64 copies, int64 slots,
                     Index* tables) {
  Index* table = tables + (blockIdx.x * blockDim.x + threadIdx.x) % uint32(copies) * slots;
  FOR_EACH(i, n) {
    Index* slot = table + (keys[i] - lowest);
    if (count) increment(slot);
    else if (!*slot) *slot = 1;
  }
}

// `through` counts the slots in use up to and including each.
template <typename Key, typename Index>
__global__ void list_used(const Index* table, const Index* through, int64 slots, int64 lowest,
                          int64 count, Key* values, int64* counts) {
  FOR_EACH(slot, slots) {
    if (!table[slot]) continue;
    values[through[slot] - 1] = lowest + slot;
    if (count) counts[through[slot] - 1] = table[slot];
  }
}

// `inverse` may be `keys` itself.
template <typename Key, typename Index>
__global__ void look_up(const Key* keys, int64 n, int64 lowest, const Index* __restrict__ through,
                        int64* inverse) {
  FOR_EACH(i, n) inverse[i] = through[keys[i] - lowest] - 1;
}

__device__ inline uint64 scramble(int64 number) {
  const uint64 mixed = uint64(number) * 0x9E3779B97F4A7C15ull;
  return (mixed ^ mixed >> 32) * 0xBF58476D1CE4E5B9ull;
}

// Takes one key from each of `count` equal stretches.
template <typename Key>
__global__ void pick(const Key* keys, int64 n, int64 count, Key* sample) {
  FOR_EACH(i, count) sample[i] = keys[i * (n / count) + (scramble(i) >> 32) % (n / count)];
}

// Writes a key of the sorted sample, then how many are distinct, occur once and occur twice.
template <typename Key>
__global__ void count_repeats(const Key* sample, int64 count, int64* facts) {
  FOR_EACH(i, count) {
    if (!i) facts[0] = sample[0];
    if (i && sample[i] == sample[i - 1]) continue;
    int run = 1;
    while (run < 3 && i + run < count && sample[i + run] == sample[i]) ++run;
    increment(facts + 1);
    if (run < 3) increment(facts + 1 + run);
  }
}

constexpr int MOST_PROBES = 64;

// Notes each key's slot in `inverse`. Sets `failed` if any key finds none within MOST_PROBES.
template <typename Key, typename Index>
__global__ void insert(const Key* keys, int64 n, int64 free, int64 table_bits, int64 want_inverse,
                       int64 want_counts, int64* table, int64* inverse, int64 copies,
                       Index* tallies, int64* failed) {
  const int64 size = int64(1) << table_bits;
  Index* tally = tallies + (blockIdx.x * blockDim.x + threadIdx.x) % uint32(copies) * (size + 1);
  FOR_EACH(i, n) {
    const int64 key = keys[i];
    int64 slot = key == free ? size : int64(scramble(key) >> (64 - table_bits));
    for (int probes = 0; key != free; ++probes, slot = (slot + 1) & (size - 1)) {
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
