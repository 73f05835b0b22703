// Hopper's asynchronous copies, barriers and warpgroup products (sm_90a).
#pragma once

__device__ inline unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

using bf16 = unsigned short;

constexpr int WARPGROUP = 128;

struct alignas(64) TensorMap {
    unsigned char opaque[128];
};

// True in one lane of the warp, once all have come here.
__device__ inline bool elected() {
    int chosen;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.b32 %0, 1, 0, p; }" : "=r"(chosen));
    return chosen;
}

struct Barrier {
    unsigned long long state;

    __device__ void expect_arrivals(int count) {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(count) : "memory");
    }

    __device__ void arrive() { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }

    // At the same barrier in the given block of this cluster.
    __device__ void arrive_in_block(int rank) {
        asm volatile(
            "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [remote]; }"
            ::"r"(shared_address(this)), "r"(rank) : "memory");
    }

    // Arrives once this thread's calls of copy_16_bytes have landed.
    __device__ void arrive_after_copies() {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
    }

    // Arrives, and holds the phase open until that many bytes of the copies below have landed.
    __device__ void arrive_expecting(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
    }

    __device__ void copy(void* to, const void* from, int bytes) {
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                     ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(this)) : "memory");
    }

    // To the same place, and the same barrier, in each of the cluster's blocks.
    template <int BLOCKS>
    __device__ void copy_box(void* to, const TensorMap& from, int row, int column) {
        if (BLOCKS == 1)
            asm volatile(
                "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
                ::"r"(shared_address(to)), "l"(&from), "r"(column), "r"(row), "r"(shared_address(this)) : "memory");
        else
            asm volatile(
                "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                "[%0], [%1, {%2, %3}], [%4], %5;"
                ::"r"(shared_address(to)), "l"(&from), "r"(column), "r"(row), "r"(shared_address(this)),
                  "h"(static_cast<unsigned short>((1 << BLOCKS) - 1)) : "memory");
    }

    // A new barrier counts as having just finished a phase of parity 1.
    __device__ void wait(int parity) {
        asm volatile(
            "{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again; }"
            ::"r"(shared_address(this)), "r"(parity) : "memory");
    }
};

// A place in a ring of stages, with the parity of the current lap.
template <int COUNT>
struct Cursor {
    int stage = 0, parity = 0;

    __device__ void advance() {
        if (++stage == COUNT) stage = 0, parity ^= 1;
    }
};

__device__ inline void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

__device__ inline void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// Makes this thread's writes to shared memory visible to the copy engine.
__device__ inline void publish_to_copy_engine() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Until all that this thread has sent has left shared memory.
__device__ inline void wait_until_sent() { asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Zeros, unless `read`.
__device__ inline void copy_16_bytes(void* to, const void* from, bool read = true) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(16 * read) : "memory");
}

__device__ inline void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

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

// Four 8 × 8 matrices of bf16, to shared memory. Each lane gives the address of one row.
template <bool TRANSPOSE>
__device__ inline void store_matrices(unsigned row, const unsigned (&x)[4]) {
    if (TRANSPOSE)
        asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                     ::"r"(row), "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]) : "memory");
    else
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                     ::"r"(row), "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]) : "memory");
}

template <int REGISTERS>
__device__ inline void give_up_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS)); }

template <int REGISTERS>
__device__ inline void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS)); }

// For rows of 128 bytes that start on a multiple of 1,024, with piece i of row r stored at i ^ (r % 8).
// A transposed operand of more than 64 columns is several such strips.
__device__ inline unsigned long long swizzled_descriptor(const void* first, unsigned strip_bytes = 16) {
    return 1ull << 62 | 64ull << 32 | strip_bytes >> 4 << 16 | (shared_address(first) & 0x3FFFF) >> 4;
}

__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int UNFINISHED>
__device__ inline void wait_for_products() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(UNFINISHED) : "memory"); }

#define EIGHT(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define THIRTY_TWO(d, i) EIGHT(d, i), EIGHT(d, i + 8), EIGHT(d, i + 16), EIGHT(d, i + 24)
#define FIRST_64_OPERANDS \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15," \
    "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31," \
    "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47," \
    "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

// Keeps the compiler from moving a use of d across the wait or the product beside this.
template <int COUNT>
__device__ inline void pin(float (&d)[COUNT]) {
#pragma unroll
    for (float& value : d) asm volatile("" : "+f"(value)::"memory");
}

// d[64, 128] = a[64, 16] · b[128, 16]ᵀ, plus d if `add`. Nothing may write to `a` until a wait has covered it.
__device__ inline void multiply_async(float (&d)[64], const unsigned (&a)[4], unsigned long long b, int add) {
    asm volatile(
        "{ .reg .pred add; setp.ne.b32 add, %69, 0;"
        "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" FIRST_64_OPERANDS
        "}, {%64, %65, %66, %67}, %68, add, 1, 1, 0; }"
        : THIRTY_TWO(d, 0), THIRTY_TWO(d, 32)
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(add));
}

// d[64, 256] += a[16, 64]ᵀ · b[16, 256]
__device__ inline void add_transposed_async(float (&d)[128], unsigned long long a, unsigned long long b) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 {" FIRST_64_OPERANDS ","
        "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79,"
        "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95,"
        "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111,"
        "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
        "}, %128, %129, 1, 1, 1, 1, 1;"
        : THIRTY_TWO(d, 0), THIRTY_TWO(d, 32), THIRTY_TWO(d, 64), THIRTY_TWO(d, 96)
        : "l"(a), "l"(b));
}
