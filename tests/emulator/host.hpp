// What the kernels need of CUDA, for the host.
//
// Threads run one after another, backwards, so that nothing relies on their order. Where they wait
// for each other, each is a fiber that yields at every barrier and shuffle.

#include <ucontext.h>

#define __global__
#define __device__
#define __shared__ static

constexpr int THREADS = 32;
static struct { unsigned x; } blockIdx, threadIdx, blockDim{THREADS}, gridDim;

inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
#define MATH(name)                                             \
  inline float name(float x) { return __builtin_##name##f(x); } \
  inline double name(double x) { return __builtin_##name(x); }
MATH(sqrt) MATH(exp) MATH(log) MATH(log1p) MATH(fabs)
inline float half_to_float(unsigned short x) { return __builtin_bit_cast(_Float16, x); }
inline unsigned short float_to_half(float x) {
  return __builtin_bit_cast(unsigned short, _Float16(x));
}
template <class T> T atomicAdd(T* at, T x) { T old = *at; *at += x; return old; }
template <class T> void atomicMax(T* at, T x) { if (x > *at) *at = x; }
template <class T> T atomicCAS(T* at, T a, T b) { T old = *at; if (old == a) *at = b; return old; }

static struct Fiber {
  ucontext_t context;
  bool done;
  int shuffles;
  long double offered[2];  // it holds any int64
  char stack[1 << 16];
} fibers[THREADS];
static ucontext_t scheduler;
static void (*kernel)();

static void __syncthreads() { swapcontext(&fibers[threadIdx.x].context, &scheduler); }

template <class T> static T __shfl_down_sync(unsigned mask, T value, int gap, int team) {
  const unsigned self = threadIdx.x, source = self % team + gap < team ? self + gap : self;
  const int turn = fibers[self].shuffles++;
  fibers[self].offered[turn % 2] = value;
  __syncthreads();
  const bool named = mask >> self % 32 & mask >> source % 32 & 1;
  if (!named || fibers[source].shuffles <= turn) __builtin_trap();  // a GPU would hang, or worse
  return fibers[source].offered[turn % 2];
}

static void run_block() {
  for (Fiber& fiber : fibers) {
    getcontext(&fiber.context);
    fiber.context.uc_stack = {fiber.stack, 0, sizeof fiber.stack};
    fiber.context.uc_link = &scheduler;
    fiber.done = fiber.shuffles = 0;
    makecontext(&fiber.context, [] { kernel(), fibers[threadIdx.x].done = true; }, 0);
  }
  for (int running = THREADS; running;) {
    for (threadIdx.x = THREADS; threadIdx.x--;) {
      if (fibers[threadIdx.x].done) continue;
      swapcontext(&scheduler, &fibers[threadIdx.x].context);
      running -= fibers[threadIdx.x].done;
    }
  }
}

static const long long* words;
struct Word {
  int i;
  template <class T> operator T() const { return (T)words[i]; }
  operator double() const { return __builtin_bit_cast(double, words[i]); }
};

static void run_grid(unsigned blocks, const long long* arguments, void (*call)()) {
  gridDim.x = blocks, words = arguments, kernel = call;
  for (blockIdx.x = blocks; blockIdx.x--;) run_block();
}
