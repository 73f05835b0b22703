// 64 × 64 tiles in the shared memory and the registers of one warpgroup.
// Defines: RANK, STATE_SIZE, TURNING (how many columns of N turn), PAIRS_BY_HALF.
//
// A chunk of tokens fills 64 rows, rank by rank, so each warp has rows of one rank. Tiles of values are held
// transposed, [P, rows], so that each thread has all ranks of its tokens. N is cut into strips of 64 columns.
#pragma once

#include "mamba3_ptx.cuh"

#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

constexpr int THREADS = 128, SIDE = 64, CHUNK = SIDE / RANK, STRIPS = STATE_SIZE / SIDE;
constexpr int TOKEN_STEPS = CHUNK / 16, TURNING_STEPS = TURNING / 16, ANGLES = TURNING / 2;

// Rows of 128 bytes, swizzled as `swizzled_descriptor` says.
template <int ROWS = SIDE>
struct alignas(1024) Tile {
    bf16 cells[ROWS][SIDE];
};

using Turns = Tile<CHUNK * TURNING / SIDE>;  // [CHUNK, ANGLES] of cos and sin

// In registers, columns come in steps of 16. Pair m of a step lies at `row_of(m)` and `column_of(step, m)`,
// and sums hold the same cells in the same order.
using Fragments = Pair[4][4];
using Sums = float[32];

__device__ inline int warp() { return threadIdx.x / 32; }
__device__ inline int lane() { return threadIdx.x % 32; }
__device__ inline int row_of(int m) { return 16 * warp() + lane() / 4 + m % 2 * 8; }
__device__ inline int column_of(int step, int m) { return 16 * step + m / 2 * 8 + lane() % 4 * 2; }
__device__ inline int cell(int step, int m, int side) { return 8 * step + 2 * m + side; }

__device__ inline float unpack(Pair x, int side) { return __uint_as_float(side ? x & 0xFFFF0000 : x << 16); }
__device__ inline float of_side(float2 x, int side) { return side ? x.y : x.x; }

__device__ inline void round_sums(Fragments& to, const Sums& from) {
    UNROLLED(step, 4) UNROLLED(m, 4) to[step][m] = pack(from[cell(step, m, 0)], from[cell(step, m, 1)]);
}

// Over the four threads that share a row.
__device__ inline float sum_of_row(float x) {
    x += __shfl_xor_sync(~0u, x, 1);
    return x + __shfl_xor_sync(~0u, x, 2);
}

__device__ inline unsigned swizzled(unsigned offset) { return offset ^ (offset >> 3 & 0x70); }

// This lane's address for a step of the warp's rows or, if TRANSPOSE, of its columns.
template <bool TRANSPOSE>
__device__ inline unsigned matrix_row(const void* tile, int step) {
    if (TRANSPOSE)
        return shared_address(tile) + 2048 * step
            + swizzled((lane() / 16 * 8 + lane() % 8) * 128 + warp() * 32 + lane() / 8 % 2 * 16);
    return shared_address(tile) + (swizzled((16 * warp() + lane() % 16) * 128 + lane() / 16 * 16) ^ 32 * step);
}

template <bool TRANSPOSE = false, int STEPS>
__device__ inline void load_tile(Pair (&to)[STEPS][4], const void* tile) {
    UNROLLED(step, STEPS) load_matrices<TRANSPOSE>(to[step], matrix_row<TRANSPOSE>(tile, step));
}

template <bool TRANSPOSE = false, int STEPS>
__device__ inline void store_tile(void* tile, const Pair (&from)[STEPS][4]) {
    UNROLLED(step, STEPS) store_matrices<TRANSPOSE>(matrix_row<TRANSPOSE>(tile, step), from[step]);
}

// Tables of a token's angles have the first four of each step, and then the other four of each. The kernels
// that take a step in one thread then move whole sectors of memory.
__device__ inline int place_of_angles(int step, int upper) { return 4 * (upper * TURNING_STEPS + step); }

// The cos and sin for each pair of this thread's rows of q or k.
__device__ inline void load_turns(Pair (&to)[TURNING_STEPS][4], const Turns& turns) {
    const unsigned first = swizzled((16 * warp() % CHUNK + lane() % 16) * TURNING * 2 + 4 * place_of_angles(0, lane() / 16));
    UNROLLED(step, TURNING_STEPS)
        load_matrices<false>(to[step], shared_address(&turns) + (first ^ swizzled(4 * place_of_angles(step, 0))));
}

__device__ inline Pair swapped(Pair x) { return __byte_perm(x, 0, 0x1032); }

// (a, b), each doubled, turned by the given cos and sin.
__device__ inline Pair turn(Pair a, Pair b, Pair by) { return times_plus(a, by, times(b, swapped(by) ^ 0x8000)); }
__device__ inline Pair turn_back(Pair a, Pair b, Pair by) { return times_plus(a, by ^ 0x80000000, times(b, swapped(by))); }

// The kernels keep the two columns that an angle turns next to each other. If the caller has them N / 2 apart,
// they take the order that a thread gets without an exchange. This is the caller's column for the kernels'.
__device__ inline int callers_column(int column) {
    if (!PAIRS_BY_HALF) return column;
    const int first = column / 16 * 8 + (column & 6), upper = column / 8 % 2, side = column % 2;
    return column < TURNING ? first + upper + side * (STATE_SIZE / 2) : first + side + upper * (STATE_SIZE / 2);
}


template <bool BACK>
__device__ inline void turn_sums(float& a, float& b, float2 by) {
    const float sin = BACK ? -by.y : by.y, turned = a * by.x - b * sin;
    b = a * sin + b * by.x, a = turned;
}

__device__ inline unsigned long long descriptor(const Tile<>& tile, int bytes) { return swizzled_descriptor(in_own_block(&tile)) + bytes / 16; }

// Start d = a · b if BY_ROWS, and else a · bᵀ; plus d if `add`.
template <bool BY_ROWS>
__device__ inline void multiply(Sums& d, const Fragments& a, const Tile<>& b, bool add) {
    UNROLLED(step, 4) multiply_step<BY_ROWS>(d, a[step], descriptor(b, (BY_ROWS ? 2048 : 32) * step), add || step);
}

template <bool BY_ROWS>
__device__ inline void multiply(Sums& d, const Tile<>& a, const Tile<>& b, bool add) {
    UNROLLED(step, 4)
        multiply_step<BY_ROWS>(d, descriptor(a, 32 * step), descriptor(b, (BY_ROWS ? 2048 : 32) * step), add || step);
}
