// The weight gradients on Hopper: gatheredᵀ · sorted over each expert's rows, in fp32.
//
// A persistent block computes tiles of 128 columns of `gathered`, which has a row a token, by 192 or 256
// columns of `sorted`. L2's bandwidth would be the limit, so the blocks of a cluster share their copy of that.
//
// Macros:
//   EXPERTS, TOP_K
//   GATHERED, SORTED   the two widths, in multiples of 64
//   GATHER_LEFT        the result is [experts, GATHERED, SORTED], and not [experts, SORTED, GATHERED]
//   CLUSTER            1 or 2 blocks
//   SORTED_STRIPS      3 or 4: a tile is 192 or 256 columns of `sorted`
//   ADD                add to `out`, instead of overwriting it
//   SPLIT              cut the rows into equal runs, and write run r of expert e to matrix r + e of `out`
#include "experts_hopper_extras.cuh"

constexpr int STAGE_ROWS = 32, PRODUCER_WARPS = 4, CONSUMER_WARPS = 8;
constexpr int STRIP_COLUMNS = 64, GATHERED_STRIPS = 2;
constexpr int TILES_DOWN = (GATHERED - 1) / (CLUSTER * GATHERED_STRIPS * STRIP_COLUMNS) + 1;
constexpr int TILES_ACROSS = (SORTED - 1) / (SORTED_STRIPS * STRIP_COLUMNS) + 1;

constexpr int TILES = TILES_DOWN * TILES_ACROSS;

// A finished tile leaves in two halves, each laid out as in `out`. The padding avoids bank conflicts.
constexpr int HALF_GATHERED = GATHERED_STRIPS * STRIP_COLUMNS, HALF_SORTED = SORTED_STRIPS * STRIP_COLUMNS / 2, HALF_SUMS = HALF_SORTED / 2;
constexpr int HALF_ROWS = GATHER_LEFT ? HALF_GATHERED : HALF_SORTED, HALF_COLUMNS = GATHER_LEFT ? HALF_SORTED : HALF_GATHERED;
constexpr int OUT_ROWS = GATHER_LEFT ? GATHERED : SORTED, OUT_COLUMNS = GATHER_LEFT ? SORTED : GATHERED;

using Strip = uint4[STAGE_ROWS][8];

constexpr int STAGES = SORTED_STRIPS == 4 ? 6 : 8;

struct Ring {
    Strip gathered[STAGES][GATHERED_STRIPS], sorted[STAGES][SORTED_STRIPS];
    float half[HALF_ROWS][HALF_COLUMNS + (GATHER_LEFT ? 8 : 4)];
    Barrier full[STAGES], empty[STAGES];
    int starts[EXPERTS + 1], busiest[EXPERTS];
};

// A tile takes as long as its expert has rows. Dealing them out longest first, and back and forth,
// gives every cluster about the same work. With SPLIT, a cluster has one place in every matrix of its run.
struct Tile {
    int matrix, first, end, gathered_column, sorted_column;
    int round = 0;

    __device__ bool next(const Ring& ring) {
        const int clusters = gridDim.x / CLUSTER, cluster = blockIdx.x / CLUSTER;
        const int index = SPLIT ? cluster : round * clusters + (round % 2 ? clusters - 1 - cluster : cluster);
        gathered_column = (index % TILES_DOWN * CLUSTER + blockIdx.x % CLUSTER) * GATHERED_STRIPS * STRIP_COLUMNS;
        sorted_column = index / TILES_DOWN % TILES_ACROSS * SORTED_STRIPS * STRIP_COLUMNS;
        if (SPLIT) {
            const int run = index / TILES, run_rows = ring.starts[EXPERTS] / (clusters / TILES) + 1;
            while (round < EXPERTS) {
                const int expert = round++;
                first = max(ring.starts[expert], run * run_rows), end = min(ring.starts[expert + 1], (run + 1) * run_rows);
                matrix = run + expert;
                if (first < end) return true;
            }
            return false;
        }
        if (index >= EXPERTS * TILES) return false;
        ++round;
        matrix = ring.busiest[index / TILES];
        first = ring.starts[matrix], end = ring.starts[matrix + 1];
        return true;
    }
};

// The producing warps take turns with the stages. Lane i knows the slot of row i.
struct Stage {
    Tile tile;
    int first, slot;

    __device__ bool skip(int stages, const Ring& ring, const int* order) {
        for (first += stages * STAGE_ROWS; first >= tile.end;) {
            const int beyond = (first - tile.end) / STAGE_ROWS;
            if (!tile.next(ring)) return false;
            first = tile.end + (beyond - (tile.end - tile.first + STAGE_ROWS - 1) / STAGE_ROWS) * STAGE_ROWS;
        }
        slot = order[max(first + static_cast<int>(threadIdx.x % 32), tile.first)];
        return true;
    }
};

// A tile's first stage may begin in the expert before, and there `gathered` is filled with zeros. Running on past
// the end instead could meet rows that nothing wrote, since an id out of range has none, and 0 · NaN is NaN.
__device__ inline void produce(Ring& ring, const bf16* gathered, const TensorMap& sorted, const int* order) {
    const int lane = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32, 0), piece = lane % 8;
    Cursor<STAGES> cursor = {warp};
    Stage next = {};
    for (bool more = next.skip(warp, ring, order); more;) {
        const Stage stage = next;
        const unsigned token = static_cast<unsigned>(stage.slot) / TOP_K;
        const bf16* column = gathered + stage.tile.gathered_column + 8 * piece;
        const bf16* sources[STAGE_ROWS / 4];
#pragma unroll
        for (int i = 0; i < STAGE_ROWS / 4; ++i) sources[i] = column + static_cast<unsigned long long>(__shfl_sync(~0u, token, 4 * i + lane / 8)) * GATHERED;
        more = next.skip(PRODUCER_WARPS, ring, order);

        Barrier& full = ring.full[cursor.stage];
        ring.empty[cursor.stage].wait(cursor.parity ^ 1);
        if (elected()) {
            full.arrive_expecting(sizeof(ring.sorted[0]));
#pragma unroll
            for (int share = 0; share < (SORTED_STRIPS + CLUSTER - 1) / CLUSTER; ++share)
                if (const int strip = share * CLUSTER + blockIdx.x % CLUSTER; strip < SORTED_STRIPS)
                    full.copy_box<CLUSTER>(ring.sorted[cursor.stage][strip], sorted, stage.first, stage.tile.sorted_column + strip * STRIP_COLUMNS);
        }
#pragma unroll
        for (int i = 0; i < STAGE_ROWS / 4; ++i) {
            const int row = 4 * i + lane / 8;
#pragma unroll
            for (int strip = 0; strip < GATHERED_STRIPS; ++strip)
                if (GATHERED % HALF_GATHERED == 0 || stage.tile.gathered_column + strip * STRIP_COLUMNS < GATHERED)
                    copy_16_bytes(&ring.gathered[cursor.stage][strip][row][piece ^ row % 8], sources[i] + strip * STRIP_COLUMNS, row >= stage.tile.first - stage.first);
        }
        full.arrive_after_copies();
#pragma unroll
        for (int i = 0; i < PRODUCER_WARPS; ++i) cursor.advance();
    }
    wait_for_copies();
}

// The last tile, on its way out while the next is multiplied: one half in shared memory, and one in registers.
// Each warp sends one row per step. All blocks' tiles at once would be a burst that stalls their loads.
struct Outbox {
    static constexpr int STEPS_A_HALF = HALF_ROWS / CONSUMER_WARPS;
    Ring& ring;
    float* out;
    int warp, step = 2 * STEPS_A_HALF, matrix, row, column;
    float held[HALF_SUMS];

    __device__ bool busy() const { return step < 2 * STEPS_A_HALF; }

    __device__ void lay_out(const float* sums) {
        wait_until_sent();
        sync_some<2 * WARPGROUP>();
#pragma unroll
        for (int i = 0; i < HALF_SUMS; i += 2) {
            const int down = 16 * warp + threadIdx.x % 32 / 4 + i % 4 * 4, across = threadIdx.x % 4 * 2 + i / 4 * 8;
            if (GATHER_LEFT) *reinterpret_cast<float2*>(&ring.half[down][across]) = {sums[i], sums[i + 1]};
            else ring.half[across][down] = sums[i], ring.half[across + 1][down] = sums[i + 1];
        }
        publish_to_copy_engine();
        sync_some<2 * WARPGROUP>();
    }

    __device__ void take(const float (&sums)[2 * HALF_SUMS], const Tile& tile) {
        lay_out(sums);
#pragma unroll
        for (int i = 0; i < HALF_SUMS; ++i) held[i] = sums[HALF_SUMS + i];
        step = 0, matrix = tile.matrix;
        row = GATHER_LEFT ? tile.gathered_column : tile.sorted_column, column = GATHER_LEFT ? tile.sorted_column : tile.gathered_column;
    }

    __device__ void advance() {
        if (step == STEPS_A_HALF) lay_out(held), (GATHER_LEFT ? column : row) += HALF_SORTED;
        const int own = step++ % STEPS_A_HALF * CONSUMER_WARPS + warp, count = min(HALF_COLUMNS, OUT_COLUMNS - column);
        if (row + own < OUT_ROWS && count > 0 && elected())
            send<ADD>(out + (static_cast<long long>(matrix) * OUT_ROWS + row + own) * OUT_COLUMNS + column, ring.half[own], count);
        __syncwarp();
    }

    __device__ void flush() {
#pragma unroll 1
        while (busy()) advance();
    }
};

__device__ inline void consume(Ring& ring, float* out) {
    const int lane = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32 - 4, 0);
    Cursor<STAGES> cursor;
    Outbox outbox = {ring, out, warp};
    for (Tile tile; tile.next(ring);) {
        float sums[2 * HALF_SUMS] = {};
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
            if (outbox.busy()) outbox.advance();
        }
        wait_for_products<0>();
        pin(sums);
        release();
        outbox.flush();
        outbox.take(sums, tile);
    }
    outbox.flush();
    wait_until_sent();
}

extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(3 * WARPGROUP, 1) weight_gradient(
    const __grid_constant__ TensorMap sorted, const bf16* gathered, const int* order, const int* starts, float* out) {
    extern __shared__ __align__(1024) unsigned char memory[];
    Ring& ring = *reinterpret_cast<Ring*>(memory);
    for (int expert = threadIdx.x; expert <= EXPERTS; expert += blockDim.x) ring.starts[expert] = starts[expert];
    if (threadIdx.x < STAGES) {
        ring.full[threadIdx.x].expect_arrivals(32 + 1);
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
        give_up_registers<72>();
        produce(ring, gathered, sorted, order);
        sync_cluster();
    } else {
        take_registers<216>();
        consume(ring, out);
        sync_cluster();
    }
}
