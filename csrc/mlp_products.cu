// The MLP's two products that have the squared ReLU, or with BACKWARD its slope, as their epilogue.
#include "fused_product.cuh"

inline void square(float (&values)[SIDE / 2], Place) {
#pragma unroll
    for (int i = 0; i < SIDE / 2; ++i) values[i] = values[i] < 0 ? 0 : values[i] * values[i];  // keeps a NaN
}

// The slope is 2√h.
inline void times_slope(float (&values)[SIDE / 2], Place place) {
    Fragments<SIDE> h;
    load_fragments(h, place.staging, place.first);
#pragma unroll
    for (int i = 0; i < SIDE / 2; ++i) {
        const unsigned pair = h[i / 8][i / 2 % 4];
        float root = __uint_as_float(i % 2 ? pair & 0xFFFF0000 : pair << 16);
        asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(root));
        values[i] *= 2 * root;
    }
}

FUSED_PRODUCT relu2_product(const Problem problem, MATRIX left, MATRIX weight, MATRIX h, MATRIX out) {
    fused_product(problem, left, weight, h, out, [](auto& values, Place place) { (BACKWARD ? times_slope : square)(values, place); });
}
