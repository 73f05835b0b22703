// The tiles of the grouped products on Hopper. Macros: OUTPUTS, INPUTS, and TRANSPOSED,
// which says that the matrix in use, [OUTPUTS, INPUTS], is the transpose of the stored one.
#pragma once
#include "mxfp4.cuh"

// A stage holds a panel of an expert's weights, and the same inputs of a tile's rows.
constexpr int PANEL_OUTPUTS = 256, PANEL_INPUTS = 64, HALF_OUTPUTS = PANEL_OUTPUTS / 2, TILE_ROWS = 128;
constexpr int PANELS_DOWN = (OUTPUTS - 1) / PANEL_OUTPUTS + 1, PANELS_ACROSS = INPUTS / PANEL_INPUTS;

using Rows = uint4[TILE_ROWS][PANEL_INPUTS / 8];

// The spare 16 bytes put a lane's rows into other banks than its neighbours'.
using FinishedRow = uint4[HALF_OUTPUTS / 8 + 1];
