// bf16 weights in experts_hopper.cu: the copy engine brings them as they are stored, to be wgmma's B.
#pragma once
#include "experts_hopper.cuh"
#define DIM HALF_OUTPUTS
#include "hopper_tiles.cuh"

using Weights = TensorMap;  // of the experts' stored matrices, one below the other

struct Panel {
    uint4 boxes[PANEL_OUTPUTS / BOX][BOX][8];
};

// Beyond the last output come zeros or the next expert's weights. Nothing uses their products.
inline void fetch_panel(Panel& to, Barrier& full, const Weights& weights, int expert, int down, int across) {
#pragma unroll
    for (int box = 0; box < PANEL_OUTPUTS / BOX; ++box) {
        const int output = down * PANEL_OUTPUTS + box * BOX, input = across * PANEL_INPUTS;
        if (TRANSPOSED) full.copy_box<1>(to.boxes[box], weights, expert * INPUTS + input, output);
        else full.copy_box<1>(to.boxes[box], weights, expert * OUTPUTS + output, input);
    }
}

// Adds one stage to the sums. Few such stages fit, so each is released at once.
inline void multiply_panel(float (&sums)[2][64], const Panel& panel, const Rows& rows, int warp, int /* across */, Barrier& empty) {
    const auto left = swizzled_descriptor(rows);
    const auto right = swizzled_descriptor(panel.boxes[warp / 4 * 2], TRANSPOSED ? sizeof(panel.boxes[0]) : 16);
    hold(sums[0]), hold(sums[1]);
    begin_products();
#pragma unroll
    for (int i = 0; i < 8; ++i)
        product<1, TRANSPOSED>(sums[i % 2], left + i % 2 * BOX * 8 + i / 2 * 2, right + i / 2 * (TRANSPOSED ? 16 * 8 : 2));
    commit_products();
    wait_for_products<0>();
    empty.arrive();
}

// It leaves the sums at zero, for the next tile.
inline void hand_over(FinishedRow (&finished)[TILE_ROWS], float (&sums)[2][64], int warp) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
        Fragments<DIM> rounded;
        round_to_fragments(rounded, sums[i]);
        FinishedRow& row = finished[i * BOX + warp % 4 * 16 + lane() % 16];
#pragma unroll
        for (int part = 0; part < DIM / 16; ++part) store_matrices<false>(shared_address(&row[2 * part + lane() / 16]), rounded[part]);
#pragma unroll
        for (int j = 0; j < 64; ++j) sums[i][j] = 0;
    }
}
