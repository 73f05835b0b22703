// Hopper's asynchronous copies, barriers and warpgroup products (sm_90a).
#pragma once

__device__ inline unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

struct Barrier {
    unsigned long long state;

    __device__ void expect_arrivals(int count) {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(count) : "memory");
    }

    __device__ void arrive() { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }

    // Arrives once this thread's calls of copy_16_bytes have landed.
    __device__ void arrive_after_copies() {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
    }

    // Arrives, and holds the phase open until the copy has landed.
    template <typename T>
    __device__ void arrive_with_copy(T* to, const T* from) {
        asm volatile(
            "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %3;"
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%1], [%2], %3, [%0];"
            ::"r"(shared_address(this)), "r"(shared_address(to)), "l"(from), "n"(static_cast<int>(sizeof(T))) : "memory");
    }

    // A new barrier counts as having just finished a phase of parity 1.
    __device__ void wait(int parity) {
        asm volatile(
            "{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again; }"
            ::"r"(shared_address(this)), "r"(parity) : "memory");
    }
};

__device__ inline void publish_barriers() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ inline void copy_16_bytes(void* to, const void* from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

__device__ inline void copy_4_bytes(void* to, const void* from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

__device__ inline void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

__device__ inline void prefetch_to_l2(const void* from, int bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

// Predicated, because a branch around each access would keep the compiler from interleaving rows.
#define IF_FIRST_OPERAND(instruction) "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p " instruction "; }"

__device__ inline void store_if(int condition, unsigned* to, unsigned value) {
    asm volatile(IF_FIRST_OPERAND("st.global.u32 [%1], %2") ::"r"(condition), "l"(to), "r"(value));
}

__device__ inline void store_if(int condition, uint2* to, uint2 value) {
    asm volatile(IF_FIRST_OPERAND("st.global.v2.u32 [%1], {%2, %3}") ::"r"(condition), "l"(to), "r"(value.x), "r"(value.y));
}

__device__ inline void store_if(int condition, uint4* to, uint4 value) {
    asm volatile(IF_FIRST_OPERAND("st.global.v4.u32 [%1], {%2, %3, %4, %5}")
                 ::"r"(condition), "l"(to), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w));
}

__device__ inline void load_if(int condition, const uint4* from, uint4& value) {
    asm volatile(IF_FIRST_OPERAND("ld.global.nc.L1::no_allocate.v4.u32 {%1, %2, %3, %4}, [%5]")
                 : "+r"(condition), "+r"(value.x), "+r"(value.y), "+r"(value.z), "+r"(value.w) : "l"(from));
}

template <int REGISTERS>
__device__ inline void give_up_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS)); }

template <int REGISTERS>
__device__ inline void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS)); }

// For rows of 128 bytes that start on a multiple of 1,024, with piece i of row r stored at i ^ (r % 8).
__device__ inline unsigned long long swizzled_descriptor(const void* first) {
    return 1ull << 62 | 64ull << 32 | 1 << 16 | (shared_address(first) & 0x3FFFF) >> 4;
}

__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int UNFINISHED>
__device__ inline void wait_for_products() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(UNFINISHED) : "memory"); }

#define EIGHT(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define ACCUMULATORS(d) EIGHT(d, 0), EIGHT(d, 8), EIGHT(d, 16), EIGHT(d, 24), EIGHT(d, 32), EIGHT(d, 40), EIGHT(d, 48), EIGHT(d, 56)

// Keeps the compiler from reading d before the wait that precedes this.
__device__ inline void pin(float (&d)[64]) { asm volatile("" : ACCUMULATORS(d)::"memory"); }

// d[64, 128] = a[64, 16] · b[128, 16]ᵀ, plus d if `add`. Nothing may write to `a` until a wait has covered it.
__device__ inline void multiply_async(float (&d)[64], const unsigned (&a)[4], unsigned long long b, int add) {
    asm volatile(
        "{ .reg .pred add; setp.ne.b32 add, %69, 0;"
        "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {"
        "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15,"
        "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31,"
        "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47,"
        "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
        "}, {%64, %65, %66, %67}, %68, add, 1, 1, 0; }"
        : ACCUMULATORS(d)
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(add));
}
