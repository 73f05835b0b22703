// A matrix product with an epilogue, on Hopper. Two warpgroups take turns at the matrix units, so that one's
// epilogue runs while the other multiplies its next tile. L2's bandwidth would be the limit, so the two
// blocks of a cluster take tiles above one another, and share their copy of the right operand.
//
// Macros:
//   BACKWARD   The right operand is [terms, columns], and not [columns, terms]. And the epilogue finds, in its
//              staging tile, the same tile of a matrix that the forward pass saved.
#pragma once
#define DIM 128
#include "hopper_tiles.cuh"

constexpr int SIDE = DIM, CLUSTER = 2, THREADS = 3 * WARPGROUP;
// Results leave through a staging tile. Unless it is filled ahead, both warpgroups can use the same one.
constexpr int STAGING = BACKWARD ? 2 : 1, STAGES = 7 - STAGING;

struct Problem {
    int rows, columns, terms;

    int steps() const { return (terms + BOX - 1) / BOX; }
    int across() const { return (columns + SIDE - 1) / SIDE; }
};

// A block's tiles: those number `first`, `first + every`, and so on. Tiles that run together span the smaller
// operand, which then stays in L2 while the other is read once.
struct Walk {
    const int down, across;
    const bool by_rows;
    const int span = by_rows ? across : down;
    int inner, outer, inner_stride, outer_stride, row, column;

    Walk(const Problem& problem, int first, int every)
        : down((problem.rows + CLUSTER * SIDE - 1) / (CLUSTER * SIDE)), across(problem.across()), by_rows(problem.columns <= problem.rows) {
        const int index = (first * gridDim.x + blockIdx.x) / CLUSTER, stride = every * gridDim.x / CLUSTER;
        inner = index % span, outer = index / span, inner_stride = stride % span, outer_stride = stride / span;
    }

    // A division here would hold up the copies.
    bool next() {
        if (inner >= span) inner -= span, ++outer;
        if (outer >= (by_rows ? down : across)) return false;
        row = ((by_rows ? outer : inner) * CLUSTER + blockIdx.x % CLUSTER) * SIDE, column = (by_rows ? inner : outer) * SIDE;
        inner += inner_stride, outer += outer_stride;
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
    Tile<SIDE> staging[STAGING];
    struct {
        uint4 left[2][BOX][8], right[2][BOX][8];
    } stages[STAGES];
    Barrier full[STAGES], empty[STAGES];
    Barrier turn[2], vacant[2], staged[2];  // of each computing warpgroup
};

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
            full.copy_box<CLUSTER>(stage.right[rank], right, BACKWARD ? term : column, BACKWARD ? column : term);
        }
}

inline void copy_results(Shared& shared, const Problem& problem, int which, const TensorMap& saved, const TensorMap& out) {
    Tile<SIDE>& staging = shared.staging[which];
    int number = which;
    for (Walk tile(problem, which, STAGING); tile.next(); number += STAGING) {
        Barrier& vacant = shared.vacant[number % 2];
        vacant.arrive_expecting(BACKWARD * sizeof(staging));
        if (BACKWARD)
            for (int strip = 0; strip < 2; ++strip) vacant.copy_box<1>(staging[strip], saved, tile.row, tile.column + strip * BOX);
        shared.staged[number % 2].wait(number / 2 % 2);
        for (int strip = 0; strip < 2; ++strip)
            asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
                         ::"l"(&out), "r"(tile.column + strip * BOX), "r"(tile.row), "r"(shared_address(staging[strip])) : "memory");
        wait_until_sent();
    }
}

// Starts a stage's products, and gives its slot.
template <int ADD>
inline int start_step(float (&sums)[2][SIDE / 2], Shared& shared, Cursor<STAGES>& cursor) {
    const int slot = cursor.stage;
    const auto& stage = shared.stages[slot];
    const auto left = swizzled_descriptor(stage.left), right = swizzled_descriptor(stage.right, BACKWARD ? sizeof(stage.right[0]) : 16);
    shared.full[slot].wait(cursor.parity);
    cursor.advance();
    begin_products();
#pragma unroll
    for (int half = 0; half < 2; ++half) product<ADD, BACKWARD>(sums[half], left + half * BOX * 8, right);
#pragma unroll
    for (int i = 2; i < 8; ++i)
        product<1, BACKWARD>(sums[i % 2], left + i % 2 * BOX * 8 + i / 2 * 2, right + i / 2 * (BACKWARD ? 16 * 8 : 2));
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
        int slot = start_step<0>(sums, shared, cursor);
#pragma unroll 1
        for (int step = 1; step < steps; ++step) {
            const int next = start_step<1>(sums, shared, cursor);
            wait_for_products<1>();
            release(slot);
            slot = next;
        }
        shared.turn[!group].arrive();
        wait_for_products<0>();
        hold(sums[0]), hold(sums[1]);
        release(slot);
        skip_tile();

        Tile<SIDE>& staging = shared.staging[group % STAGING];
        if (BACKWARD) shared.vacant[group].wait(parity);
        epilogue(sums[0], Place{tile.row + warp_row, tile.column, staging, warp_row});
        epilogue(sums[1], Place{tile.row + BOX + warp_row, tile.column, staging, BOX + warp_row});
        if (!BACKWARD) hold(sums[0]), hold(sums[1]), shared.vacant[group].wait(parity);
        stage_rows(staging, warp_row, sums[0]), stage_rows(staging, BOX + warp_row, sums[1]);
        publish_to_copy_engine();
        shared.staged[group].arrive();
    }
}

// out = epilogue(left · right), which gets a warp's 16 rows at a time.
// The copy engine supplies zeros outside the operands, and writes nothing outside `out`.
template <class Epilogue>
inline void fused_product(
    const Problem& problem, const TensorMap& left, const TensorMap& right, const TensorMap& saved, const TensorMap& out,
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
        if (warp == STAGING && elected()) copy_operands(shared, problem, left, right);
        if (warp < STAGING && elected()) copy_results(shared, problem, warp, saved, out);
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
