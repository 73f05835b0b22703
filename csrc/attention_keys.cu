// The keys' and values' gradients on Hopper, summed over the query heads that share them.
// Scores are transposed here: a row is a key. attention_queries.cu must have run.
#include "attention_pipeline.cuh"

constexpr int STEP = DIM == 64 ? 128 : 64, SLOTS = DIM == 64 ? 8 : 6;
using Ring = Pipeline<false, 2, STEP, SLOTS>;

struct Shared {
    Ring ring;
    alignas(16) float notes[SLOTS][STEP];  // log sums beside queries, and deltas beside the outputs' gradients
};

// The note for the column of this thread's value i.
inline float note(const float (&notes)[STEP], int i) {
    const float2 pair = reinterpret_cast<const float2*>(notes)[i / 4 * 4 + lane() % 4];
    return i % 2 ? pair.y : pair.x;
}

inline void consume(Shared& shared, int length, bf16* dk, bf16* dv) {
    for (Ring::Consumer me{shared.ring}; me.next_job(); me.finish_job()) {
        float key_sums[DIM / 2] = {}, value_sums[DIM / 2] = {};
#pragma unroll 1
        for (int index = me.steps.begin * GROUP; index < me.steps.end * GROUP; ++index) {
            const int step = index / GROUP;
            if (!me.own_steps.contain(step)) {
                me.skip_step();
                continue;
            }
            float scores[STEP / 2], gradients[STEP / 2];
            const int queries = me.take(), upstream = me.take();
            start_scores(scores, Across<OWNED>(me.owned(0), me.group_row), shared.ring.slots[queries]);
            start_scores(gradients, Across<OWNED>(me.owned(1), me.group_row), shared.ring.slots[upstream]);
            wait_for_products<1>();
            hold(scores);
            hide(scores, step * STEP, me.first, me.last);
#pragma unroll
            for (int i = 0; i < STEP / 2; ++i) scores[i] = power_of_2(scores[i] * SCALE_LOG2 - note(shared.notes[queries], i));
            wait_for_products<0>();
            hold(gradients);
#pragma unroll
            for (int i = 0; i < STEP / 2; ++i) gradients[i] = scores[i] * (gradients[i] - note(shared.notes[upstream], i));
            Fragments<STEP> weights, d_scores;
            round_to_fragments(weights, scores);
            round_to_fragments(d_scores, gradients);
            start_sums(key_sums, d_scores, shared.ring.slots[queries]);
            start_sums(value_sums, weights, shared.ring.slots[upstream]);
            wait_for_products<1>();
            me.release(queries);
            wait_for_products<0>();
            hold(key_sums), hold(value_sums);
            me.release(upstream);
        }
#pragma unroll
        for (int i = 0; i < DIM / 2; ++i) key_sums[i] *= SCALE;
        // The results overwrite keys and values, which the warpgroup's products read.
        asm volatile("bar.sync %0, %1;" ::"r"(1 + me.group_row / 64), "n"(WARPGROUP) : "memory");
        me.store(dk, HEADS / GROUP, length, key_sums, 0);
        me.store(dv, HEADS / GROUP, length, value_sums, 1);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) key_gradients(
    const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k, const __grid_constant__ TensorMap v,
    const __grid_constant__ TensorMap d_out, const Problem problem, const float* notes, const int* last_queries,
    bf16* dk, bf16* dv) {
    Shared& shared = shared_memory_as<Shared>();
    shared.ring.initialise();
    if (threadIdx.x < WARPGROUP) {
        give_up_registers<40>();
        if (threadIdx.x >= 32) return;
        const long long padded = problem.tiles() * OWNED;
        for (Ring::Producer me{shared.ring}; me.next_job(problem, last_queries, k, v);)
#pragma unroll 1
            for (int index = me.steps.begin * GROUP; index < me.steps.end * GROUP; ++index) {
                const int head = me.head * GROUP + index % GROUP, row = index / GROUP * STEP;
                const float* log_sums = notes + (me.batch * HEADS + head) * 2 * padded + row;
                me.stream(q, head, row, shared.notes, log_sums);
                me.stream(d_out, head, row, shared.notes, log_sums + padded);
            }
    } else {
        take_registers<232>();
        consume(shared, problem.length, dk, dv);
    }
}
