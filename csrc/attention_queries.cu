// The queries' gradient on Hopper. It also prepares what attention_keys.cu reads:
//   notes          [batch, heads, 2, seq padded to whole jobs], each query's log sum and its delta,
//                  which is the dot product of its output with that output's gradient
//   last_queries   [batch, seq], the last query that sees each key
#include "attention_pipeline.cuh"

constexpr int STEP = DIM == 64 ? 128 : 64;
using Shared = Pipeline<true, 2, STEP, DIM == 64 ? 8 : 6>;

// By the warps that neither copy nor multiply.
inline void find_last_queries(const Problem& problem, const int* starts, int* last_queries) {
    constexpr int SEARCHERS = WARPGROUP - 32;
    const long long tokens = static_cast<long long>(problem.batch_size) * problem.length;
    for (long long token = blockIdx.x * SEARCHERS + threadIdx.x - 32; token < tokens; token += gridDim.x * SEARCHERS) {
        const int key = token % problem.length;
        int sees = key, beyond = problem.length;
        while (beyond - sees > 1) {
            const int middle = sees + (beyond - sees) / 2;
            if (starts[token - key + middle] <= key) sees = middle;
            else beyond = middle;
        }
        last_queries[token] = sees;
    }
}

// The outputs come first among a job's streamed tiles.
inline void find_deltas(Shared::Consumer& me, const Fragments<DIM>& upstream, float (&deltas)[2]) {
    Fragments<DIM> outputs;
    const int first = me.take(), last = STEP < OWNED ? me.take() : first;
    load_fragments(outputs, me.pipeline.slots[me.warp_row < STEP ? first : last], me.warp_row % STEP);
    deltas[0] = deltas[1] = 0;
#pragma unroll
    for (int i = 0; i < DIM / 4; ++i) {
        const unsigned a = upstream[i / 4][i % 4], b = outputs[i / 4][i % 4];
        deltas[i % 2] += __uint_as_float(a << 16) * __uint_as_float(b << 16);
        deltas[i % 2] += __uint_as_float(a & 0xffff0000) * __uint_as_float(b & 0xffff0000);
    }
    deltas[0] = sum_of_row(deltas[0]), deltas[1] = sum_of_row(deltas[1]);
    me.release(first);
    if (STEP < OWNED) me.release(last);
}

inline void consume(Shared& shared, const Problem& problem, const float* log_sums, float* notes, bf16* dq) {
    for (Shared::Consumer me{shared}; me.next_job(); me.finish_job()) {
        const long long sequence = me.job().batch * HEADS + me.job().head, padded = problem.tiles() * OWNED;
        Fragments<DIM> queries, upstream;
        float log_sum[2], delta[2], sums[DIM / 2] = {};
#pragma unroll
        for (int i = 0; i < 2; ++i) log_sum[i] = me.row(i) < problem.length ? log_sums[sequence * problem.length + me.row(i)] : 0;
        load_fragments(queries, me.owned(0), me.warp_row);
        load_fragments(upstream, me.owned(1), me.warp_row);
        find_deltas(me, upstream, delta);
#pragma unroll 1
        for (int step = me.steps.begin; step < me.steps.end; ++step) {
            if (!me.own_steps.contain(step)) {
                me.skip_step();
                continue;
            }
            float scores[STEP / 2], gradients[STEP / 2];
            const int keys = me.take(), values = me.take();
            start_scores(scores, queries, shared.slots[keys]);
            start_scores(gradients, upstream, shared.slots[values]);
            wait_for_products<1>();
            hold(scores);
            hide(scores, step * STEP, me.first, me.last);
#pragma unroll
            for (int i = 0; i < STEP / 2; ++i) scores[i] = power_of_2(scores[i] * SCALE_LOG2 - log_sum[i / 2 % 2]);
            me.finish_now(scores);
            wait_for_products<0>();
            hold(gradients);
            me.release(values);
#pragma unroll
            for (int i = 0; i < STEP / 2; ++i) gradients[i] = scores[i] * (gradients[i] - delta[i / 2 % 2]);
            Fragments<STEP> d_scores;
            round_to_fragments(d_scores, gradients);
            start_sums(sums, d_scores, shared.slots[keys]);
            wait_for_products<0>();
            hold(sums);
            me.release(keys);
        }
#pragma unroll
        for (int i = 0; i < 2; ++i)
            if (lane() % 4 < 2) notes[(2 * sequence + lane() % 4) * padded + me.row(i)] = lane() % 4 ? delta[i] : log_sum[i];
#pragma unroll
        for (int i = 0; i < DIM / 2; ++i) sums[i] *= SCALE;
        me.store(dq, HEADS, problem.length, sums, 0);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) query_gradients(
    const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k, const __grid_constant__ TensorMap v,
    const __grid_constant__ TensorMap d_out, const __grid_constant__ TensorMap out, const Problem problem,
    const int* starts, const float* log_sums, float* notes, int* last_queries, bf16* dq) {
    Shared& shared = shared_memory_as<Shared>();
    shared.initialise();
    if (threadIdx.x < WARPGROUP) {
        give_up_registers<40>();
        if (threadIdx.x >= 32) return find_last_queries(problem, starts, last_queries);
        for (Shared::Producer me{shared}; me.next_job(problem, starts, q, d_out);) {
            for (int row = 0; row < OWNED; row += STEP) me.stream(out, me.head, me.first + row);
            for (int step = me.steps.begin; step < me.steps.end; ++step)
                me.stream(k, me.head / GROUP, step * STEP), me.stream(v, me.head / GROUP, step * STEP);
        }
    } else {
        take_registers<232>();
        consume(shared, problem, log_sums, notes, dq);
    }
}
