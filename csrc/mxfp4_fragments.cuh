// MXFP4 in fragment order: how it is stored, and how registers decode it for mma.m16n8k16.
//
// A step is 16 outputs by 64 inputs. Lane 4g + t holds outputs 2g and 2g + 1, which are the
// fragment's rows g and g + 8, and inputs 16t to 16t + 15. The sum does not care in which order the
// inputs come, so word j of the lane's four is the A operand for inputs 16t + 4j to 16t + 4j + 3.
//
// An expert stores the codes of all its steps (512 bytes each), and then their scales (32 bytes
// each). Steps run along the inputs first.
#pragma once
#include "mxfp4.cuh"

constexpr int STEP_OUTPUTS = 16, STEP_INPUTS = 64;
constexpr int STEP_CODE_BYTES = 512, STEP_SCALE_BYTES = 32;

// Which two of a step's scale bytes, one for each of its outputs, are this lane's.
__device__ inline int scale_pair_of(int lane) { return lane / 2; }

// The two codes of a canonical byte, as such a pair.
__device__ inline unsigned spread(unsigned byte) {
    return (byte * 0x00040040 & 0x01C001C0) | (byte * 0x01001000 & 0x80008000);
}

// Four pairs interlock in one word. Three need only a shift to come out, and the last fills the gaps.
__device__ inline unsigned interlock(const unsigned (&pairs)[4]) {
    const unsigned last = (pairs[3] & 0x80008000) >> 1 | (pairs[3] & 0x01000100) << 5 | (pairs[3] & 0x00C000C0) << 4;
    return pairs[0] | pairs[1] >> 3 | pairs[2] >> 6 | last;
}

__device__ inline void unlock(unsigned word, unsigned (&pairs)[4]) {
    pairs[0] = word & ELEMENT_BITS;
    pairs[1] = word << 3 & ELEMENT_BITS;
    pairs[2] = word << 6 & ELEMENT_BITS;
    pairs[3] = (word << 1 & 0x80008000) | (word >> 5 & 0x01000100) | (word >> 4 & 0x00C000C0);
}

// Below scale byte 128, as in any trained weight, 2^126 and the scale fit in one bf16 factor.
constexpr unsigned LARGE_SCALES = 0x8080;

template <bool LARGE>
__device__ inline unsigned apply_scale(unsigned pair, unsigned scale) {
    constexpr unsigned EXPONENTS = 0x00800080, NANS = 0x7FC07FC0;
    if (!LARGE) return multiply_pairs(pair, (scale + 126) * EXPONENTS);
    pair = multiply_pairs(pair, (min(scale, 127u) + 126) * EXPONENTS);
    return multiply_pairs(pair, scale == 255 ? NANS : max(scale, 127u) * EXPONENTS);
}

// One A operand. LARGE must be set if `scales` has any of LARGE_SCALES.
template <bool LARGE>
__device__ inline void decode(unsigned word, unsigned scales, unsigned (&operand)[4]) {
    unlock(word, operand);
#pragma unroll
    for (int i = 0; i < 4; ++i) operand[i] = apply_scale<LARGE>(operand[i], i % 2 ? scales >> 8 : scales & 0xFF);
}
