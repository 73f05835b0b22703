// Canonical MXFP4 to panels. It moves codes and never requantises. A block makes one panel.
#include "experts_hopper.cuh"

constexpr int STORED_ROW_BLOCKS = (TRANSPOSED ? OUTPUTS : INPUTS) / 32;
constexpr int PANEL_OUTPUTS = PANEL_SLABS * SLAB_OUTPUTS;
// The panel's part of the stored matrix is 512 blocks of 16 bytes.
constexpr int ROWS = TRANSPOSED ? SLAB_INPUTS : PANEL_OUTPUTS, BLOCKS = 512 / ROWS;

// The top mantissa bit turns byte 0 into the subnormal 2^-127, and 255 into NaN.
__device__ inline unsigned to_bf16(unsigned scale) { return scale << 7 | (scale == 0 || scale == 255) << 6; }

extern "C" __global__ void __launch_bounds__(256) stage(const uint4* blocks, const unsigned char* scale_bytes, Panel* panels) {
    __shared__ uint4 codes[ROWS][BLOCKS + 1];
    // A warp reads every fourth output at once. Stored side by side, they fall in different banks.
    const auto slot_of = [](int row) { return TRANSPOSED ? row : row % 4 * (ROWS / 4) + row / 4; };
    __shared__ unsigned short scales[BLOCKS][ROWS + 2];
    const int across = blockIdx.x, down = blockIdx.y;
    const long long expert = blockIdx.z;
#pragma unroll
    for (int i = threadIdx.x; i < 512; i += 256) {
        const int row = (TRANSPOSED ? across : down) * ROWS + i / BLOCKS;
        const int block = (TRANSPOSED ? down : across) * BLOCKS + i % BLOCKS;
        const bool inside = (TRANSPOSED ? 32 * block : row) < OUTPUTS;
        const long long place = expert * (OUTPUTS / 32) * INPUTS + static_cast<long long>(row) * STORED_ROW_BLOCKS + block;
        codes[slot_of(i / BLOCKS)][i % BLOCKS] = inside ? blocks[place] : uint4{};
        scales[i % BLOCKS][i / BLOCKS] = inside ? to_bf16(scale_bytes[place]) : 0;
    }
    __syncthreads();

    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
    unsigned words[8];
#pragma unroll
    for (int w = 0; w < 8; ++w) {
        if (TRANSPOSED) {
            const auto four = [&](int input) { return reinterpret_cast<const unsigned short*>(&codes[input][warp])[g]; };
            words[w] = four(8 * w + 2 * t) | static_cast<unsigned>(four(8 * w + 2 * t + 1)) << 16;
        } else {
            const auto word = [&](int q) {
                const uint4 block = codes[slot_of(SLAB_OUTPUTS * warp + 4 * g + q)][w / 4];
                return w % 4 == 0 ? block.x : w % 4 == 1 ? block.y : w % 4 == 2 ? block.z : block.w;
            };
            // Byte t of outputs 0, 2, 1 and 3. Then the odd nibbles below swap with the even ones above.
            const unsigned pick = 0x40 + 0x11 * t;
            const unsigned bytes = __byte_perm(__byte_perm(word(0), word(2), pick), __byte_perm(word(1), word(3), pick), 0x5410);
            words[w] = (bytes & 0xF0F00F0F) | (bytes << 12 & 0x0F0F0000) | (bytes >> 12 & 0x0000F0F0);
        }
    }
    const unsigned short* pair = TRANSPOSED ? &scales[warp][8 * (lane % 8) + 2 * (lane / 8)]
                                            : &scales[t / 2][SLAB_OUTPUTS * warp + 4 * g + 2 * (t % 2)];
    Slab& slab = panels[(expert * PANELS_DOWN + down) * PANELS_ACROSS + across].slabs[warp];
    slab.codes[0][lane] = {words[0], words[1], words[2], words[3]};
    slab.codes[1][lane] = {words[4], words[5], words[6], words[7]};
    slab.scales[lane] = pair[0] | static_cast<unsigned>(pair[1]) << 16;
}
