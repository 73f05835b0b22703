// What only the experts need of Hopper's instructions.
#pragma once
#include "hopper_ptx.cuh"

constexpr int SHARED_MEMORY = 227 * 1024;

// It is predicated, because a branch would get in the way of interleaving.
__device__ inline void arrive_if(int condition, Barrier& barrier) {
    asm volatile(IF_FIRST_OPERAND("mbarrier.arrive.shared.b64 _, [%1]") ::"r"(condition), "r"(shared_address(&barrier)) : "memory");
}

template <int THREADS>
__device__ inline void sync_some() { asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory"); }

// The copy engine writes these floats, or adds them to what is there.
template <bool ADDING>
__device__ inline void send(float* to, const float* from, int count) {
    if (ADDING)
        asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
                     ::"l"(to), "r"(shared_address(from)), "r"(4 * count) : "memory");
    else
        asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
                     ::"l"(to), "r"(shared_address(from)), "r"(4 * count) : "memory");
}

__device__ inline void copy_16_bytes_if(int condition, void* to, const void* from) {
    asm volatile(IF_FIRST_OPERAND("cp.async.cg.shared.global [%1], [%2], 16") ::"r"(condition), "r"(shared_address(to)), "l"(from) : "memory");
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int UNFINISHED>
__device__ inline void wait_for_older_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(UNFINISHED) : "memory"); }

// d[64, 192] += a[16, 64]ᵀ · b[16, 192]
__device__ inline void add_transposed_async(float (&d)[96], unsigned long long a, unsigned long long b) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n192k16.f32.bf16.bf16 {" FIRST_64_OPERANDS ","
        "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79,"
        "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
        "}, %96, %97, 1, 1, 1, 1, 1;"
        : THIRTY_TWO(d, 0), THIRTY_TWO(d, 32), THIRTY_TWO(d, 64)
        : "l"(a), "l"(b));
}
