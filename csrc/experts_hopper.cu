// The grouped products for many tokens on Hopper.
//
// A persistent block computes tiles of 256 outputs by 128 sorted rows, with four warpgroups. One gathers
// rows and copies panels into a ring of stages. Two multiply, 128 outputs each, and leave their halves
// of a tile in shared memory. The last applies the epilogue and writes whole cache lines, while the next
// tile is being multiplied.
//
// Macros, beside those of experts_hopper.cuh:
//   EXPERTS
//   PACKED        whether the weights are MXFP4, and not bf16
//   SLOTS_A_ROW   how many slots each row of x serves; 0 if x is sorted already
//   EPILOGUE      one of the three below
#include "experts_hopper_extras.cuh"

// Either header says what Weights and a Panel are, and gives fetch_panel, multiply_panel and hand_over.
#if PACKED
#include "experts_hopper_mxfp4.cuh"
#else
#include "experts_hopper_bf16.cuh"
#endif

enum { LINEAR, SWIGLU_FORWARD, SWIGLU_BACKWARD };

constexpr int HALVES_DOWN = (OUTPUTS - 1) / HALF_OUTPUTS + 1;
constexpr int BATCH = 8;  // rows that a warp takes through SWIGLU_BACKWARD at a time
constexpr bool BOXES = SLOTS_A_ROW == 0;  // sorted rows need no gathering, so the copy engine brings them

struct Handover {
    FinishedRow finished[2][TILE_ROWS];
    uint4 both[2][BATCH][EPILOGUE == SWIGLU_BACKWARD ? WARPGROUP : 1];  // gate and up, for the next two batches
    Barrier multiplied[2], written[2];
    int starts[EXPERTS + 1], tiles;
};

constexpr int STAGES = (SHARED_MEMORY - sizeof(Handover)) / (sizeof(Rows) + sizeof(Panel) + 2 * sizeof(Barrier));

struct Ring {
    Rows rows[STAGES];
    Panel panels[STAGES];
    Barrier full[STAGES], empty[STAGES];
};

struct Shared : Ring, Handover {};
static_assert(sizeof(Shared) <= SHARED_MEMORY);

// This block's jobs, in order. Neighbouring blocks take the same rows, and so find them in L2.
struct Job {
    int row_tile, down, halves;  // a bit for each half to compute
    unsigned index = blockIdx.x - gridDim.x;

    __device__ bool next(unsigned tiles) {
        unsigned tile = index += gridDim.x;
        halves = 3;
        // If a last round would leave most blocks idle, two share each of its tiles.
        if (const unsigned first = index - blockIdx.x; first + gridDim.x / 2 >= tiles)
            tile = first + blockIdx.x / 2, halves = 1 << blockIdx.x % 2;
        row_tile = tile / PANELS_DOWN;
        // A last panel of only one half is quick, so the blocks take turns with it.
        down = (tile + (HALVES_DOWN % 2 ? row_tile * PANELS_DOWN / gridDim.x : 0)) % PANELS_DOWN;
        if (HALVES_DOWN % 2 && down == PANELS_DOWN - 1) halves &= 1;
        return tile < tiles && halves;
    }
};

struct ExpertTile : Job {
    int expert = 0, row_tiles_before = 0, first, end;  // rows from `first`, as far as they are below `end`

    __device__ bool next(const Handover& shared) {
        if (!Job::next(shared.tiles)) return false;
        for (;; ++expert) {
            end = shared.starts[expert + 1];
            first = shared.starts[expert] + (row_tile - row_tiles_before) * TILE_ROWS;
            if (first < end) return true;
            row_tiles_before += (end - shared.starts[expert] + TILE_ROWS - 1) / TILE_ROWS;
        }
    }

    __device__ int row(int offset) const { return min(first + offset, end - 1); }
};

struct Tensors {
    const bf16* x;
    const int* order;
    const float* gates;  // sorted
    bf16* both;          // gate and up, sorted: SWIGLU_FORWARD writes it unless it is null, SWIGLU_BACKWARD reads it
    bf16* out;           // LINEAR: in slot order. The others: sorted; the hidden values, or the gradient of `both`
    float* terms;        // [slots, HALVES_DOWN], which add up to the gradients of the gates
};

__device__ inline void produce(Shared& shared, const Tensors& tensors, const TensorMap& sorted, const Weights& weights) {
    const int piece = threadIdx.x % 8, offset = threadIdx.x / 8;
    if (BOXES && threadIdx.x > 0) return;
    Cursor<STAGES> cursor;
    for (ExpertTile tile; tile.next(shared);) {
        unsigned sources[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const int row = tile.row(16 * i + offset);
            sources[i] = SLOTS_A_ROW ? static_cast<unsigned>(tensors.order[row]) / max(SLOTS_A_ROW, 1) : row;
        }
#pragma unroll 1
        for (int across = 0; across < PANELS_ACROSS; ++across, cursor.advance()) {
            Barrier& full = shared.full[cursor.stage];
            shared.empty[cursor.stage].wait(cursor.parity ^ 1);
            if (threadIdx.x == 0) {
                full.arrive_expecting(sizeof(Panel) + BOXES * sizeof(shared.rows[0]));
                fetch_panel(shared.panels[cursor.stage], full, weights, tile.expert, tile.down, across);
                if (BOXES) full.copy_box<1>(shared.rows[cursor.stage], sorted, tile.first, across * PANEL_INPUTS);
            }
            if (BOXES) continue;
            const bf16* column = tensors.x + across * PANEL_INPUTS + 8 * piece;
#pragma unroll
            for (int i = 0; i < 8; ++i)
                copy_16_bytes(&shared.rows[cursor.stage][16 * i + offset][piece ^ offset % 8], column + static_cast<unsigned long long>(sources[i]) * INPUTS);
            full.arrive_after_copies();
        }
    }
    wait_for_copies();
}

__device__ inline void multiply(Shared& shared) {
    const int warp = __shfl_sync(~0u, threadIdx.x / 32 - 8, 0), half = warp / 4;
    const int tiles = __shfl_sync(~0u, shared.tiles, 0);
    Cursor<STAGES> cursor;
    int parity = 0;
    float sums[2][64] = {};
    for (Job job; job.next(tiles);) {
        if (!(job.halves >> half & 1)) {
            for (int across = 0; across < PANELS_ACROSS; ++across, cursor.advance()) {
                shared.full[cursor.stage].wait(cursor.parity);
                shared.empty[cursor.stage].arrive();
            }
            continue;
        }
        int previous = 0;
#pragma unroll 1
        for (int across = 0; across < PANELS_ACROSS; ++across, previous = cursor.stage, cursor.advance()) {
            shared.full[cursor.stage].wait(cursor.parity);
            // Products of MXFP4 weights stay in flight, so their stages are released one late.
            Barrier& released = shared.empty[PACKED ? previous : cursor.stage];
            multiply_panel(sums, shared.panels[cursor.stage], shared.rows[cursor.stage], warp, across, released);
        }
        shared.written[half].wait(parity ^= 1);
        wait_for_products<0>();
        pin(sums[0]), pin(sums[1]);
        if (PACKED) shared.empty[previous].arrive();
        hand_over(shared.finished[half], sums, warp);
        shared.multiplied[half].arrive();
    }
}

// This block's halves of tiles, in order, and a writing warp's 32 rows of each.
struct Part {
    ExpertTile tile;
    int halves_left = 0, half, first_row, count, first_output;

    __device__ bool next(const Handover& shared) {
        if (!halves_left && tile.next(shared)) halves_left = tile.halves;
        const bool found = halves_left;
        half = halves_left == 2;
        halves_left &= halves_left - 1;
        first_row = tile.first + __shfl_sync(~0u, threadIdx.x % WARPGROUP, 0);
        count = found ? tile.end - first_row : 0;
        first_output = (2 * tile.down + half) * HALF_OUTPUTS;
        return found;
    }

    __device__ static bool inside(int output) { return OUTPUTS % HALF_OUTPUTS == 0 || output < OUTPUTS; }
};

// Lane i has the slot and the routing weight of row i.
struct Result : Part {
    const FinishedRow* rows;
    int slot;
    float gate;
};

// Half of the gate, from a pair of gate and up. The product's two halves are the bits of that float.
__device__ inline float half_gate(unsigned pair) {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(repeat_half(pair, false)), "r"(0x3F000000), "r"(0));
    return __uint_as_float(pair);
}

__device__ inline float fast_tanh(float x) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

__device__ inline float swiglu(unsigned pair) {
    const float half = half_gate(pair);
    return (half * fast_tanh(half) + half) * high_of(pair);
}

// Sixteen lanes take a row.
__device__ inline void write_outputs(const Result& result, const Tensors& tensors) {
    const int piece = threadIdx.x % 16, output = result.first_output + 8 * piece;
#pragma unroll 4
    for (int pair = 0; pair < 16; ++pair) {
        const int i = 2 * pair + threadIdx.x % 32 / 16;
        const uint4 eight = result.rows[i][piece];
        const bool live = i < result.count && result.inside(output);
        const long long row = EPILOGUE == LINEAR ? __shfl_sync(~0u, result.slot, i) : result.first_row + i;
        const long long place = row * (OUTPUTS / 8) + output / 8;
        if (EPILOGUE == LINEAR) {
            store_if(live, reinterpret_cast<uint4*>(tensors.out) + place, eight);
        } else {
            const float weight = __shfl_sync(~0u, result.gate, i);
            const uint2 hidden = {to_bf16_pair(swiglu(eight.x) * weight, swiglu(eight.y) * weight),
                                  to_bf16_pair(swiglu(eight.z) * weight, swiglu(eight.w) * weight)};
            store_if(live && tensors.both, reinterpret_cast<uint4*>(tensors.both) + place, eight);
            store_if(live, reinterpret_cast<uint2*>(tensors.out) + place, hidden);
        }
    }
}

// Lane i gets the warp's sum of values[i % 8].
__device__ inline float sum_over_lanes(float (&values)[8]) {
#pragma unroll
    for (int half = 4; half > 0; half /= 2) {
        const bool upper = threadIdx.x & half;
#pragma unroll
        for (int i = 0; i < half; ++i) {
            const float kept = upper ? values[i + half] : values[i], sent = upper ? values[i] : values[i + half];
            values[i] = kept + __shfl_xor_sync(~0u, sent, half);
        }
    }
    const float sum = values[0] + __shfl_xor_sync(~0u, values[0], 8);
    return sum + __shfl_xor_sync(~0u, sum, 16);
}

// Gate and up of BATCH rows, from row `first` of a part. Each lane copies what it will read itself.
__device__ inline void fetch_batch(Shared& shared, const bf16* both, const Part& part, int first) {
    const int output = part.first_output + threadIdx.x % 32 * 4, left = part.inside(output) ? part.count - first : 0;
    const bf16* from = both + 2 * (static_cast<long long>(part.first_row + first) * OUTPUTS + output);
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
        copy_16_bytes_if(i < left, &shared.both[first / BATCH % 2][i][threadIdx.x % WARPGROUP], from + 2 * i * OUTPUTS);
    commit_copies();
}

// The warp takes a row at a time.
__device__ inline void write_swiglu_gradients(Shared& shared, const Result& result, const Part& next, const Tensors& tensors) {
    const int lane = threadIdx.x % 32, output = result.first_output + 4 * lane;
    const bool inside = result.inside(output);
    uint4* out = reinterpret_cast<uint4*>(tensors.out) + static_cast<long long>(result.first_row) * (OUTPUTS / 4) + output / 4;
    float term = 0;
#pragma unroll 1
    for (int first = 0; first < 32; first += BATCH, out += BATCH * OUTPUTS / 4) {
        unsigned pairs[BATCH][4];
        wait_for_older_copies<1>();
#pragma unroll
        for (int i = 0; i < BATCH; ++i) unpack(shared.both[first / BATCH % 2][i][threadIdx.x % WARPGROUP], pairs[i]);
        const Part ahead = first < 2 * BATCH ? static_cast<Part>(result) : next;
        fetch_batch(shared, tensors.both, ahead, first ^ 2 * BATCH);

        float terms[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
            const uint2 four = reinterpret_cast<const uint2*>(result.rows[first + i])[lane];
            const float grads[4] = {low_of(four.x), high_of(four.x), low_of(four.y), high_of(four.y)};
            const float weight = __shfl_sync(~0u, result.gate, first + i);
            float sum = 0;
#pragma unroll
            for (int q = 0; q < 4; ++q) {
                const float half = half_gate(pairs[i][q]), tanh = fast_tanh(half), silu = half * tanh + half;
                const float grad_silu = grads[q] * high_of(pairs[i][q]), common = grad_silu * (0.5f * weight);
                sum += grad_silu * silu;
                // The slope of silu is (1 + silu + tanh · (1 − silu)) / 2.
                pairs[i][q] = to_bf16_pair(common * (tanh * (1 - silu) + silu) + common, grads[q] * silu * weight);
            }
            terms[i] = inside ? sum : 0;
            store_if(inside && first + i < result.count, out + i * (OUTPUTS / 4), {pairs[i][0], pairs[i][1], pairs[i][2], pairs[i][3]});
        }
        const float sum = sum_over_lanes(terms);
        if (lane / BATCH == first / BATCH) term = sum;
    }
    if (lane < result.count) tensors.terms[static_cast<long long>(result.slot) * HALVES_DOWN + result.first_output / HALF_OUTPUTS] = term;
}

__device__ inline void write(Shared& shared, const Tensors& tensors) {
    Part next;
    int slot = 0, parities = 0;
    float gate = 0;
    const auto look_ahead = [&] {
        if (!next.next(shared)) return false;
        const int own = next.tile.row(threadIdx.x % WARPGROUP);
        if (EPILOGUE != SWIGLU_FORWARD) slot = tensors.order[own];
        if (EPILOGUE != LINEAR) gate = tensors.gates[own];
        return true;
    };
    bool more = look_ahead();
    if (EPILOGUE == SWIGLU_BACKWARD) fetch_batch(shared, tensors.both, next, 0), fetch_batch(shared, tensors.both, next, BATCH);
    while (more) {
        const Result result = {next, shared.finished[next.half] + threadIdx.x % WARPGROUP / 32 * 32, slot, gate};
        more = look_ahead();
        shared.multiplied[result.half].wait(parities >> result.half & 1);
        if (EPILOGUE == SWIGLU_BACKWARD) write_swiglu_gradients(shared, result, next, tensors);
        else write_outputs(result, tensors);
        shared.written[result.half].arrive();
        parities ^= 1 << result.half;
    }
}

extern "C" __global__ void __launch_bounds__(4 * WARPGROUP, 1) grouped_product(
    const __grid_constant__ TensorMap sorted, const bf16* x, const __grid_constant__ Weights weights, const int* order,
    const int* starts, const float* gates, bf16* both, bf16* out, float* terms) {
    extern __shared__ __align__(1024) unsigned char memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    for (int expert = threadIdx.x; expert <= EXPERTS; expert += blockDim.x) shared.starts[expert] = starts[expert];
    if (threadIdx.x / 32 == 1) {
        int row_tiles = 0;
        for (int expert = threadIdx.x % 32; expert < EXPERTS; expert += 32)
            row_tiles += (starts[expert + 1] - starts[expert] + TILE_ROWS - 1) / TILE_ROWS;
        row_tiles = __reduce_add_sync(~0u, row_tiles);
        if (elected()) shared.tiles = row_tiles * PANELS_DOWN;
    }
    if (threadIdx.x < STAGES) {
        shared.full[threadIdx.x].expect_arrivals(BOXES ? 1 : WARPGROUP + 1);
        shared.empty[threadIdx.x].expect_arrivals(2 * WARPGROUP);  // with one lane for each warp, racecheck flags the others
        if (threadIdx.x < 2) shared.multiplied[threadIdx.x].expect_arrivals(WARPGROUP), shared.written[threadIdx.x].expect_arrivals(WARPGROUP);
        publish_barriers();
    }
    __syncthreads();

    const Tensors tensors = {x, order, gates, both, out, terms};
    if (threadIdx.x < WARPGROUP) {
        give_up_registers<48>();
        produce(shared, tensors, sorted, weights);
    } else if (threadIdx.x < 2 * WARPGROUP) {
        give_up_registers<80>();
        write(shared, tensors);
    } else {
        take_registers<192>();
        multiply(shared);
    }
}
