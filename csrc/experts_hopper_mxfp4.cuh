// MXFP4 weights in experts_hopper.cu: panels are decoded into wgmma's A registers.
#pragma once
#include "experts_hopper_extras.cuh"
#include "experts_hopper_panel.cuh"

constexpr int PENDING = 2;  // groups of products in flight while the next operands are decoded
constexpr unsigned ONES = 0x3F803F80;

using Weights = const Panel*;

__device__ inline void fetch_panel(Panel& to, Barrier& full, Weights weights, long long expert, int down, int across) {
    full.copy(&to, weights + (expert * PANELS_DOWN + down) * PANELS_ACROSS + across, sizeof(Panel));
}

// A lane's part of a slab.
struct Codes {
    unsigned words[8], scales[8];

    __device__ Codes(const Slab& slab, int lane) {
        const uint4* all_scales = reinterpret_cast<const uint4*>(slab.scales);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            unpack(slab.codes[half][lane], words + 4 * half);
            unpack(all_scales[TRANSPOSED ? lane % 4 * 2 + half : lane / 4], scales + 4 * half);
        }
    }

    __device__ unsigned scale(int w, int q) const { return TRANSPOSED ? scales[w] : repeat_half(scales[w / 4 * 2 + q / 2], q % 2); }
};

// Adds one stage to the sums, or with `across` 0 starts them. It releases the stage before, once that is read.
// LARGE is for a warpgroup with a large slab, which no trained weight makes. It applies `factor` and then the scale.
template <bool LARGE>
__device__ inline void multiply_stage(float (&sums)[2][64], const Codes& codes, unsigned factor, const Rows& rows, int across, Barrier& before) {
    const unsigned long long first = swizzled_descriptor(rows);
    if (LARGE) wait_for_products<0>();
#pragma unroll
    for (int step = 0; step < 4; ++step) {
        unsigned operands[2][4];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const int w = 2 * step + i % 4 / 2, q = i / 4 * 2 + i % 2;
            const unsigned pair = pair_of(codes.words[w], q);
            operands[i / 4][i % 4] = multiply_pairs(LARGE ? multiply_pairs(pair, factor) : pair, codes.scale(w, q));
        }
        begin_products();
        multiply_async(sums[0], operands[0], first + 2 * step, step || across);
        multiply_async(sums[1], operands[1], first + 2 * step, step || across);
        commit_products();
        wait_for_products<LARGE ? 0 : PENDING>();
        if (step == PENDING - 1) arrive_if(across, before);
    }
}

__device__ inline void multiply_panel(float (&sums)[2][64], const Panel& panel, const Rows& rows, int warp, int across, Barrier& before) {
    const unsigned any_large = reinterpret_cast<const unsigned*>(panel.large)[warp / 4];
    const Codes codes(panel.slabs[warp], threadIdx.x % 32);
    if (__builtin_expect(__any_sync(~0u, any_large), 0))
        multiply_stage<true>(sums, codes, panel.large[warp] ? TWO_TO_126 : ONES, rows, across, before);
    else
        multiply_stage<false>(sums, codes, 0, rows, across, before);
}

// Lane 4g + t has outputs 4g to 4g + 3 of its slab, in rows 2t and 2t + 1 of every eight.
__device__ inline void hand_over(FinishedRow (&finished)[TILE_ROWS], const float (&sums)[2][64], int warp) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 32; ++i) {
        const int at = i / 2 * 4 + i % 2;
        uint2* row = reinterpret_cast<uint2*>(finished[i / 2 * 8 + lane % 4 * 2 + i % 2]);
        row[warp % 4 * 8 + lane / 4] = {to_bf16_pair(sums[0][at], sums[0][at + 2]), to_bf16_pair(sums[1][at], sums[1][at + 2])};
    }
}
