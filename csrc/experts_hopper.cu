// The grouped products for many tokens on Hopper, with MXFP4 weights decoded into wgmma's A registers.
//
// A persistent block computes tiles of 256 outputs by 128 sorted rows. One warpgroup gathers rows and
// copies panels into a ring of stages; two others multiply, 128 outputs each. The second of those runs
// LAG stages behind the first, so that one keeps the tensor cores busy while the other writes its tile.
// A lane ends up with four neighbouring outputs of 32 rows, and writes them straight from registers.
//
// Macros, beside those of experts_hopper.cuh:
//   EXPERTS
//   SLOTS_A_ROW   how many slots each row of x serves; 0 if x is sorted already
//   EPILOGUE      one of the three below
#include "experts_hopper.cuh"
#include "experts_hopper_ptx.cuh"
#include "mxfp4.cuh"

enum { LINEAR, SWIGLU_FORWARD, SWIGLU_BACKWARD };

constexpr int TILE_ROWS = 128, WARPGROUP = 128, STAGES = 8, LAG = 3;
constexpr int PENDING = 2;  // groups of products in flight while the next operands are decoded
// SWIGLU_BACKWARD sends for a tile's gate and up at this panel, and then loads this many rows ahead.
constexpr int PREFETCH_PANEL = 8 % PANELS_ACROSS, AHEAD = 8;

// What a warp needs to know of a tile's rows in order to write them.
struct alignas(8) Routes {
    int slots[TILE_ROWS];
    float gates[TILE_ROWS];
};

struct Ring {
    uint4 rows[STAGES][TILE_ROWS][8];
    Panel panels[STAGES];
    Routes routes[PANEL_SLABS];
    Barrier full[STAGES], empty[STAGES], head_start;
    int starts[EXPERTS + 1];
};

// This block's tiles, in order. Neighbouring blocks take the same rows, and so find them in L2.
struct Tile {
    int expert = 0, down, first, end;  // rows from `first`, as far as they are below `end`
    int index = static_cast<int>(blockIdx.x) - static_cast<int>(gridDim.x), row_tiles_before = 0;

    __device__ bool next(const int* starts) {
        index += gridDim.x;
        down = index % PANELS_DOWN;
        for (; expert < EXPERTS; ++expert) {
            end = starts[expert + 1];
            first = starts[expert] + (index / PANELS_DOWN - row_tiles_before) * TILE_ROWS;
            if (first < end) return true;
            row_tiles_before += (end - starts[expert] + TILE_ROWS - 1) / TILE_ROWS;
        }
        return false;
    }

    __device__ int row(int offset) const { return min(first + offset, end - 1); }
};

struct Tensors {
    const bf16* x;
    const Panel* panels;
    const int* order;
    const float* gates;  // sorted
    bf16* both;          // gate and up, sorted: SWIGLU_FORWARD writes it unless it is null, SWIGLU_BACKWARD reads it
    bf16* out;           // LINEAR: in slot order. The others: sorted; the hidden values, or the gradient of `both`
    float* terms;        // [slots, OUTPUTS / 32], which add up to the gradients of the gates
};

__device__ inline void produce(Ring& ring, const Tensors& tensors) {
    const int piece = threadIdx.x % 8, offset = threadIdx.x / 8;
    Cursor<STAGES> cursor;
    for (Tile tile; tile.next(ring.starts);) {
        const uint4* sources[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const int row = tile.row(16 * i + offset);
            const long long source = SLOTS_A_ROW ? tensors.order[row] / max(SLOTS_A_ROW, 1) : row;
            sources[i] = reinterpret_cast<const uint4*>(tensors.x + source * INPUTS) + piece;
        }
        const Panel* panels = tensors.panels + (static_cast<long long>(tile.expert) * PANELS_DOWN + tile.down) * PANELS_ACROSS;
#pragma unroll 1
        for (int across = 0; across < PANELS_ACROSS; ++across, cursor.advance()) {
            ring.empty[cursor.stage].wait(cursor.parity ^ 1);
            if (threadIdx.x == 0) {
                ring.full[cursor.stage].arrive_expecting(sizeof(Panel));
                ring.full[cursor.stage].copy(&ring.panels[cursor.stage], panels + across, sizeof(Panel));
            }
#pragma unroll
            for (int i = 0; i < 8; ++i)
                copy_16_bytes(&ring.rows[cursor.stage][16 * i + offset][piece ^ offset % 8], sources[i] + 8 * across);
            ring.full[cursor.stage].arrive_after_copies();
            if (EPILOGUE == SWIGLU_BACKWARD && across == PREFETCH_PANEL) {
                const int output = tile.down * PANEL_SLABS * SLAB_OUTPUTS;
                const long long place = static_cast<long long>(tile.row(threadIdx.x)) * OUTPUTS + output;
                prefetch_to_l2(tensors.both + 2 * place, 4 * min(OUTPUTS - output, PANEL_SLABS * SLAB_OUTPUTS));
            }
        }
    }
    wait_for_copies();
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

    // Output q's pair of inputs in word w, as bf16. The product copies each nibble to both its places.
    __device__ unsigned pair(int w, int q) const {
        const unsigned nibbles = (words[w] >> q / 2 * 8) & (0x000F000F << q % 2 * 4);
        const unsigned tiny = nibbles * (0x1040 >> q % 2 * 4) & ELEMENT_BITS;
        const unsigned scale = TRANSPOSED ? scales[w] : repeat_half(scales[w / 4 * 2 + q / 2], q % 2);
        return multiply_pairs(multiply_pairs(tiny, TWO_TO_126), scale);
    }
};

// Lane 4g + t has rows 2t + row_offset(i) of a tile, for i below 32.
__device__ constexpr int row_offset(int i) { return i / 2 * 8 + i % 2; }

// A lane's part of a finished tile: four neighbouring outputs of each of its rows.
struct Result {
    const float (&sums)[2][64];
    const int* slots;
    const float* gates;
    int first_row, rows_left, output;

    __device__ bool live(int i) const { return row_offset(i) < rows_left; }

    __device__ float at(int i, int q) const { return sums[q / 2][i / 2 * 4 + q % 2 * 2 + i % 2]; }

    __device__ uint2 rounded(int i) const { return {to_bf16_pair(at(i, 0), at(i, 1)), to_bf16_pair(at(i, 2), at(i, 3))}; }

    // Its place in row i of a sorted matrix that has one T for every four outputs.
    template <typename T>
    __device__ T& in(bf16* matrix, int i) const {
        T* first = reinterpret_cast<T*>(matrix) + static_cast<long long>(first_row) * (OUTPUTS / 4) + output / 4;
        return first[row_offset(i) * (OUTPUTS / 4)];
    }
};

__device__ inline float fast_tanh(float x) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

__device__ inline float swiglu(float gate, float up) { return (0.5f * gate * fast_tanh(0.5f * gate) + 0.5f * gate) * up; }

__device__ inline void write_linear(const Result& result, bf16* out) {
#pragma unroll
    for (int i = 0; i < 32; ++i) {
        bf16* place = out + result.output + static_cast<long long>(result.slots[row_offset(i)]) * OUTPUTS;
        store_if(result.live(i), reinterpret_cast<uint2*>(place), result.rounded(i));
    }
}

__device__ inline void write_swiglu(const Result& result, const Tensors& tensors) {
#pragma unroll
    for (int i = 0; i < 32; ++i) {
        const float weight = result.gates[row_offset(i)];
        const unsigned hidden = to_bf16_pair(
            swiglu(result.at(i, 0), result.at(i, 1)) * weight, swiglu(result.at(i, 2), result.at(i, 3)) * weight);
        store_if(result.live(i) && tensors.both, &result.in<uint2>(tensors.both, i), result.rounded(i));
        store_if(result.live(i), &result.in<unsigned>(tensors.out, i), hidden);
    }
}

// Lane 4g + t gets the sum of values[g] over the eight lanes that share its t.
__device__ inline float sum_over_outputs(float (&values)[8]) {
#pragma unroll
    for (int half = 4; half > 0; half /= 2) {
        const bool upper = threadIdx.x & 4 * half;
#pragma unroll
        for (int i = 0; i < half; ++i) {
            const float kept = upper ? values[i + half] : values[i], sent = upper ? values[i] : values[i + half];
            values[i] = kept + __shfl_xor_sync(~0u, sent, 4 * half);
        }
    }
    return values[0];
}

__device__ inline void write_swiglu_gradients(const Result& result, const Tensors& tensors) {
    uint4 in_flight[AHEAD] = {};
#pragma unroll
    for (int i = 0; i < AHEAD; ++i) load_if(result.live(i), &result.in<uint4>(tensors.both, i), in_flight[i]);

    float terms[8];
#pragma unroll
    for (int i = 0; i < 32; ++i) {
        unsigned pairs[4];
        unpack(in_flight[i % AHEAD], pairs);
        const float weight = result.gates[row_offset(i)];
        terms[i % 8] = 0;
#pragma unroll
        for (int q = 0; q < 4; ++q) {
            const float gate = low_of(pairs[q]), up = high_of(pairs[q]), sigmoid = 0.5f * fast_tanh(0.5f * gate) + 0.5f;
            const float silu = gate * sigmoid, slope = sigmoid + (silu - silu * sigmoid), grad = result.at(i, q) * up;
            terms[i % 8] += grad * silu;
            pairs[q] = to_bf16_pair(grad * slope * weight, result.at(i, q) * silu * weight);
        }
        store_if(result.live(i), &result.in<uint4>(tensors.out, i), {pairs[0], pairs[1], pairs[2], pairs[3]});
        if (const int next = i + AHEAD; next < 32)
            load_if(result.live(next), &result.in<uint4>(tensors.both, next), in_flight[i % AHEAD]);
        if (i % 8 == 7) {
            const int mine = i - 7 + threadIdx.x % 32 / 4;
            const long long slot = result.slots[row_offset(mine)];
            const unsigned term = __float_as_uint(sum_over_outputs(terms));
            store_if(result.live(mine), reinterpret_cast<unsigned*>(tensors.terms) + slot * (OUTPUTS / 32) + result.output / 32, term);
        }
    }
}

__device__ inline void consume(Ring& ring, const Tensors& tensors) {
    const int lane = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32 - 4, 0);
    const bool leads = warp < 4;
    Cursor<STAGES> cursor;
    Routes& routes = ring.routes[warp];
    float sums[2][64] = {};
    for (Tile tile; tile.next(ring.starts);) {
        __syncwarp();
#pragma unroll
        for (int offset = lane; offset < TILE_ROWS; offset += 32) {
            if (EPILOGUE != SWIGLU_FORWARD) copy_4_bytes(&routes.slots[offset], tensors.order + tile.row(offset));
            if (EPILOGUE != LINEAR) copy_4_bytes(&routes.gates[offset], tensors.gates + tile.row(offset));
        }
        const bool first_tile = tile.index == blockIdx.x;
        if (first_tile && !leads) ring.head_start.wait(0);
        int previous = 0;
#pragma unroll 1
        for (int across = 0; across < PANELS_ACROSS; ++across, previous = cursor.stage, cursor.advance()) {
            if (first_tile && across == min(LAG, PANELS_ACROSS - 1) && threadIdx.x == WARPGROUP) ring.head_start.arrive();
            ring.full[cursor.stage].wait(cursor.parity);
            const Codes codes(ring.panels[cursor.stage].slabs[warp], lane);
            const unsigned long long rows = swizzled_descriptor(ring.rows[cursor.stage]);
#pragma unroll
            for (int step = 0; step < 4; ++step) {
                unsigned operands[2][4];
#pragma unroll
                for (int i = 0; i < 8; ++i) operands[i / 4][i % 4] = codes.pair(2 * step + i % 4 / 2, i / 4 * 2 + i % 2);
                begin_products();
                multiply_async(sums[0], operands[0], rows + 2 * step, across | step);
                multiply_async(sums[1], operands[1], rows + 2 * step, across | step);
                commit_products();
                wait_for_products<PENDING>();
                if (step == PENDING - 1 && across > 0 && lane == 0) ring.empty[previous].arrive();
            }
        }
        wait_for_products<0>();
        pin(sums[0]), pin(sums[1]);
        if (lane == 0) ring.empty[previous].arrive();

        wait_for_copies();
        __syncwarp();
        const int slab = tile.down * PANEL_SLABS + warp, own = lane % 4 * 2, row = tile.first + own;
        if (slab >= OUTPUTS / SLAB_OUTPUTS) continue;
        const Result result = {sums, routes.slots + own, routes.gates + own, row, tile.end - row, slab * SLAB_OUTPUTS + lane / 4 * 4};
        if (EPILOGUE == LINEAR) write_linear(result, tensors.out);
        if (EPILOGUE == SWIGLU_FORWARD) write_swiglu(result, tensors);
        if (EPILOGUE == SWIGLU_BACKWARD) write_swiglu_gradients(result, tensors);
    }
}

extern "C" __global__ void __launch_bounds__(3 * WARPGROUP, 1) grouped_product(
    const bf16* x, const Panel* panels, const int* order, const int* starts, const float* gates, bf16* both, bf16* out,
    float* terms) {
    extern __shared__ __align__(1024) unsigned char memory[];
    Ring& ring = *reinterpret_cast<Ring*>(memory);
    for (int expert = threadIdx.x; expert <= EXPERTS; expert += blockDim.x) ring.starts[expert] = starts[expert];
    if (threadIdx.x < STAGES) {
        ring.full[threadIdx.x].expect_arrivals(WARPGROUP + 1);
        ring.empty[threadIdx.x].expect_arrivals(PANEL_SLABS);
        if (threadIdx.x == 0) ring.head_start.expect_arrivals(1);
        publish_barriers();
    }
    __syncthreads();

    const Tensors tensors = {x, panels, order, gates, both, out, terms};
    if (threadIdx.x < WARPGROUP) {
        give_up_registers<56>();
        produce(ring, tensors);
    } else {
        take_registers<224>();
        consume(ring, tensors);
    }
}
