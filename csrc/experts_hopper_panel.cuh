// The order in which the Hopper kernel reads MXFP4 weights.
//
// A slab is what one warp multiplies at a time: 32 outputs by 64 inputs. Lane 4g + t has eight words.
// Word w holds four pairs of codes: pair q is output 4g + q at inputs 8w + 2t and 8w + 2t + 1.
// A panel is the slabs of 256 outputs, and panels run along the inputs first.
#pragma once
#include "experts_hopper.cuh"

constexpr int SLAB_OUTPUTS = 32, PANEL_SLABS = PANEL_OUTPUTS / SLAB_OUTPUTS;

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

// From pairs in nibble q of either half. Decoding competes with the tensor cores for registers, so the bits go
// where it takes the fewest steps: three pairs are ELEMENT_BITS, rotated by 0, 3 and 6, and the last fills the gaps.
__device__ inline unsigned to_word(unsigned nibbles) {
    const unsigned magnitudes = (nibbles & 0x00070007) * 64 + (nibbles & 0x00700070) * 32 + (nibbles & 0x07000700) * 16;
    const unsigned long long signs = (nibbles & 0x08880888) * 0x1C00ull;
    const unsigned last = nibbles >> 13 & 0x00030003 | nibbles >> 12 & 0x00080008 | nibbles >> 8 & 0x00100010;
    return magnitudes | (signs | signs >> 32) & 0x80248024 | last;
}

// Pair q, times 2^-126. The product makes three copies of the last pair's bits, of which none overlap.
__device__ inline unsigned pair_of(unsigned word, int q) {
    return (q < 3 ? __funnelshift_r(word, word, 3 * q) : (word & 0x001B001B) * 0x1084) & ELEMENT_BITS;
}
