// The order in which the Hopper kernel reads MXFP4 weights. Macros: OUTPUTS, INPUTS, and TRANSPOSED,
// which says that the matrix in use, [OUTPUTS, INPUTS], is the transpose of the stored one.
//
// A slab is what one warp multiplies at a time: 32 outputs by 64 inputs. Lane 4g + t has eight words.
// Word w holds four pairs of codes: pair q is output 4g + q at inputs 8w + 2t and 8w + 2t + 1.
// A panel is the slabs of 256 outputs, and panels run along the inputs first.
#pragma once
#include "mxfp4.cuh"

constexpr int SLAB_OUTPUTS = 32, SLAB_INPUTS = 64, PANEL_SLABS = 8;
constexpr int PANELS_DOWN = (OUTPUTS - 1) / (PANEL_SLABS * SLAB_OUTPUTS) + 1, PANELS_ACROSS = INPUTS / SLAB_INPUTS;

struct Slab {
    uint4 codes[2][32];  // words 0 to 3 of each lane, and then words 4 to 7
    // Pairs of bf16. A scale always spans 32 inputs of the stored matrix, so this is either
    // [g][block of inputs][q / 2], with two outputs a pair, or if TRANSPOSED [t][w], with two inputs a pair.
    // They include the elements' factor of 2^126, unless the slab is `large`: then one would overflow.
    unsigned scales[32];
};

struct Panel {
    Slab slabs[PANEL_SLABS];
    alignas(16) bool large[PANEL_SLABS];
};

__device__ inline unsigned rotate_left(unsigned word, int by) { return __funnelshift_l(word, word, by); }

// From pairs in nibble q of either half. Decoding competes with the tensor cores for registers, so the bits go
// where it takes the fewest steps: three pairs are ELEMENT_BITS, rotated by 0, 3 and 6, and the last fills the gaps.
__device__ inline unsigned to_word(unsigned nibbles) {
    const auto move = [&](unsigned bits, int by) { return rotate_left(nibbles & bits * 0x10001, by); };
    return move(0x7, 6) | move(0x8, 12) | move(0x70, 5) | move(0x80, 11) | move(0x700, 4) | move(0x800, 10) |
           move(0x1000, -8) | move(0x6000, -13) | move(0x8000, -12);
}

// Pair q, times 2^-126. The product makes three copies of the last pair's bits, of which none overlap.
__device__ inline unsigned pair_of(unsigned word, int q) {
    return (q < 3 ? rotate_left(word, -3 * q) : (word & 0x001B001B) * 0x1084) & ELEMENT_BITS;
}
