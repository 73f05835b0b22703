// The order in which the Hopper kernel reads MXFP4 weights. Macros: OUTPUTS, INPUTS, and TRANSPOSED,
// which says that the matrix in use, [OUTPUTS, INPUTS], is the transpose of the stored one.
//
// A slab is what one warp multiplies at a time: 32 outputs by 64 inputs. Lane 4g + t has eight words.
// In word w, nibble q of the low half is output 4g + q at input 8w + 2t, and the high half has the
// next input. A panel is the slabs of 256 outputs, and panels run along the inputs first.
#pragma once

constexpr int SLAB_OUTPUTS = 32, SLAB_INPUTS = 64, PANEL_SLABS = 8;
constexpr int PANELS_DOWN = (OUTPUTS - 1) / (PANEL_SLABS * SLAB_OUTPUTS) + 1, PANELS_ACROSS = INPUTS / SLAB_INPUTS;

struct Slab {
    uint4 codes[2][32];  // words 0 to 3 of each lane, and then words 4 to 7
    // Pairs of bf16. A scale always spans 32 inputs of the stored matrix, so this is either
    // [g][block of inputs][q / 2], with two outputs a pair, or if TRANSPOSED [t][w], with two inputs a pair.
    unsigned scales[32];
};

struct Panel {
    Slab slabs[PANEL_SLABS];
};
