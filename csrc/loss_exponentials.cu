// The product that makes the logits, and writes their exponentials. kernels/loss/softmax.py describes the results.
//
// Macros:
//   CAPPED    the logits have a cap
//   SHIFTED   they may be large enough to need a shift
#define BACKWARD 0
#include "fused_product.cuh"

constexpr float LOG2_E = 1.4426950408889634f;

// Without a cap, `cap` is 1.
FUSED_PRODUCT exponentiate_logits(
    const Problem problem, MATRIX hidden, MATRIX weight, MATRIX unused, MATRIX out, uint2* partial_sums, float cap, float largest_unshifted) {
    const float unit = cap * LOG2_E, inverse_cap = __fdividef(1, cap);
    fused_product(problem, hidden, weight, unused, out, [&](float (&values)[SIDE / 2], Place place) {
        if (CAPPED) {
#pragma unroll
            for (int i = 0; i < SIDE / 2; ++i) asm("tanh.approx.f32 %0, %1;" : "=f"(values[i]) : "f"(values[i] * inverse_cap));
        }
        hide(values, place.column, {0, 0}, {problem.columns - 1, problem.columns - 1});
        float shift[2] = {}, total[4] = {};
        if (SHIFTED) {
            float peak[4] = {values[0], values[1], values[2], values[3]};
#pragma unroll
            for (int i = 4; i < SIDE / 2; ++i) peak[i % 4] = fmaxf(peak[i % 4], values[i]);
#pragma unroll
            for (int row = 0; row < 2; ++row) {
                const float largest = largest_of_row(fmaxf(peak[2 * row], peak[2 * row + 1])) * unit;
                shift[row] = fabsf(largest) > largest_unshifted ? largest : 0;
            }
        }
#pragma unroll
        for (int i = 0; i < SIDE / 2; ++i) {
            const float power = power_of_2(values[i] * unit - shift[i / 2 % 2]);
            total[i % 4] += power;
            values[i] = CAPPED ? power * (1 - values[i] * values[i]) : power;
        }
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const long long row = place.row + lane() / 4 + 8 * i;
            const uint2 pair = {__float_as_uint(shift[i]), __float_as_uint(sum_of_row(total[2 * i] + total[2 * i + 1]))};
            store_if(lane() % 4 == 0 && row < problem.rows, partial_sums + row * problem.across() + place.column / SIDE, pair);
        }
    });
}
