// Between o [P, rows] and y [P, tokens]: the norm, the gate and the sum over ranks; and v's side of the same.
// Defines: GATED, NORMALIZE, and the chunk's.
#pragma once

#include "mamba3_chunk.cuh"

constexpr float NORM_EPS = 1e-5f;

using Tokens = Pair[TOKEN_STEPS][4];
using TokenSums = float[8 * TOKEN_STEPS];
using GainSums = float[RANK][2];  // for the thread's two rows
using WarpSums = float[4][NORMALIZE ? SIDE : 1];

__device__ inline void store_tokens(void* tile, const TokenSums& sums) {
    Tokens pairs;
    UNROLLED(step, TOKEN_STEPS) UNROLLED(m, 4) pairs[step][m] = pack(sums[cell(step, m, 0)], sums[cell(step, m, 1)]);
    store_tile<true>(tile, pairs);
}

// The mean of a ⊙ b over P. Cell i of a tile has its column's at `means[column_slot(i)]`.
__device__ inline int column_slot(int i) { return i / 4 * 2 + i % 2; }

__device__ inline void mean_over_head(float (&means)[16], const Sums& a, const Sums& b, WarpSums& of_warps) {
    UNROLLED(slot, 16) {
        const int i = slot / 2 * 4 + slot % 2;
        float sum = a[i] * b[i] + a[i + 2] * b[i + 2];
        UNROLLED(bit, 3) sum += __shfl_xor_sync(~0u, sum, 4 << bit);
        if (lane() < 4) of_warps[warp()][4 * slot + lane()] = sum;
    }
    __syncthreads();
    UNROLLED(slot, 16) {
        means[slot] = 0;
        UNROLLED(other, 4) means[slot] += of_warps[other][4 * slot + lane() % 4] * (1.0f / SIDE);
    }
    __syncthreads();
}

__device__ inline void normalize(Sums& o, float (&inverse_rms)[16], WarpSums& of_warps) {
    mean_over_head(inverse_rms, o, o, of_warps);
    UNROLLED(slot, 16) inverse_rms[slot] = rsqrtf(inverse_rms[slot] + NORM_EPS);
    UNROLLED(i, 32) o[i] *= inverse_rms[column_slot(i)];
}

__device__ inline void read_out(void* y_tile, Sums& o, const void* z_tile, const Parameters& parameters, WarpSums& of_warps) {
    float inverse_rms[16];
    if constexpr (NORMALIZE) normalize(o, inverse_rms, of_warps);
    Tokens z;
    if (GATED) load_tile<true>(z, z_tile);
    TokenSums y = {};
    UNROLLED(step, 4) UNROLLED(m, 4) UNROLLED(side, 2) {
        const int rank = step / TOKEN_STEPS, token_step = step % TOKEN_STEPS;
        float gated = o[cell(step, m, side)];
        if (GATED) {
            // silu(x) through tanh(x / 2), which is one instruction.
            const float half = unpack(z[token_step][m], side) * (0.5f * parameters.gain(Z_UP, rank, m));
            gated *= half * fast_tanh(half) + half;
        }
        y[cell(token_step, m, side)] += gated * parameters.gain(DOWN, rank, m);
    }
    store_tokens(y_tile, y);
}

// Replace dy by the gradient of o, and z by dz. `d_z_up` still lacks the factor `down` / 2.
__device__ inline void read_out_backward(
    void* d_y_tile, void* z_tile, Sums& o, GainSums& d_z_up, GainSums& d_down, const Parameters& parameters, WarpSums& of_warps
) {
    float inverse_rms[16];
    if constexpr (NORMALIZE) normalize(o, inverse_rms, of_warps);
    Tokens z, d_y;
    if (GATED) load_tile<true>(z, z_tile);
    load_tile<true>(d_y, d_y_tile);
    TokenSums d_z = {};
    Sums d_o;
    UNROLLED(step, 4) UNROLLED(m, 4) UNROLLED(side, 2) {
        const int rank = step / TOKEN_STEPS, token_step = step % TOKEN_STEPS, i = cell(step, m, side);
        const float down = parameters.gain(DOWN, rank, m);
        float gradient = unpack(d_y[token_step][m], side);
        if (GATED) {
            const float half_up = 0.5f * parameters.gain(Z_UP, rank, m), gate = unpack(z[token_step][m], side);
            const float half = gate * half_up, tanh = fast_tanh(half), silu = half * tanh + half;
            const float d_half = gradient * o[i] * (1 + tanh + silu * (1 - tanh));
            d_z[cell(token_step, m, side)] += d_half * (down * half_up);
            d_z_up[rank][m % 2] += d_half * gate;
            gradient *= silu;
        }
        d_down[rank][m % 2] += gradient * o[i];
        d_o[i] = gradient * down;
    }
    if constexpr (NORMALIZE) {
        float along[16];
        mean_over_head(along, d_o, o, of_warps);
        UNROLLED(i, 32) d_o[i] = inverse_rms[column_slot(i)] * (d_o[i] - o[i] * along[column_slot(i)]);
    }
    Fragments pairs;
    round_sums(pairs, d_o);
    __syncwarp();
    store_tile<true>(d_y_tile, pairs);
    if (GATED) store_tokens(z_tile, d_z);
}

// Given the gradient of each rank's v: replace v by dv, and put each rank's v in `values_tile`.
__device__ inline void spread_backward(
    void* values_tile, void* v_tile, const Sums& gradient, GainSums& d_v_up, const Parameters& parameters
) {
    Tokens v;
    load_tile<true>(v, v_tile);
    TokenSums d_v = {};
    UNROLLED(step, 4) UNROLLED(m, 4) UNROLLED(side, 2) {
        const int rank = step / TOKEN_STEPS, token_step = step % TOKEN_STEPS;
        d_v[cell(token_step, m, side)] += gradient[cell(step, m, side)] * parameters.gain(V_UP, rank, m);
        d_v_up[rank][m % 2] += gradient[cell(step, m, side)] * unpack(v[token_step][m], side);
    }
    Fragments values;
    spread(values, v, parameters);
    __syncwarp();
    store_tile<true>(values_tile, values);
    store_tokens(v_tile, d_v);
}

// This block's share of a gain's gradient.
__device__ inline void store_gain_gradient(const Operands& x, Gain which, const GainSums& sums) {
    float* to = x.d_gains + (static_cast<long long>(blockIdx.x) * GAINS + which) * RANK * SIDE;
    UNROLLED(rank, RANK) UNROLLED(m, 2) {
        const float sum = sum_of_row(sums[rank][m]);
        if (lane() % 4 == 0) to[rank * SIDE + row_of(m)] = sum;
    }
}
