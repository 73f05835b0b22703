// The linear step for few tokens an expert, which is bound by reading the weights.
//
// Weights go from device memory to registers, and from there into mma.sync as the A operand; the
// slots of a group are the columns of B. A block takes TILES × 16 outputs of one group, and its warps
// share out the steps along the inputs, each with DEPTH of them in flight.
//
// Macros, beside those of experts.cuh:
//   OUTPUTS, INPUTS      the matrix
//   SLOTS_A_ROW          top-k if x has a row a token, 1 if it has a row a slot
//   SWIGLU               even outputs gate the odd ones, and the result is weighted by `gates`
//   FLOAT32              x and out are fp32, and not bf16
//   AFTER_SCHEDULE       the kernel before this one writes `groups`; otherwise it only writes x
//   TILES, WARPS
#include "experts.cuh"
#include "mxfp4_fragments.cuh"

constexpr int DEPTH = 3;
constexpr int STEPS = INPUTS / STEP_INPUTS, ROW_TILES = OUTPUTS / STEP_OUTPUTS, SLOT_TILES = GROUP / 8;

// A lane's 16 inputs of one slot and step, as bf16 pairs. An fp32 value is exactly the sum of three bf16 terms.
#if FLOAT32
using Value = float;
constexpr int TERMS = 3;

__device__ inline float widen(Value value) { return value; }
__device__ inline Value narrow(float value) { return value; }

__device__ inline void load_pairs(const Value* x, unsigned (&pairs)[TERMS][8]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        float2 rest = reinterpret_cast<const float2*>(x)[i];
#pragma unroll
        for (int term = 0; term < TERMS; ++term) {
            pairs[term][i] = to_bf16_pair(rest.x, rest.y);
            rest.x -= low_of(pairs[term][i]), rest.y -= high_of(pairs[term][i]);
        }
    }
}
#else
using Value = unsigned short;
constexpr int TERMS = 1;

__device__ inline float widen(Value value) { return low_of(value); }
__device__ inline Value narrow(float value) { return to_bf16_pair(value, 0); }

__device__ inline void load_pairs(const Value* x, unsigned (&pairs)[TERMS][8]) {
    unpack(reinterpret_cast<const uint4*>(x)[0], pairs[0]);
    unpack(reinterpret_cast<const uint4*>(x)[1], pairs[0] + 4);
}
#endif

__device__ inline void drop_infinities(unsigned (&pairs)[4]) {
#pragma unroll
    for (unsigned& pair : pairs) pair &= __vcmpne2(pair & 0x7FFF7FFF, 0x7F807F80);
}

// One step's operands, for the first LIVE × 8 slots of a group.
template <int LIVE>
struct Step {
    unsigned words[TILES][4], scales[TILES], inputs[LIVE][TERMS][8];

    // Weights are read once, so they stay out of L1, which holds x.
    __device__ void load_weights(const unsigned char* codes, const unsigned char* scale_bytes, int step) {
#pragma unroll
        for (int tile = 0; tile < TILES; ++tile) {
            asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                         : "=r"(words[tile][0]), "=r"(words[tile][1]), "=r"(words[tile][2]), "=r"(words[tile][3])
                         : "l"(codes + (tile * STEPS + step) * STEP_CODE_BYTES));
            asm volatile("ld.global.nc.u16 %0, [%1];"
                         : "=r"(scales[tile])
                         : "l"(scale_bytes + (tile * STEPS + step) * STEP_SCALE_BYTES));
        }
    }

    __device__ void load_inputs(const Value* const (&rows)[LIVE], int step) {
#pragma unroll
        for (int i = 0; i < LIVE; ++i) load_pairs(rows[i] + step * STEP_INPUTS, inputs[i]);
    }

    __device__ void add_to(float (&sums)[TILES][SLOT_TILES][4]) const {
        unsigned all_scales = 0;
#pragma unroll
        for (int tile = 0; tile < TILES; ++tile) all_scales |= scales[tile];
        if (__any_sync(~0u, all_scales & LARGE_SCALES)) multiply<true>(sums);
        else multiply<false>(sums);
    }

    template <bool LARGE>
    __device__ void multiply(float (&sums)[TILES][SLOT_TILES][4]) const {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
#pragma unroll
            for (int tile = 0; tile < TILES; ++tile) {
                unsigned a[4];
                decode<LARGE>(words[tile][j], scales[tile], a);
#pragma unroll
                for (int i = 0; i < TERMS * LIVE; ++i) {
                    // The first term has met any weight that overflowed. A zero among the others would make a NaN.
                    if (LARGE && i == LIVE) drop_infinities(a);
                    float* sum = sums[tile][i % LIVE];
                    const unsigned* b = inputs[i % LIVE][i / LIVE] + 2 * j;
                    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
                        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
                        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
                }
            }
        }
    }
};

// This warp's share of the product: every WARPS-th step.
template <int LIVE>
__device__ inline void accumulate(
    const unsigned char* codes, const unsigned char* scales, const Value* x, const int (&slots)[SLOT_TILES],
    float (&sums)[TILES][SLOT_TILES][4]) {
    constexpr int AHEAD = (DEPTH - 1) / (LIVE * TERMS) + 1, ROUND = AHEAD * WARPS;
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // which tells the compiler that it is uniform
    codes += warp * STEP_CODE_BYTES, scales += warp * STEP_SCALE_BYTES;
    // Columns are independent, and nobody reads an unused one: it may as well hold row 0.
    const Value* rows[LIVE];
#pragma unroll
    for (int i = 0; i < LIVE; ++i) {
        const long long row = max(slots[i], 0) / SLOTS_A_ROW;
        rows[i] = x + row * INPUTS + warp * STEP_INPUTS + threadIdx.x % 4 * 16;
    }

    Step<LIVE> in_flight[AHEAD];
    int left = STEPS - warp;
#pragma unroll
    for (int i = 0; i < AHEAD; ++i)
        if (i * WARPS < left) in_flight[i].load_weights(codes, scales, i * WARPS);
    if (!AFTER_SCHEDULE) wait_for_previous_kernel();
#pragma unroll
    for (int i = 0; i < AHEAD; ++i)
        if (i * WARPS < left) in_flight[i].load_inputs(rows, i * WARPS);

#pragma unroll 1
    for (; left > 0; left -= ROUND) {
#pragma unroll
        for (int i = 0; i < AHEAD; ++i) {
            if (i * WARPS >= left) break;
            in_flight[i].add_to(sums);
            if (const int next = i * WARPS + ROUND; next < left) {
                in_flight[i].load_weights(codes, scales, next);
                in_flight[i].load_inputs(rows, next);
            }
        }
        codes += ROUND * STEP_CODE_BYTES, scales += ROUND * STEP_SCALE_BYTES;
#pragma unroll
        for (int i = 0; i < LIVE; ++i) rows[i] += ROUND * STEP_INPUTS;
    }
}

extern "C" __global__ void __launch_bounds__(WARPS * 32) linear(
    const Value* x, const unsigned char* fragments, const Group* groups, const float* gates, Value* out) {
    if (AFTER_SCHEDULE) wait_for_previous_kernel();
    let_next_kernel_start();
    const int lane = threadIdx.x % 32, first_tile = blockIdx.x % (ROW_TILES / TILES) * TILES;
    const Group& group = groups[blockIdx.x / (ROW_TILES / TILES)];
    const int expert = group.expert;
    int slots[SLOT_TILES];
#pragma unroll
    for (int i = 0; i < SLOT_TILES; ++i) slots[i] = group.slots[8 * i + lane / 4];
    if (expert == UNUSED) return;

    float sums[TILES][SLOT_TILES][4] = {};
    if (expert != OUT_OF_RANGE) {
        constexpr long long ALL_STEPS = static_cast<long long>(ROW_TILES) * STEPS;
        const long long first_step = static_cast<long long>(first_tile) * STEPS;
        fragments += expert * ALL_STEPS * (STEP_CODE_BYTES + STEP_SCALE_BYTES);
        const unsigned char* codes = fragments + first_step * STEP_CODE_BYTES;
        const unsigned char* scales = fragments + ALL_STEPS * STEP_CODE_BYTES + first_step * STEP_SCALE_BYTES;
        codes += 16 * lane, scales += 2 * scale_pair_of(lane);
        if (SLOT_TILES > 1 && __any_sync(~0u, slots[1 % SLOT_TILES] != UNUSED)) accumulate<SLOT_TILES>(codes, scales, x, slots, sums);
        else accumulate<1>(codes, scales, x, slots, sums);
    } else {
        wait_for_previous_kernel();
    }

    // A lane's sums are its even and its odd output, for columns 2t and 2t + 1.
    constexpr int PAIRS = TILES * 8;
    __shared__ float2 partial[WARPS][GROUP][PAIRS + 4];
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
#pragma unroll
        for (int i = 0; i < 2 * SLOT_TILES; ++i) {
            const float* sum = sums[tile][i / 2] + i % 2;
            partial[threadIdx.x / 32][i / 2 * 8 + lane % 4 * 2 + i % 2][tile * 8 + lane / 4] = {sum[0], sum[2]};
        }
    }
    __syncthreads();

    for (int index = threadIdx.x; index < GROUP * PAIRS; index += WARPS * 32) {
        const int column = index / PAIRS, pair = index % PAIRS, slot = group.slots[column];
        if (slot == UNUSED) break;
        float even = expert == OUT_OF_RANGE ? __uint_as_float(0x7FC00000) : 0, odd = even;
#pragma unroll
        for (int warp = 0; warp < WARPS; ++warp) even += partial[warp][column][pair].x, odd += partial[warp][column][pair].y;
        const long long place = static_cast<long long>(slot) * (OUTPUTS / 2) + first_tile * 8 + pair;
        if (SWIGLU) out[place] = narrow(even / (1 + expf(-even)) * odd * gates[slot]);
        else out[2 * place] = narrow(even), out[2 * place + 1] = narrow(odd);
    }
}

// Adds up each token's rows of a linear step's result.
extern "C" __global__ void sum_slots(const Value* rows, int top_k, Value* out) {
    const int column = blockIdx.y * blockDim.x + threadIdx.x;
    const long long token = blockIdx.x;
    wait_for_previous_kernel();
    if (column >= OUTPUTS) return;
    float sum = 0;
#pragma unroll 4
    for (int choice = 0; choice < top_k; ++choice) sum += widen(rows[(token * top_k + choice) * OUTPUTS + column]);
    out[token * OUTPUTS + column] = narrow(sum);
}
