// Tiles of bf16 values in shared memory and in registers, and Hopper's products of them (sm_90a).
//
// A warpgroup holds 64 rows, a warp 16 of them, and a thread parts of two rows that lie 8 apart.
// Of a thread's fp32 values, number i is in its row i / 2 % 2, at column i / 4 * 8 + lane % 4 * 2 + i % 2.
//
// Macros:
//   DIM   a tile's width, 64 or 128
#pragma once
#include "hopper_ptx.cuh"

constexpr int BOX = 64;  // the rows and the columns of one copy

// Strips of 64 columns, swizzled as `swizzled_descriptor` has it.
template <int ROWS>
using Tile = uint4[DIM / BOX][ROWS][8];

// The left operand of a product, in registers.
template <int COLUMNS>
using Fragments = unsigned[COLUMNS / 16][4];

template <typename Layout>
inline Layout& shared_memory_as() {
    static_assert(sizeof(Layout) <= 227 * 1024);
    extern __shared__ __align__(1024) unsigned char memory[];
    return *reinterpret_cast<Layout*>(memory);
}

inline int lane() { return threadIdx.x % 32; }

// Tells the compiler that the whole warp has this value.
inline int uniform(int value) { return __shfl_sync(~0u, value, 0); }

// As `pin`, whose loop NVRTC does not always unroll: one left rolled moves the values to local memory.
template <int COUNT>
inline void hold(float (&values)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

inline float power_of_2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

inline float sum_of_row(float x) {
    x += __shfl_xor_sync(~0u, x, 1);
    return x + __shfl_xor_sync(~0u, x, 2);
}

inline float largest_of_row(float x) {
    x = fmaxf(x, __shfl_xor_sync(~0u, x, 1));
    return fmaxf(x, __shfl_xor_sync(~0u, x, 2));
}

// `from` maps [batch, heads, seq, dim]. Rows past the end arrive as zeros.
template <int ROWS>
inline void copy_tile(Tile<ROWS>& to, Barrier& done, const TensorMap& from, int batch, int head, int first) {
#pragma unroll
    for (int strip = 0; strip < DIM / BOX; ++strip)
#pragma unroll
        for (int row = 0; row < ROWS; row += BOX)
            asm volatile(
                "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], [%6];"
                ::"r"(shared_address(to[strip][row])), "l"(&from), "r"(strip * BOX), "r"(first + row), "r"(head), "r"(batch),
                  "r"(shared_address(&done)) : "memory");
}

// This lane's address when a warp moves the 16 columns number `part` of its rows, which begin at `first`.
template <int ROWS>
inline unsigned fragment_address(const Tile<ROWS>& tile, int first, int part) {
    return shared_address(&tile[part / 4][first + lane() % 16][(part % 4 * 2 + lane() / 16) ^ lane() % 8]);
}

template <int ROWS>
inline void load_fragments(Fragments<DIM>& to, const Tile<ROWS>& tile, int first) {
#pragma unroll
    for (int part = 0; part < DIM / 16; ++part)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[part][0]), "=r"(to[part][1]), "=r"(to[part][2]), "=r"(to[part][3])
                     : "r"(fragment_address(tile, first, part)) : "memory");
}

template <int PARTS>
inline void round_to_fragments(unsigned (&to)[PARTS][4], const float (&from)[8 * PARTS]) {
#pragma unroll
    for (int i = 0; i < 4 * PARTS; ++i)
        asm volatile("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(to[i / 4][i % 4]) : "f"(from[2 * i + 1]), "f"(from[2 * i]));
}

// Rounds a warp's rows, and writes them to the tile from its row `first` on.
template <int ROWS>
inline void stage_rows(Tile<ROWS>& staging, int first, const float (&values)[DIM / 2]) {
    Fragments<DIM> rounded;
    round_to_fragments(rounded, values);
#pragma unroll
    for (int part = 0; part < DIM / 16; ++part) store_matrices<false>(fragment_address(staging, first, part), rounded[part]);
}

// Writes the first `count` of a warp's rows to `out`. They pass through `staging`, to leave in whole lines.
template <int ROWS>
inline void store_rows(bf16* out, int row_stride, int count, const float (&values)[DIM / 2], Tile<ROWS>& staging, int first) {
    stage_rows(staging, first, values);
    __syncwarp();
    constexpr int PIECES = DIM / 8;
#pragma unroll
    for (int i = 0; i < PIECES / 2; ++i) {
        const int row = i * (32 / PIECES) + lane() / PIECES, piece = lane() % PIECES;
        store_if(row < count, reinterpret_cast<uint4*>(out + row * row_stride) + piece, staging[piece / 8][first + row][(piece ^ row) % 8]);
    }
}

// Keeps the columns from `first` to `last` of each of the thread's rows. The scores begin at `column`.
template <int COUNT>
inline void hide(float (&scores)[COUNT], int column, const int (&first)[2], const int (&last)[2]) {
    if (!__any_sync(~0u, max(first[0], first[1]) > column || min(last[0], last[1]) < column + 2 * COUNT - 1)) return;
    column += lane() % 4 * 2;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
        const int row = i / 2 % 2, offset = i / 4 * 8 + i % 2;
        if (offset < first[row] - column || offset > last[row] - column) scores[i] = __uint_as_float(0xff800000);
    }
}

#define FIRST_32_OPERANDS \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15," \
    "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"

// d = a · b, plus d if ADD, over 16 terms. b lies with its terms across, or with DOWN, down its rows.
template <int ADD, int DOWN, int COUNT>
inline void product(float (&d)[COUNT], const unsigned (&a)[4], unsigned long long b) {
    if constexpr (COUNT == 32)
        asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" FIRST_32_OPERANDS "}, {%32, %33, %34, %35}, %36, %37, 1, 1, %38;"
                     : THIRTY_TWO(d, 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(ADD), "n"(DOWN));
    else
        asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" FIRST_64_OPERANDS "}, {%64, %65, %66, %67}, %68, %69, 1, 1, %70;"
                     : THIRTY_TWO(d, 0), THIRTY_TWO(d, 32) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(ADD), "n"(DOWN));
}

template <int ADD, int DOWN, int COUNT>
inline void product(float (&d)[COUNT], unsigned long long a, unsigned long long b) {
    if constexpr (COUNT == 32)
        asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" FIRST_32_OPERANDS "}, %32, %33, %34, 1, 1, 0, %35;"
                     : THIRTY_TWO(d, 0) : "l"(a), "l"(b), "n"(ADD), "n"(DOWN));
    else
        asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" FIRST_64_OPERANDS "}, %64, %65, %66, 1, 1, 0, %67;"
                     : THIRTY_TWO(d, 0), THIRTY_TWO(d, 32) : "l"(a), "l"(b), "n"(ADD), "n"(DOWN));
}

// Rows of a tile as an operand whose terms lie across. Indexing gives 16 of the terms.
template <int ROWS>
struct Across {
    unsigned long long descriptor;

    Across(const Tile<ROWS>& tile, int first = 0) : descriptor(swizzled_descriptor(tile[0][first])) {}

    unsigned long long operator[](int part) const {
        return descriptor >> 32 << 32 | static_cast<unsigned>(descriptor) + (part / 4 * ROWS * 8 + part % 4 * 2);
    }
};

// Starts scores = left · rightᵀ. `left` is Fragments or Across.
template <int ROWS, typename Left>
inline void start_scores(float (&scores)[ROWS / 2], const Left& left, const Tile<ROWS>& right) {
    const Across<ROWS> terms(right);
    // The first product ignores what they hold, so their old values need not be kept until here.
#pragma unroll
    for (int i = 0; i < ROWS / 2; ++i) asm volatile("" : "=f"(scores[i]));
    begin_products();
    product<0, 0>(scores, left[0], terms[0]);
#pragma unroll
    for (int part = 1; part < DIM / 16; ++part) product<1, 0>(scores, left[part], terms[part]);
    commit_products();
}

// Starts sums += weights · tile.
template <int ROWS>
inline void start_sums(float (&sums)[DIM / 2], const Fragments<ROWS>& weights, const Tile<ROWS>& tile) {
    const unsigned long long first = swizzled_descriptor(tile, sizeof(tile[0]));
    hold(sums);
    begin_products();
#pragma unroll
    for (int part = 0; part < ROWS / 16; ++part)
        product<1, 1>(sums, weights[part], first >> 32 << 32 | static_cast<unsigned>(first) + part * 16 * 8);
    commit_products();
}
