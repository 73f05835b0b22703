// A matrix product with an epilogue, on Hopper. Two warpgroups take turns at the matrix units, so that one's
// epilogue runs while the other multiplies its next tile. L2's bandwidth would be the limit, so the two
// blocks of a cluster take tiles above one another, and share their copy of the right operand.
//
// An epilogue has:
//   DOWN           the right operand is [terms, columns], and not [columns, terms]
//   READS          the staging tile first gets the same tile of another matrix
//   operator()     turns a warp's 16 rows of sums into results
#pragma once
#define DIM 128
#include "hopper_tiles.cuh"

constexpr int SIDE = DIM, STAGES = 5, CLUSTER = 2, THREADS = 3 * WARPGROUP;

struct Problem {
    int rows, columns, terms;

    int steps() const { return (terms + BOX - 1) / BOX; }
};

// A block's tiles: those number `first`, `first + every`, and so on.
struct Walk {
    const Problem& problem;
    int index, stride, row, column;

    Walk(const Problem& problem, int first, int every)
        : problem(problem), index((first * gridDim.x + blockIdx.x) / CLUSTER), stride(every * gridDim.x / CLUSTER) {}

    // Tiles that run together span the smaller operand, which then stays in L2 while the other is read once.
    bool next() {
        const int down = (problem.rows + CLUSTER * SIDE - 1) / (CLUSTER * SIDE), across = (problem.columns + SIDE - 1) / SIDE;
        if (index >= down * across) return false;
        const bool by_rows = problem.columns <= problem.rows;
        row = ((by_rows ? index / across : index % down) * CLUSTER + blockIdx.x % CLUSTER) * SIDE;
        column = (by_rows ? index % across : index / down) * SIDE;
        index += stride;
        return true;
    }
};

// A warp's 16 rows: where they begin in the result, and in the staging tile.
struct Place {
    int row, column;
    const Tile<SIDE>& staging;
    int first;
};

struct Shared {
    Tile<SIDE> staging[2];
    struct {
        uint4 left[2][BOX][8], right[2][BOX][8];
    } stages[STAGES];
    Barrier full[STAGES], empty[STAGES];
    Barrier turn[2], vacant[2], staged[2];  // of each computing warpgroup
};

template <bool DOWN>
inline void copy_operands(Shared& shared, const Problem& problem, const TensorMap& left, const TensorMap& right) {
    const int rank = blockIdx.x % CLUSTER;
    Cursor<STAGES> cursor;
    for (Walk tile(problem, 0, 1); tile.next();)
        for (int term = 0; term < problem.terms; term += BOX, cursor.advance()) {
            auto& stage = shared.stages[cursor.stage];
            Barrier& full = shared.full[cursor.stage];
            const int column = tile.column + rank * BOX;
            shared.empty[cursor.stage].wait(cursor.parity ^ 1);
            full.arrive_expecting(sizeof(stage));
            full.copy_box<1>(stage.left, left, tile.row, term);
            full.copy_box<CLUSTER>(stage.right[rank], right, DOWN ? term : column, DOWN ? column : term);
        }
}

template <bool READS>
inline void copy_results(Shared& shared, const Problem& problem, int group, const TensorMap& other, const TensorMap& out) {
    Tile<SIDE>& staging = shared.staging[group];
    int parity = 0;
    for (Walk tile(problem, group, 2); tile.next(); parity ^= 1) {
        shared.vacant[group].arrive_expecting(READS * sizeof(staging));
        if (READS)
            for (int strip = 0; strip < 2; ++strip)
                shared.vacant[group].copy_box<1>(staging[strip], other, tile.row, tile.column + strip * BOX);
        shared.staged[group].wait(parity);
        for (int strip = 0; strip < 2; ++strip)
            asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
                         ::"l"(&out), "r"(tile.column + strip * BOX), "r"(tile.row), "r"(shared_address(staging[strip])) : "memory");
        wait_until_sent();
    }
}

// Starts a stage's products, and gives its slot.
template <int ADD, int DOWN>
inline int start_step(float (&sums)[2][SIDE / 2], Shared& shared, Cursor<STAGES>& cursor) {
    const int slot = cursor.stage;
    const auto& stage = shared.stages[slot];
    const auto left = swizzled_descriptor(stage.left), right = swizzled_descriptor(stage.right, DOWN ? sizeof(stage.right[0]) : 16);
    shared.full[slot].wait(cursor.parity);
    cursor.advance();
    begin_products();
#pragma unroll
    for (int half = 0; half < 2; ++half) product<ADD, DOWN>(sums[half], left + half * BOX * 8, right);
#pragma unroll
    for (int i = 2; i < 8; ++i)
        product<1, DOWN>(sums[i % 2], left + i % 2 * BOX * 8 + i / 2 * 2, right + i / 2 * (DOWN ? 16 * 8 : 2));
    commit_products();
    return slot;
}

template <class Epilogue>
inline void compute(Shared& shared, const Problem& problem, int group, const Epilogue& epilogue) {
    const int steps = problem.steps(), warp_row = uniform(threadIdx.x / 32 % 4) * 16;
    Cursor<STAGES> cursor;
    const auto skip_tile = [&] {
        cursor.stage += steps;
        cursor.parity ^= cursor.stage / STAGES % 2, cursor.stage %= STAGES;
    };
    const auto release = [&](int slot) {
        if (lane() < CLUSTER) shared.empty[slot].arrive_in_block(lane());
    };
    if (group) skip_tile();
    int parity = 0;
    for (Walk tile(problem, group, 2); tile.next(); parity ^= 1) {
        float sums[2][SIDE / 2];
#pragma unroll
        for (int i = 0; i < SIDE; ++i) asm volatile("" : "=f"(sums[i % 2][i / 2]));  // the first product ignores them
        shared.turn[group].wait(parity ^ !group);
        int slot = start_step<0, Epilogue::DOWN>(sums, shared, cursor);
#pragma unroll 1
        for (int step = 1; step < steps; ++step) {
            const int next = start_step<1, Epilogue::DOWN>(sums, shared, cursor);
            wait_for_products<1>();
            release(slot);
            slot = next;
        }
        shared.turn[!group].arrive();
        wait_for_products<0>();
        hold(sums[0]), hold(sums[1]);
        release(slot);
        skip_tile();

        shared.vacant[group].wait(parity);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int first = half * BOX + warp_row;
            epilogue(sums[half], Place{tile.row + first, tile.column, shared.staging[group], first});
            stage_rows(shared.staging[group], first, sums[half]);
        }
        publish_to_copy_engine();
        shared.staged[group].arrive();
    }
}

// out = epilogue(left · right). The copy engine supplies zeros outside the operands, and writes nothing outside `out`.
template <class Epilogue>
inline void fused_product(
    const Problem& problem, const TensorMap& left, const TensorMap& right, const TensorMap& other, const TensorMap& out,
    const Epilogue& epilogue) {
    Shared& shared = shared_memory_as<Shared>();
    if (threadIdx.x == 0) {
        for (int i = 0; i < STAGES; ++i) shared.full[i].expect_arrivals(1), shared.empty[i].expect_arrivals(4 * CLUSTER);
        for (int i = 0; i < 2; ++i)
            shared.turn[i].expect_arrivals(WARPGROUP), shared.vacant[i].expect_arrivals(1), shared.staged[i].expect_arrivals(WARPGROUP);
        publish_barriers();
    }
    sync_cluster();
    const int warp = uniform(threadIdx.x / 32);
    if (warp < 4) {
        give_up_registers<40>();
        if (warp == 2 && lane() == 0) copy_operands<Epilogue::DOWN>(shared, problem, left, right);
        if (warp < 2 && lane() == 0) copy_results<Epilogue::READS>(shared, problem, warp, other, out);
        __syncwarp();
        sync_cluster();  // the other block still arrives at this one's barriers
    } else {
        take_registers<232>();
        compute(shared, problem, warp / 4 - 1, epilogue);
        sync_cluster();
    }
}

#define FUSED_PRODUCT extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(THREADS, 1)
#define MATRIX const __grid_constant__ TensorMap
