// Prepended to every .cu file, after the constants from Python. It includes no header, so
// NVRTC alone can compile it.

using int8 = signed char;
using int16 = short;
using int32 = int;
using int64 = long long;
using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned int;
using uint64 = unsigned long long;
using float32 = float;
using float64 = double;

#ifdef __CUDACC__  // the tests also build the kernels for the host, with their own two conversions
__device__ inline float half_to_float(uint16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ inline uint16 float_to_half(float value) {
  uint16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
#endif

struct float16 {
  uint16 bits;
  float16() = default;
  __device__ explicit float16(float value) : bits(float_to_half(value)) {}
  __device__ operator float() const { return half_to_float(bits); }
};

struct bfloat16 {
  uint16 bits;
  bfloat16() = default;
  __device__ explicit bfloat16(float value) {
    const uint32 wide = __float_as_uint(value);
    bits = value != value ? 0x7FC0 : (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;  // ties to even
  }
  __device__ operator float() const { return __uint_as_float(uint32(bits) << 16); }
};

// Shares range(count) among all threads of the grid.
#define FOR_EACH(i, count)                                                  \
  for (int64 i = int64(blockIdx.x) * blockDim.x + threadIdx.x; i < (count); \
       i += int64(gridDim.x) * blockDim.x)

// Shares range(count) among the blocks, and then among the threads of one block.
#define FOR_EACH_BLOCK(i, count) for (int64 i = blockIdx.x; i < (count); i += gridDim.x)
#define FOR_EACH_IN_BLOCK(i, count) for (int64 i = threadIdx.x; i < (count); i += blockDim.x)

// Returns to the first of each TEAM neighbouring threads the sum of their values, in a fixed order.
template <int TEAM, typename Sum>
__device__ Sum team_sum(Sum value) {
  const uint32 team = uint32((1ull << TEAM) - 1) << (threadIdx.x % 32 / TEAM * TEAM);
  for (int gap = TEAM / 2; gap; gap /= 2) value += __shfl_down_sync(team, value, gap, TEAM);
  return value;
}

// The last i in [0, count) with offsets[i] <= position, or 0. Never reads out of bounds.
template <typename Offset>
__device__ int64 locate(const Offset* offsets, int64 count, int64 position) {
  int64 low = 0, high = count;
  while (high - low > 1) {
    const int64 middle = (low + high) / 2;
    (offsets[middle] <= position ? low : high) = middle;
  }
  return low;
}

__device__ inline int64 ceil_div(int64 count, int64 step) { return (count + step - 1) / step; }
__device__ inline int64 lesser(int64 a, int64 b) { return a < b ? a : b; }
__device__ inline bool in_range(int64 index, int64 size) { return uint64(index) < uint64(size); }

// A flag in the host's memory. A kernel that meets a broken matrix raises it, and stays in bounds.
using Alarm = volatile int32;

// The entries of one row, or a run of them.
struct Entries {
  int64 start, stop;

  // The first one whose column is at least `column`.
  template <typename Index>
  __device__ int64 first_from(const Index* indices, int64 column) const {
    int64 low = start, high = stop;
    while (low < high) {
      const int64 middle = (low + high) / 2;
      if (indices[middle] < column) low = middle + 1;
      else high = middle;
    }
    return low;
  }

  // Those in the `size` columns from `first` on. Neighbouring runs leave out no entry even of a
  // broken row, so whoever checks the columns of each run will meet the fault.
  template <typename Index>
  __device__ Entries within(const Index* indices, int64 first, int64 size, int64 n_columns) const {
    const bool is_first = first == 0, is_last = first + size >= n_columns;
    return {is_first ? start : first_from(indices, first),
            is_last ? stop : first_from(indices, first + size)};
  }
};

// The entries of a row, or none if `indptr` is broken there.
template <typename Offset>
__device__ Entries entries_of(const Offset* indptr, int64 row, int64 nnz, Alarm* alarm) {
  const int64 start = indptr[row], stop = indptr[row + 1];
  if (0 <= start && start <= stop && stop <= nnz) return {start, stop};
  *alarm = BROKEN_MATRIX;
  return {0, 0};
}

// Converts as torch does on the CPU. CUDA's own cast from a float to a narrow or unsigned integer
// saturates, where going through int64 wraps.
template <typename T> constexpr bool wraps = false;
template <> constexpr bool wraps<int8> = true;
template <> constexpr bool wraps<int16> = true;
template <> constexpr bool wraps<int32> = true;
template <> constexpr bool wraps<uint8> = true;
template <> constexpr bool wraps<uint16> = true;
template <> constexpr bool wraps<uint32> = true;
template <typename T> constexpr bool is_uint64 = false;
template <> constexpr bool is_uint64<uint64> = true;

template <typename To, typename From>
__device__ To converted(From value) {
  if constexpr (wraps<To>) return To(int64(value));
  else if constexpr (is_uint64<To>) return float(value) < 0 ? To(int64(value)) : To(value);
  else return To(value);
}
