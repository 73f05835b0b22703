// The sum of dq or dk over the heads of a cluster, in shared memory. Defines: CLUSTER (default 1), and the chunk's.
//
// Each block sends every step of its fragments to the block that sums that step. That one adds them up in a
// fixed order, half a chunk later, so that neither side has to wait for the other.
#pragma once

#include "mamba3_chunk.cuh"

#if CLUSTER == 1

// Each head's gradient goes straight to memory, and `mamba3_sum_heads` also sums it over the tokens.
struct HeadSums {
    __device__ void open(const Place&) {}
    __device__ void wait_for_room() {}
    __device__ void add(uint4* of_chunk, int step, uint4 pairs) { __stcs(of_chunk + step * THREADS + threadIdx.x, pairs); }
    __device__ void sum(const Operands&, const Place&, int, int) {}
    __device__ void close(const Operands&, const Place&) {}
};

#else

constexpr int KEY_STEPS = 4 * STRIPS;

__device__ inline int cluster_rank() { return blockIdx.x % CLUSTER; }

struct HeadSums {
    uint4 slots[KEY_STEPS][THREADS];  // slot i is from block i % CLUSTER
    float4 d_biases[KEY_STEPS / 4][THREADS];  // each slot's sums over all tokens so far
    Barrier landed;

    __device__ static int step_of(int slot) { return slot / CLUSTER * CLUSTER + cluster_rank(); }

    __device__ void expect_chunk(const Place& at) { in_one_thread_of(at.warp == 0, [&] { landed.arrive_expecting(sizeof(slots)); }); }

    __device__ void open(const Place& at) {
        UNROLLED(i, KEY_STEPS / 4) d_biases[i][threadIdx.x] = {};
        in_one_thread_of(at.warp == 0, [&] { landed.expect_arrivals(1), publish_barriers(); });
        __syncthreads();
        expect_chunk(at);
        arrive_in_cluster();
    }

    // Until every block has summed the previous chunk.
    __device__ void wait_for_room() { wait_in_cluster(); }

    __device__ void add(uint4*, int step, uint4 pairs) {
        store_in_block(step % CLUSTER, &slots[step / CLUSTER * CLUSTER + cluster_rank()][threadIdx.x], pairs, landed);
    }

    // Both sums are products with ones. Transposed, a slot has a row for each of a sender's 8 values, and a
    // column for each sending lane.
    __device__ void sum(const Operands& x, const Place& at, int chunk, int parity) {
        const int row = lane() / 4, column = lane() % 4 * 2;
        const Pair diagonal = pack(row == column, row == column + 1), identity[4] = {diagonal, 0, 0, diagonal};
        const Pair same_columns = pack(row % 4 == column % 4, row % 4 == column % 4 + 1);
        Pair* to = reinterpret_cast<Pair*>(x.per_head + (at.lane / CLUSTER * x.chunks + chunk) * KEY_STEPS * THREADS + 32 * warp());
        float over_heads[2][4], over_tokens[KEY_STEPS / 2][4] = {};
        landed.wait(parity);
        UNROLLED(slot, KEY_STEPS) {
            Pair sent[4];
            load_matrices<true>(sent, shared_address(&slots[slot][threadIdx.x]));
            if (slot % CLUSTER == 0) UNROLLED(i, 8) over_heads[i / 4][i % 4] = 0;
            UNROLLED(half, 2) multiply_in_warp(over_heads[half], identity, sent[2 * half], sent[2 * half + 1]);
            const Pair chosen = row / 4 == slot % 2 ? same_columns : 0;
            multiply_in_warp(over_tokens[slot / 2], sent, chosen, chosen);
            if (slot % CLUSTER == CLUSTER - 1) UNROLLED(i, 4)
                to[4 * THREADS * step_of(slot) + 32 * i + lane()] = pack(over_heads[i / 2][i % 2 * 2], over_heads[i / 2][i % 2 * 2 + 1]);
        }
        UNROLLED(i, KEY_STEPS / 4) {
            const float *a = over_tokens[2 * i], *b = over_tokens[2 * i + 1];
            float4& total = d_biases[i][threadIdx.x];
            total = {total.x + (a[0] + a[2]), total.y + (a[1] + a[3]), total.z + (b[0] + b[2]), total.w + (b[1] + b[3])};
        }
        expect_chunk(at);
        arrive_in_cluster_relaxed();
    }

    // Store the sums over tokens. `d_bias` is [B, parts, warps of a rank, H, R, N].
    __device__ void close(const Operands& x, const Place& at) {
        const long long part = static_cast<long long>(at.batch) * x.parts + at.part;
        float* to = x.d_bias + ((part * TOKEN_STEPS + warp() % TOKEN_STEPS) * x.heads + at.head - cluster_rank()) * RANK * STATE_SIZE;
        UNROLLED(i, KEY_STEPS) {
            float sum = reinterpret_cast<const float*>(&d_biases[i / 4][threadIdx.x])[i % 4];
            sum += __shfl_xor_sync(~0u, sum, 8);
            const int slot = i / 2 * 2 + lane() % 4 / 2, sender = lane() % 2 * 2 + i % 2;
            const int column = 16 * step_of(slot) + lane() / 16 * 8 + 2 * sender + lane() / 4 % 2;
            if (!(lane() & 8)) to[(slot % CLUSTER * RANK + warp() / TOKEN_STEPS) * STATE_SIZE + callers_column(column)] = sum;
        }
        wait_in_cluster();
    }
};

#endif
