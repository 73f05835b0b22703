// Enough of CUDA, and of csrc/m2rnn_ptx.cuh, for a C++ compiler to build csrc/m2rnn*.cu.
//
// A block's threads are coroutines. Each runs until it needs the others' registers, and then hands
// over to the next, so every warp-wide instruction acts as a barrier: races do not show here.
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#define M2RNN_PTX
#define __global__
#define __shared__ static
#define __launch_bounds__(...)

using std::max;
using std::min;
struct float2 {
  float x, y;
};
struct uint2 {
  unsigned x, y;
};
struct uint4 {
  unsigned x, y, z, w;
};
static uint2 threadIdx, blockIdx, blockDim, gridDim;

inline unsigned __float_as_uint(float x) {
  unsigned bits;
  std::memcpy(&bits, &x, 4);
  return bits;
}
inline float __uint_as_float(unsigned bits) {
  float x;
  std::memcpy(&x, &bits, 4);
  return x;
}
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
template <class T>
T __ldg(const T* address) {
  return *address;
}

namespace emulator {

constexpr int MAX_THREADS = 512;
static unsigned threads;
static ucontext_t host, contexts[MAX_THREADS];
static char stacks[MAX_THREADS][1 << 17];
static void** arguments;

inline unsigned lane() { return threadIdx.x % 32; }

inline void yield() {
  const unsigned self = threadIdx.x;
  threadIdx.x = (self + 1) % threads;
  swapcontext(&contexts[self], &contexts[threadIdx.x]);
  threadIdx.x = self;
}

// Every lane's `value`, valid until the next call.
template <class T>
const T* share(T value) {
  static T values[2][MAX_THREADS];
  static bool turns[MAX_THREADS];
  T* slots = values[turns[threadIdx.x] ^= true];
  slots[threadIdx.x] = value;
  yield();
  return slots + threadIdx.x / 32 * 32;
}

// An mma's operands: of row l / 4 of A's halves and of Bᵀ, lane l has a quarter of the terms.
struct Terms {
  float top[4], bottom[4], b[4];
};

inline void mma(float2& top, float2& bottom, Terms own) {
  const Terms* all = share(own);
  for (int part = 0; part < 4; ++part) {
    const Terms &a = all[lane() / 4 * 4 + part], &x = all[lane() % 4 * 8 + part],
                &y = all[lane() % 4 * 8 + 4 + part];
    for (int i = 0; i < 4; ++i) {
      top = {top.x + a.top[i] * x.b[i], top.y + a.top[i] * y.b[i]};
      bottom = {bottom.x + a.bottom[i] * x.b[i], bottom.y + a.bottom[i] * y.b[i]};
    }
  }
}

template <class... Parameters, std::size_t... I>
void call(void (*kernel)(Parameters...), std::index_sequence<I...>) {
  kernel(*static_cast<Parameters*>(arguments[I])...);
}

template <class... Parameters>
void call(void (*kernel)(Parameters...)) {
  call(kernel, std::index_sequence_for<Parameters...>());
  ++threadIdx.x;  // The next thread runs to its end.
}

template <auto KERNEL>
void launch(unsigned x, unsigned y, unsigned block, void** addresses) {
  gridDim = {x, y}, blockDim = {block, 1}, threads = block, arguments = addresses;
  for (unsigned index = 0; index < x * y; ++index) {
    for (unsigned i = 0; i < threads; ++i) {
      getcontext(&contexts[i]);
      contexts[i].uc_stack.ss_sp = stacks[i];
      contexts[i].uc_stack.ss_size = sizeof(stacks[i]);
      contexts[i].uc_link = i + 1 < threads ? &contexts[i + 1] : &host;
      makecontext(&contexts[i], +[] { call(KERNEL); }, 0);
    }
    blockIdx = {index % x, index / x}, threadIdx.x = 0;
    swapcontext(&host, &contexts[0]);
  }
}

}  // namespace emulator

#define EMULATE(kernel)                                                                        \
  extern "C" void emulate_##kernel(unsigned x, unsigned y, unsigned block, void** addresses) { \
    emulator::launch<kernel>(x, y, block, addresses);                                          \
  }

inline void __syncthreads() { emulator::yield(); }
inline float __shfl_sync(unsigned, float x, int lane) { return emulator::share(x)[lane]; }
inline float __shfl_xor_sync(unsigned, float x, int mask) {
  return emulator::share(x)[emulator::lane() ^ mask];
}

inline unsigned __ballot_sync(unsigned, bool vote) {
  const bool* votes = emulator::share(vote);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= unsigned(votes[lane]) << lane;
  return bits;
}

namespace ptx {

inline float low(unsigned bits) { return __uint_as_float(bits << 16); }
inline float high(unsigned bits) { return __uint_as_float(bits & 0xffff0000); }
inline float tf32(unsigned bits) { return __uint_as_float(bits & 0xffffe000); }

inline unsigned round_bf16(float x) {
  const unsigned bits = __float_as_uint(x);
  return std::isnan(x) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline unsigned pack_bf16(float low, float high) { return round_bf16(low) | round_bf16(high) << 16; }

inline unsigned fma_bf16(unsigned a, unsigned b, unsigned c) {
  return pack_bf16(low(a) * low(b) + low(c), high(a) * high(b) + high(c));
}

inline float tanh_approx(float x) { return std::tanh(x); }
inline float exp2_approx(float x) { return std::exp2(x); }
inline float reciprocal_approx(float x) { return 1 / x; }
inline float clamp(float x, float bound) { return std::clamp(x, -bound, bound); }
inline void atomic_add(float2* total, float2 x) { *total = {total->x + x.x, total->y + x.y}; }

inline unsigned transpose_b16(unsigned block) {
  const unsigned* all = emulator::share(block);
  const unsigned row = emulator::lane() / 4, column = emulator::lane() % 4 * 2;
  const auto at = [=](unsigned i, unsigned j) { return all[4 * i + j / 2] >> j % 2 * 16 & 0xffff; };
  return at(column, row) | at(column + 1, row) << 16;
}

inline void mma_bf16_k16(float2& top, float2& bottom, uint4 a, uint2 b) {
  emulator::mma(top, bottom,
                {{low(a.x), high(a.x), low(a.z), high(a.z)},
                 {low(a.y), high(a.y), low(a.w), high(a.w)},
                 {low(b.x), high(b.x), low(b.y), high(b.y)}});
}

inline void mma_bf16_k8(float2& top, float2& bottom, unsigned a0, unsigned a1, unsigned b) {
  mma_bf16_k16(top, bottom, {a0, a1, 0, 0}, {b, 0});
}

inline void mma_tf32_k8(float2& top, float2& bottom, uint4 a, uint2 b) {
  emulator::mma(top, bottom, {{tf32(a.x), tf32(a.z)}, {tf32(a.y), tf32(a.w)}, {tf32(b.x), tf32(b.y)}});
}

}  // namespace ptx
