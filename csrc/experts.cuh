// What the experts' schedule and linear step share. Macros: EXPERTS, GROUP (slots a group).
#pragma once

// Slots that go to one expert, and so share one reading of its weights.
struct Group {
    int expert;
    int slots[GROUP];
};

constexpr int UNUSED = -1;              // a group's expert, or one of its slots
constexpr int OUT_OF_RANGE = EXPERTS;   // the expert of slots whose id names none

// From sm_90 on, a kernel may start while the one before it still runs, and wait for it later.
__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
