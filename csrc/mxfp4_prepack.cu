// Canonical MXFP4 to fragment order, straight into place: a warp a step, and a grid row an expert.
#include "mxfp4_fragments.cuh"

extern "C" __global__ void prepack(
    const unsigned char* blocks, const unsigned char* scales, unsigned char* fragments, int outputs, int inputs) {
    const int lane = threadIdx.x % 32, steps_across = inputs / STEP_INPUTS;
    const long long steps = static_cast<long long>(outputs / STEP_OUTPUTS) * steps_across;
    const long long step = (static_cast<long long>(blockIdx.x) * blockDim.x + threadIdx.x) / 32;
    if (step >= steps) return;

    const long long output = static_cast<long long>(blockIdx.y) * outputs + step / steps_across * STEP_OUTPUTS + lane / 4 * 2;
    const long long even = output * inputs + step % steps_across * STEP_INPUTS + lane % 4 * 16, odd = even + inputs;
    unsigned words[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
        unsigned pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) pairs[i] = spread(blocks[(i % 2 ? odd : even) / 2 + 2 * j + i / 2]);
        words[j] = interlock(pairs);
    }

    fragments += blockIdx.y * steps * (STEP_CODE_BYTES + STEP_SCALE_BYTES);
    reinterpret_cast<uint4*>(fragments + step * STEP_CODE_BYTES)[lane] = {words[0], words[1], words[2], words[3]};
    fragments += steps * STEP_CODE_BYTES + step * STEP_SCALE_BYTES;
    fragments[2 * scale_pair_of(lane) + lane % 2] = scales[(lane % 2 ? odd : even) / 32];
}
