// Attention's outputs on Hopper. A step's softmax runs while the previous step's values are summed.
#include "attention_pipeline.cuh"

constexpr int STEP = 128;
using Shared = Pipeline<true, 1, STEP, DIM == 64 ? 8 : 5>;

// The running softmax of a thread's two rows.
struct Softmax {
    // Finite, so that a query with no visible key in a tile subtracts no infinity from another.
    float largest[2] = {-1e30f, -1e30f};
    float total[2] = {};  // of this thread's columns
    float decay[2];       // of the earlier weights, in the last step

    void weigh(float (&scores)[STEP / 2]) {
        float peak[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
        for (int i = 4; i < STEP / 2; ++i) peak[i % 4] = fmaxf(peak[i % 4], scores[i]);
#pragma unroll
        for (int row = 0; row < 2; ++row) {
            const float now = fmaxf(largest[row], largest_of_row(fmaxf(peak[2 * row], peak[2 * row + 1])) * SCALE_LOG2);
            decay[row] = power_of_2(largest[row] - now);
            largest[row] = now, total[row] *= decay[row];
        }
#pragma unroll
        for (int i = 0; i < STEP / 2; ++i) total[i / 2 % 2] += scores[i] = power_of_2(scores[i] * SCALE_LOG2 - largest[i / 2 % 2]);
    }
};

inline void scale_rows(float (&sums)[DIM / 2], const float (&factors)[2]) {
#pragma unroll
    for (int i = 0; i < DIM / 2; ++i) sums[i] *= factors[i / 2 % 2];
}

inline void consume(Shared& shared, int length, bf16* out, float* log_sums) {
    for (Shared::Consumer me{shared}; me.next_job(); me.finish_job()) {
        Fragments<DIM> queries;
        Fragments<STEP> weights;
        float scores[STEP / 2], sums[DIM / 2] = {};
        Softmax softmax;
        load_fragments(queries, me.owned(0), me.warp_row);
        int step = me.steps.begin;
#pragma unroll 1
        for (; step < me.own_steps.begin; ++step) me.skip_step();

        int keys = me.take();
        start_scores(scores, queries, shared.slots[keys]);
        wait_for_products<0>();
        hold(scores);
        me.release(keys);
        hide(scores, step * STEP, me.first, me.last);
        softmax.weigh(scores);
        round_to_fragments(weights, scores);
#pragma unroll 1
        while (++step < me.steps.end) {
            const int values = me.take();
            keys = me.take();
            start_scores(scores, queries, shared.slots[keys]);
            start_sums(sums, weights, shared.slots[values]);
            wait_for_products<1>();
            hold(scores);
            me.release(keys);
            hide(scores, step * STEP, me.first, me.last);
            softmax.weigh(scores);
            me.finish_now(scores);
            wait_for_products<0>();
            hold(sums);
            me.release(values);
            scale_rows(sums, softmax.decay);
            round_to_fragments(weights, scores);
        }
        const int values = me.take();
        start_sums(sums, weights, shared.slots[values]);
        float factors[2];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const float total = sum_of_row(softmax.total[i]);
            const long long sequence = me.job().batch * HEADS + me.job().head;
            factors[i] = __fdividef(1, total);
            store_if(lane() % 4 == 0 && me.row(i) < length, reinterpret_cast<unsigned*>(log_sums + sequence * length + me.row(i)),
                     __float_as_uint(softmax.largest[i] + __log2f(total)));
        }
        wait_for_products<0>();
        hold(sums);
        me.release(values);
        scale_rows(sums, factors);
        me.store(out, HEADS, length, sums, 0);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) attend(
    const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k, const __grid_constant__ TensorMap v,
    const Problem problem, const int* starts, bf16* out, float* log_sums) {
    Shared& shared = shared_memory_as<Shared>();
    shared.initialise();
    if (threadIdx.x < WARPGROUP) {
        give_up_registers<40>();
        if (threadIdx.x >= 32) return;
        for (Shared::Producer me{shared}; me.next_job(problem, starts, q, q);)
            for (int step = me.steps.begin; step < me.steps.end; ++step)
                me.stream(k, me.head / GROUP, step * STEP), me.stream(v, me.head / GROUP, step * STEP);
    } else {
        take_registers<232>();
        consume(shared, problem.length, out, log_sums);
    }
}
