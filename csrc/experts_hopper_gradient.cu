// The weight gradients on Hopper: gatheredᵀ · sorted over each expert's rows, in fp32.
//
// A persistent block computes tiles of 128 columns of `gathered`, which has a row a token, by 256 columns
// of `sorted`. L2's bandwidth would be the limit, so the blocks of a cluster share their copy of `sorted`.
//
// Macros:
//   EXPERTS, TOP_K
//   GATHERED, SORTED   the two widths, in multiples of 64
//   GATHER_LEFT        the result is [experts, GATHERED, SORTED], and not [experts, SORTED, GATHERED]
//   CLUSTER            1 or 2 blocks
#include "experts_hopper_ptx.cuh"

constexpr int STAGES = 4, STAGE_ROWS = 64, WARPGROUP = 128, CONSUMER_WARPS = 8;
constexpr int STRIP_COLUMNS = 64, GATHERED_STRIPS = 2, SORTED_STRIPS = 4;
constexpr int TILES_DOWN = (GATHERED - 1) / (CLUSTER * GATHERED_STRIPS * STRIP_COLUMNS) + 1;
constexpr int TILES_ACROSS = (SORTED - 1) / (SORTED_STRIPS * STRIP_COLUMNS) + 1;

using Strip = uint4[STAGE_ROWS][8];

struct Ring {
    Strip gathered[STAGES][GATHERED_STRIPS], sorted[STAGES][SORTED_STRIPS];
    Barrier full[STAGES], empty[STAGES];
    int starts[EXPERTS + 1], busiest[EXPERTS];
};

// A tile takes as long as its expert has rows. Dealing them out longest first, and back and forth,
// gives every cluster about the same work.
struct Tile {
    int expert, first, end, gathered_column, sorted_column;
    int round = 0;

    __device__ bool next(const Ring& ring) {
        const int clusters = gridDim.x / CLUSTER, cluster = blockIdx.x / CLUSTER;
        const int index = round * clusters + (round % 2 ? clusters - 1 - cluster : cluster);
        if (index >= EXPERTS * TILES_DOWN * TILES_ACROSS) return false;
        ++round;
        expert = ring.busiest[index / (TILES_DOWN * TILES_ACROSS)];
        first = ring.starts[expert], end = ring.starts[expert + 1];
        gathered_column = (index % TILES_DOWN * CLUSTER + blockIdx.x % CLUSTER) * GATHERED_STRIPS * STRIP_COLUMNS;
        sorted_column = index / TILES_DOWN % TILES_ACROSS * SORTED_STRIPS * STRIP_COLUMNS;
        return true;
    }
};

// The last stage of `sorted` runs on into the next expert's rows. There `gathered` is filled with zeros.
__device__ inline void produce(Ring& ring, const bf16* gathered, const TensorMap& sorted, const int* order) {
    const int lane = threadIdx.x % 32, warp_row = threadIdx.x / 32 * 16, piece = lane % 16;
    Cursor<STAGES> cursor;
    for (Tile tile; tile.next(ring);) {
        const int column = tile.gathered_column + 8 * piece;
        // A warp copies 16 rows a stage, and looks up their slots a whole ring ahead.
        int slots[STAGES];
        const auto look_up = [&](int first) {
            const int row = first + warp_row + lane % 16;
            return row < tile.end ? order[row] : -1;
        };
#pragma unroll
        for (int i = 0; i < STAGES; ++i) slots[i] = look_up(tile.first + i * STAGE_ROWS);
#pragma unroll 1
        for (int first = tile.first; first < tile.end;) {
#pragma unroll
            for (int i = 0; i < STAGES; ++i, first += STAGE_ROWS, cursor.advance()) {
                if (first >= tile.end) break;
                Barrier& full = ring.full[cursor.stage];
                ring.empty[cursor.stage].wait(cursor.parity ^ 1);
                if (threadIdx.x == 0) {
                    full.arrive_expecting(sizeof(ring.sorted[0]));
#pragma unroll
                    for (int share = 0; share < SORTED_STRIPS / CLUSTER; ++share) {
                        const int strip = share * CLUSTER + blockIdx.x % CLUSTER;
                        full.copy_box<CLUSTER>(ring.sorted[cursor.stage][strip], sorted, first, tile.sorted_column + strip * STRIP_COLUMNS);
                    }
                }
                __syncwarp();
#pragma unroll
                for (int pair = 0; pair < 8; ++pair) {
                    const int own = 2 * pair + lane / 16, slot = __shfl_sync(~0u, slots[i], own);
                    const bool inside = slot >= 0 && column < GATHERED;
                    const long long place = inside ? static_cast<long long>(static_cast<unsigned>(slot) / TOP_K) * GATHERED + column : 0;
                    copy_16_bytes(&ring.gathered[cursor.stage][piece / 8][warp_row + own][(piece ^ own) % 8], gathered + place, inside);
                }
                full.arrive_after_copies();
                slots[i] = look_up(first + STAGES * STAGE_ROWS);
            }
        }
    }
    wait_for_copies();
}

__device__ inline void write(const float (&sums)[128], const Tile& tile, int warp, float* out) {
    const int down = tile.gathered_column + 16 * warp + threadIdx.x % 32 / 4, across = tile.sorted_column + threadIdx.x % 4 * 2;
    if (down >= GATHERED) return;
    out += static_cast<long long>(tile.expert) * GATHERED * SORTED + (GATHER_LEFT ? down * SORTED + across : across * GATHERED + down);
#pragma unroll
    for (int i = 0; i < 128; i += 2) {
        const int row = i % 4 * 4, column = i / 4 * 8;
        if (SORTED % (SORTED_STRIPS * STRIP_COLUMNS) && tile.sorted_column + column / STRIP_COLUMNS * STRIP_COLUMNS >= SORTED) break;
        if (GATHER_LEFT) *reinterpret_cast<float2*>(out + row * SORTED + column) = {sums[i], sums[i + 1]};
        else out[column * GATHERED + row] = sums[i], out[(column + 1) * GATHERED + row] = sums[i + 1];
    }
}

__device__ inline void consume(Ring& ring, float* out) {
    const int lane = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32 - 4, 0);
    Cursor<STAGES> cursor;
    for (Tile tile; tile.next(ring);) {
        float sums[128] = {};
        int previous = -1;
        const auto release = [&] {
            if (previous >= 0 && lane < CLUSTER) ring.empty[previous].arrive_in_block(lane);
        };
        pin(sums);
#pragma unroll 1
        for (int first = tile.first; first < tile.end; first += STAGE_ROWS, previous = cursor.stage, cursor.advance()) {
            ring.full[cursor.stage].wait(cursor.parity);
            begin_products();
#pragma unroll
            for (int row = 0; row < STAGE_ROWS; row += 16)
                add_transposed_async(sums, swizzled_descriptor(ring.gathered[cursor.stage][warp / 4][row]),
                                     swizzled_descriptor(ring.sorted[cursor.stage][0][row], sizeof(Strip)));
            commit_products();
            wait_for_products<1>();
            release();
        }
        wait_for_products<0>();
        pin(sums);
        release();
        write(sums, tile, warp, out);
    }
}

extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(3 * WARPGROUP, 1) weight_gradient(
    const __grid_constant__ TensorMap sorted, const bf16* gathered, const int* order, const int* starts, float* out) {
    extern __shared__ __align__(1024) unsigned char memory[];
    Ring& ring = *reinterpret_cast<Ring*>(memory);
    for (int expert = threadIdx.x; expert <= EXPERTS; expert += blockDim.x) ring.starts[expert] = starts[expert];
    if (threadIdx.x < STAGES) {
        ring.full[threadIdx.x].expect_arrivals(WARPGROUP + 1);
        ring.empty[threadIdx.x].expect_arrivals(CLUSTER * CONSUMER_WARPS);
        publish_barriers();
    }
    __syncthreads();
    for (int expert = threadIdx.x; expert < EXPERTS; expert += blockDim.x) {
        const int rows = ring.starts[expert + 1] - ring.starts[expert];
        int rank = 0;
        for (int other = 0; other < EXPERTS; ++other) rank += ring.starts[other + 1] - ring.starts[other] + (other < expert) > rows;
        ring.busiest[rank] = expert;
    }
    sync_cluster();

    // No block may leave while another can still arrive at its barriers.
    if (threadIdx.x < WARPGROUP) {
        give_up_registers<56>();
        produce(ring, gathered, sorted, order);
        sync_cluster();
    } else {
        take_registers<224>();
        consume(ring, out);
        sync_cluster();
    }
}
