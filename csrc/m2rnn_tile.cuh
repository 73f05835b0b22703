// Small matrices that a warp holds in registers, and their products on tensor cores.
//
// A matrix is a grid of 8×8 blocks. Of each block, lane l holds two neighbours: row l / 4, columns
// 2·(l % 4) and the next. mma.sync takes and returns blocks in just this layout, so one product's
// result is the next one's operand. Sums are `float2`; operands are `Pair`, in the inputs' precision.
#pragma once
#include "m2rnn_ptx.cuh"

using Index = long long;
constexpr unsigned ALL_LANES = 0xffffffff;

inline int lane_row() { return threadIdx.x % 32 / 4; }
inline int lane_column() { return threadIdx.x % 4 * 2; }

inline float2 operator+(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }
inline float2 operator-(float2 a, float2 b) { return {a.x - b.x, a.y - b.y}; }
inline float2 operator*(float2 a, float2 b) { return {a.x * b.x, a.y * b.y}; }
inline float2 operator*(float a, float2 b) { return {a * b.x, a * b.y}; }

#if FP32

using Scalar = float;
using Pair = float2;

inline Pair load_pair(const Scalar* x) { return __ldg((const float2*)x); }
inline Scalar to_scalar(float x) { return x; }
inline float to_float(Scalar x) { return x; }
inline Pair to_pair(float2 x) { return x; }
inline float2 to_floats(Pair p) { return p; }
inline float2 tanh(float2 x) { return {tanhf(x.x), tanhf(x.y)}; }
inline Pair multiply_add(Pair a, Pair b, Pair c) { return a * b + c; }
inline Pair keep(Pair p, bool first, bool second) { return {first ? p.x : 0, second ? p.y : 0}; }

// The hardware moves 16-bit elements, so the high and the low halves travel apart.
inline Pair transpose(Pair p) {
  const unsigned x = __float_as_uint(p.x), y = __float_as_uint(p.y);
  const unsigned high = ptx::transpose_b16(x >> 16 | (y & 0xffff0000));
  const unsigned low = ptx::transpose_b16((x & 0xffff) | y << 16);
  return {__uint_as_float(high << 16 | (low & 0xffff)), __uint_as_float((high & 0xffff0000) | low >> 16)};
}

// Three tf32 products, of each operand's leading bits and its remainder, are as good as one in fp32.
inline void mma(float2& top, float2& bottom, Pair a_top, Pair a_bottom, Pair b) {
  const auto lead = [](float x) { return __float_as_uint(x) & 0xffffe000; };
  const auto rest = [=](float x) { return __float_as_uint(x - __uint_as_float(lead(x))); };
  const auto add = [&](auto of_a, auto of_b) {
    const uint4 a = {of_a(a_top.x), of_a(a_bottom.x), of_a(a_top.y), of_a(a_bottom.y)};
    ptx::mma_tf32_k8(top, bottom, a, {of_b(b.x), of_b(b.y)});
  };
  add(rest, lead);
  add(lead, rest);
  add(lead, lead);
}

inline void mma(float2& top, float2& bottom, const Pair* a_top, const Pair* a_bottom, const Pair* b) {
  mma(top, bottom, a_top[0], a_bottom[0], b[0]);
  mma(top, bottom, a_top[1], a_bottom[1], b[1]);
}

#else

using Scalar = unsigned short;
struct Pair {
  unsigned bits;
};

inline Pair load_pair(const Scalar* x) { return {__ldg((const unsigned*)x)}; }
inline Scalar to_scalar(float x) { return ptx::pack_bf16(x, 0); }
inline float to_float(Scalar x) { return __uint_as_float(unsigned(x) << 16); }
inline Pair to_pair(float2 x) { return {ptx::pack_bf16(x.x, x.y)}; }
inline float2 tanh(float2 x) { return {ptx::tanh_approx(x.x), ptx::tanh_approx(x.y)}; }
inline Pair multiply_add(Pair a, Pair b, Pair c) { return {ptx::fma_bf16(a.bits, b.bits, c.bits)}; }
inline Pair transpose(Pair p) { return {ptx::transpose_b16(p.bits)}; }

inline float2 to_floats(Pair p) {
  return {__uint_as_float(p.bits << 16), __uint_as_float(p.bits & 0xffff0000)};
}

inline Pair keep(Pair p, bool first, bool second) {
  return {p.bits & ((first ? 0xffff : 0) | (second ? 0xffff0000 : 0))};
}

inline void mma(float2& top, float2& bottom, Pair a_top, Pair a_bottom, Pair b) {
  ptx::mma_bf16_k8(top, bottom, a_top.bits, a_bottom.bits, b.bits);
}

inline void mma(float2& top, float2& bottom, const Pair* a_top, const Pair* a_bottom, const Pair* b) {
  const uint4 a = {a_top[0].bits, a_bottom[0].bits, a_top[1].bits, a_bottom[1].bits};
  ptx::mma_bf16_k16(top, bottom, a, {b[0].bits, b[1].bits});
}

#endif

template <class T, int ROWS, int COLUMNS>
struct Tile {
  T block[ROWS / 8][COLUMNS / 8];
};

// The tile whose block (i, j) is make(i, j).
template <int ROWS, int COLUMNS, class Make>
inline auto tile_of(Make make) {
  Tile<decltype(make(0, 0)), ROWS, COLUMNS> tile;
#pragma unroll
  for (int i = 0; i < ROWS / 8; ++i) {
#pragma unroll
    for (int j = 0; j < COLUMNS / 8; ++j) tile.block[i][j] = make(i, j);
  }
  return tile;
}

// visit(row, column, element) for this lane's elements, where `column` is the first of two.
template <class T, int ROWS, int COLUMNS, class Visit>
inline void for_each(const Tile<T, ROWS, COLUMNS>& tile, Visit visit) {
#pragma unroll
  for (int i = 0; i < ROWS / 8; ++i) {
#pragma unroll
    for (int j = 0; j < COLUMNS / 8; ++j) visit(8 * i + lane_row(), 8 * j + lane_column(), tile.block[i][j]);
  }
}

// The tile of element(row, column), in the same terms.
template <int ROWS, int COLUMNS, class Element>
inline auto gather(Element element) {
  return tile_of<ROWS, COLUMNS>(
      [&](int i, int j) { return element(8 * i + lane_row(), 8 * j + lane_column()); });
}

// Elementwise.
template <int ROWS, int COLUMNS, class Function, class... T>
inline auto map(Function function, const Tile<T, ROWS, COLUMNS>&... tiles) {
  return tile_of<ROWS, COLUMNS>([&](int i, int j) { return function(tiles.block[i][j]...); });
}

template <int ROWS, int COLUMNS>
inline auto to_operand(const Tile<float2, ROWS, COLUMNS>& tile) {
  return map([](float2 x) { return to_pair(x); }, tile);
}

template <int ROWS, int COLUMNS>
inline auto transpose(const Tile<Pair, ROWS, COLUMNS>& tile) {
  return tile_of<COLUMNS, ROWS>([&](int i, int j) { return transpose(tile.block[j][i]); });
}

template <int COLUMNS>
inline auto only_row(int row, const Tile<Pair, 8, COLUMNS>& tile) {
  return map([=](Pair p) { return keep(p, lane_row() == row, lane_row() == row); }, tile);
}

template <int ROWS>
inline auto only_column(int column, const Tile<Pair, ROWS, 8>& tile) {
  return map([=](Pair p) { return keep(p, lane_column() == column, lane_column() + 1 == column); }, tile);
}

// This lane's share of the sum of a ⊙ b.
template <int ROWS, int COLUMNS>
inline Pair partial_dot(const Tile<Pair, ROWS, COLUMNS>& a, const Tile<Pair, ROWS, COLUMNS>& b) {
  Pair sum = {};
#pragma unroll
  for (int i = 0; i < ROWS / 8; ++i) {
#pragma unroll
    for (int j = 0; j < COLUMNS / 8; ++j) sum = multiply_add(a.block[i][j], b.block[i][j], sum);
  }
  return sum;
}

// sum += a bᵀ
template <int M, int N, int K>
inline void add_product(Tile<float2, M, N>& sum, const Tile<Pair, M, K>& a, const Tile<Pair, N, K>& b) {
#pragma unroll
  for (int i = 0; i < M / 8; i += 2) {
#pragma unroll
    for (int j = 0; j < N / 8; ++j) {
      float2 &top = sum.block[i][j], &bottom = sum.block[i + 1][j];
      if constexpr (K == 8) mma(top, bottom, a.block[i][0], a.block[i + 1][0], b.block[j][0]);
#pragma unroll
      for (int k = 0; k + 1 < K / 8; k += 2)
        mma(top, bottom, a.block[i] + k, a.block[i + 1] + k, b.block[j] + k);
    }
  }
}
