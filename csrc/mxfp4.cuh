// Pairs of bf16 in one register, and MXFP4 elements as such pairs.
#pragma once

// A sign at bit 15 and a magnitude at bits 8 to 6, read as bf16, are the element times 2^-126.
constexpr unsigned ELEMENT_BITS = 0x81C081C0, TWO_TO_126 = 0x7E807E80;

// sm_80 has no bf16 `mul`. Adding -0 changes nothing, and subnormals are kept.
__device__ inline unsigned multiply_pairs(unsigned a, unsigned b) {
    unsigned product;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0x80008000));
    return product;
}

__device__ inline unsigned to_bf16_pair(float low, float high) {
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

__device__ inline float low_of(unsigned pair) { return __uint_as_float(pair << 16); }

__device__ inline float high_of(unsigned pair) { return __uint_as_float(pair & 0xFFFF0000); }

__device__ inline unsigned repeat_half(unsigned pair, bool high) {
    unsigned short halves[2];
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
    asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[high]));
    return pair;
}

__device__ inline void unpack(uint4 four, unsigned* to) { to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w; }
