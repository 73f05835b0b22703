// Groups the routed slots by expert, in one block. Macros: those of experts.cuh, and WIDE_IDS (int64).
#include "experts.cuh"

__device__ inline int expert_of(const void* ids, int slot) {
    const long long id = WIDE_IDS ? static_cast<const long long*>(ids)[slot] : static_cast<const int*>(ids)[slot];
    return id >= 0 && id < EXPERTS ? static_cast<int>(id) : OUT_OF_RANGE;
}

// The atomics leave the order of groups, and of slots within them, to chance. No result depends on it.
extern "C" __global__ void schedule(const void* ids, int slots, Group* groups, int group_count, int* status) {
    __shared__ int places[EXPERTS + 1];  // first each expert's count, and then its next free place
    __shared__ int groups_taken;
    let_next_kernel_start();
    const int first_expert = threadIdx.x < slots ? expert_of(ids, threadIdx.x) : UNUSED;
    if (threadIdx.x == 0) groups_taken = 0;
    for (int expert = threadIdx.x; expert <= EXPERTS; expert += blockDim.x) places[expert] = 0;
    for (int word = threadIdx.x; word < group_count * (1 + GROUP); word += blockDim.x)
        reinterpret_cast<int*>(groups)[word] = UNUSED;
    __syncthreads();

    for (int slot = threadIdx.x; slot < slots; slot += blockDim.x)
        atomicAdd(&places[slot == threadIdx.x ? first_expert : expert_of(ids, slot)], 1);
    __syncthreads();

    for (int expert = threadIdx.x; expert <= EXPERTS; expert += blockDim.x) {
        if (places[expert] == 0) continue;
        if (expert == OUT_OF_RANGE && status) *status = 1;
        places[expert] = GROUP * atomicAdd(&groups_taken, (places[expert] + GROUP - 1) / GROUP);
    }
    __syncthreads();

    for (int slot = threadIdx.x; slot < slots; slot += blockDim.x) {
        const int expert = slot == threadIdx.x ? first_expert : expert_of(ids, slot);
        const int place = atomicAdd(&places[expert], 1);
        groups[place / GROUP].slots[place % GROUP] = slot;
        if (place % GROUP == 0) groups[place / GROUP].expert = expert;
    }
}
