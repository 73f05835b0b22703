// Canonical MXFP4 to panels. It moves codes and never requantises.
//
// A block reads 64 rows by 256 columns of the stored matrix, in whole cache lines, and each of its
// warps writes one slab. Slabs beyond the last output stay unwritten: nothing uses their products.
#include "experts_hopper_panel.cuh"

constexpr int ROWS = 64, BLOCKS = 8, LARGEST_SMALL_SCALE = 128;
constexpr int STORED_ROWS = TRANSPOSED ? INPUTS : OUTPUTS, STORED_BLOCKS = (TRANSPOSED ? OUTPUTS : INPUTS) / 32;

// The top mantissa bit turns byte 0 into the subnormal 2^-127, and 255 into NaN.
__device__ inline unsigned to_bf16(unsigned scale) { return scale << 7 | (scale == 0 || scale == 255) << 6; }

extern "C" __global__ void __launch_bounds__(256) stage(const uint4* blocks, const unsigned char* scale_bytes, Panel* panels) {
    __shared__ uint4 codes[ROWS][BLOCKS + 1];
    __shared__ unsigned short scales[BLOCKS][ROWS + 2];
    // A warp reads every fourth output at once. Stored side by side, they fall in different banks.
    const auto shelf = [](int row) { return TRANSPOSED ? row : row % 4 * (ROWS / 4) + row / 4; };
    const long long expert = blockIdx.z;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
        const int row = 32 * i + threadIdx.x / BLOCKS, block = threadIdx.x % BLOCKS;
        const int stored_block = min(blockIdx.x * BLOCKS + block, STORED_BLOCKS - 1);
        const long long place = (expert * STORED_ROWS + blockIdx.y * ROWS + row) * STORED_BLOCKS + stored_block;
        codes[shelf(row)][block] = blocks[place];
        scales[block][row] = scale_bytes[place];
    }
    __syncthreads();

    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
    const int first_row = TRANSPOSED ? 0 : warp % 2 * SLAB_OUTPUTS, first_block = TRANSPOSED ? warp : warp / 2 * 2;
    const int row = blockIdx.y * ROWS + first_row, column = (blockIdx.x * BLOCKS + first_block) * 32;
    if (column >= 32 * STORED_BLOCKS) return;

    unsigned words[8];
#pragma unroll
    for (int w = 0; w < 8; ++w) {
        if (TRANSPOSED) {
            const auto four = [&](int input) { return reinterpret_cast<const unsigned short*>(&codes[input][first_block])[g]; };
            words[w] = four(8 * w + 2 * t) | static_cast<unsigned>(four(8 * w + 2 * t + 1)) << 16;
        } else {
            const auto word = [&](int q) {
                const uint4 block = codes[shelf(first_row + 4 * g + q)][first_block + w / 4];
                return w % 4 == 0 ? block.x : w % 4 == 1 ? block.y : w % 4 == 2 ? block.z : block.w;
            };
            // Byte t of outputs 0, 2, 1 and 3. Then the odd nibbles below swap with the even ones above.
            const unsigned pick = 0x40 + 0x11 * t;
            const unsigned bytes = __byte_perm(__byte_perm(word(0), word(2), pick), __byte_perm(word(1), word(3), pick), 0x5410);
            words[w] = (bytes & 0xF0F00F0F) | (bytes << 12 & 0x0F0F0000) | (bytes >> 12 & 0x0000F0F0);
        }
        words[w] = to_word(words[w]);
    }
    const unsigned short* pair = TRANSPOSED ? &scales[first_block][8 * (lane % 8) + 2 * (lane / 8)]
                                            : &scales[first_block + t / 2][first_row + 4 * g + 2 * (t % 2)];
    const int down = (TRANSPOSED ? column : row) / SLAB_OUTPUTS, across = (TRANSPOSED ? row : column) / PANEL_INPUTS;
    Panel& panel = panels[(expert * PANELS_DOWN + down / PANEL_SLABS) * PANELS_ACROSS + across];
    Slab& slab = panel.slabs[down % PANEL_SLABS];
    slab.codes[0][lane] = {words[0], words[1], words[2], words[3]};
    slab.codes[1][lane] = {words[4], words[5], words[6], words[7]};
    const bool large = __any_sync(~0u, max(pair[0], pair[1]) > LARGEST_SMALL_SCALE);
    const auto factor = [&](unsigned scale) { return large ? to_bf16(scale) : scale + 126 << 7; };
    slab.scales[lane] = factor(pair[0]) | factor(pair[1]) << 16;
    // The last slab also speaks for those that are missing.
    if (const int own = down % PANEL_SLABS; lane == own || (down == OUTPUTS / SLAB_OUTPUTS - 1 && own < lane && lane < PANEL_SLABS))
        panel.large[lane] = large;
}
