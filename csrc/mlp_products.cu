// The MLP's two products that have the squared ReLU, or its slope, as their epilogue.
#include "fused_product.cuh"

struct Square {
    static constexpr bool DOWN = false, READS = false;

    void operator()(float (&values)[SIDE / 2], Place) const {
#pragma unroll
        for (int i = 0; i < SIDE / 2; ++i) values[i] = values[i] < 0 ? 0 : values[i] * values[i];  // keeps a NaN
    }
};

// The slope is 2√h.
struct TimesSlope {
    static constexpr bool DOWN = true, READS = true;

    void operator()(float (&values)[SIDE / 2], Place place) const {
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
};

FUSED_PRODUCT activate(const Problem problem, MATRIX x, MATRIX up, MATRIX h) {
    fused_product(problem, x, up, h, h, Square{});
}

FUSED_PRODUCT activate_backward(
    const Problem problem, MATRIX d_y, MATRIX down, MATRIX d_z,
    MATRIX h) {
    fused_product(problem, d_y, down, h, d_z, TimesSlope{});
}
