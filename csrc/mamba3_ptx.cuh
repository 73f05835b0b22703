// The instructions that Mamba-3's scans need beyond the common ones (sm_90a).
#pragma once

#include "hopper_ptx.cuh"

#ifndef CLUSTER
#define CLUSTER 1
#endif

using Pair = unsigned;  // two bf16 values

// Without static shared memory, the dynamic one follows the kilobyte that the system keeps. As a constant, its
// address takes no registers, and neither do those derived from it.
constexpr unsigned SHARED_START = 1024;

extern __shared__ __align__(1024) unsigned char shared_bytes[];

// In a cluster, an address's high bits also say which block is meant, so it is no constant.
template <class Layout>
__device__ inline Layout& dynamic_shared() {
    if ((shared_address(shared_bytes) & 0x3FFFF) != SHARED_START) __trap();
    return *static_cast<Layout*>(CLUSTER > 1 ? shared_bytes : __cvta_shared_to_generic(SHARED_START));
}

// The matrix units take only the low bits.
__device__ inline const void* in_own_block(const void* tile) {
    if (CLUSTER == 1) return tile;
    return __cvta_shared_to_generic(SHARED_START + (static_cast<const unsigned char*>(tile) - shared_bytes));
}

__device__ inline void arrive_in_cluster() { asm volatile("barrier.cluster.arrive.aligned;" ::: "memory"); }
__device__ inline void arrive_in_cluster_relaxed() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
__device__ inline void wait_in_cluster() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// To the same place, and the same barrier, in the given block of this cluster.
__device__ inline void store_in_block(int rank, uint4* to, uint4 x, Barrier& landed) {
    unsigned block;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(block) : "r"(shared_address(&landed)), "r"(rank));
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];"
                 ::"r"(block + (shared_address(to) - shared_address(&landed))), "r"(block), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w) : "memory");
}

// d[16, 8] += a[16, 16] · b[16, 8]
__device__ inline void multiply_in_warp(float (&d)[4], const Pair (&a)[4], Pair b_low, Pair b_high) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high));
}

// Always the same thread. Chosen like this, the compiler issues its copies without a loop around each.
template <class Work>
__device__ inline void in_one_thread_of(bool this_warp, Work work) {
    if (!this_warp) return;
    if (elected()) work();
    __syncwarp();
}

__device__ inline Pair pack(float low, float high) {
    Pair pair;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
}

__device__ inline Pair times(Pair a, Pair b) {
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

__device__ inline Pair plus(Pair a, Pair b) {
    asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

__device__ inline Pair times_plus(Pair a, Pair b, Pair c) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

// One of the two values, twice. The arithmetic above takes this for free.
__device__ inline Pair doubled(Pair x, int side) {
    Pair lows, highs;
    asm("{ .reg .b16 l, h; mov.b32 {l, h}, %2; mov.b32 %0, {l, l}; mov.b32 %1, {h, h}; }" : "=r"(lows), "=r"(highs) : "r"(x));
    return side ? highs : lows;
}

__device__ inline float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

__device__ inline float fast_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

__device__ inline float fast_tanh(float x) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

__device__ inline void add_to_global(float4* to, float4 x) {
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(x.x), "f"(x.y), "f"(x.z), "f"(x.w) : "memory");
}

// Four 8 × 8 matrices; each lane gives the address of one row.
template <bool TRANSPOSE>
__device__ inline void load_matrices(Pair (&x)[4], unsigned row) {
    if (TRANSPOSE)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) : "r"(row) : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) : "r"(row) : "memory");
}

// A barrier after which the matrix units and the copy engine see what the threads wrote to shared memory.
__device__ inline void publish_tiles() {
    publish_to_copy_engine();
    __syncthreads();
}

// Where a box begins in a [batch, head, rank, row, column] tensor. It takes all ranks.
struct Corner {
    int batch, head, row, column;
};

__device__ inline void load_box(void* to, const TensorMap& from, Corner at, Barrier& landed) {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5, %6}], [%7];"
        ::"r"(shared_address(to)), "l"(&from), "r"(at.column), "r"(at.row), "r"(0), "r"(at.head), "r"(at.batch),
          "r"(shared_address(&landed)) : "memory");
}

__device__ inline void store_box(const TensorMap& to, Corner at, const void* from) {
    asm volatile(
        "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5, %6}], [%0]; cp.async.bulk.commit_group;"
        ::"r"(shared_address(from)), "l"(&to), "r"(at.column), "r"(at.row), "r"(0), "r"(at.head), "r"(at.batch) : "memory");
}

__device__ inline void store_bytes(void* to, const void* from, int bytes) {
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2; cp.async.bulk.commit_group;"
                 ::"l"(to), "r"(shared_address(from)), "r"(bytes) : "memory");
}

// Until this thread's stores above have read their shared memory.
__device__ inline void wait_for_stores() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Keeps the compiler from computing an operand between the products that read it.
template <int STEPS>
__device__ inline void pin(Pair (&x)[STEPS][4]) {
#pragma unroll
    for (int i = 0; i < 4 * STEPS; ++i) asm volatile("" : "+r"(x[i / 4][i % 4])::"memory");
}

#define PRODUCT_OF_64_COLUMNS \
    "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15," \
    "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "

// d[64, 64] = a[64, 16] · b, plus d if `add`. b is stored as [16, 64] if BY_ROWS, and else as its transpose.
template <bool BY_ROWS>
__device__ inline void multiply_step(float (&d)[32], const Pair (&a)[4], unsigned long long b, int add) {
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %37, 0;" PRODUCT_OF_64_COLUMNS "{%32, %33, %34, %35}, %36, add, 1, 1, %38; }"
                 : THIRTY_TWO(d, 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(add), "n"(int(BY_ROWS)));
}

template <bool BY_ROWS>
__device__ inline void multiply_step(float (&d)[32], unsigned long long a, unsigned long long b, int add) {
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %34, 0;" PRODUCT_OF_64_COLUMNS "%32, %33, add, 1, 1, 0, %35; }"
                 : THIRTY_TWO(d, 0) : "l"(a), "l"(b), "r"(add), "n"(int(BY_ROWS)));
}
