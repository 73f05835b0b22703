// The sums on either side of Mamba-3's scans on Hopper. Defines: SUMMED_CHUNKS, SHARED_BYTES, and those of the headers.
#include "mamba3_chunk.cuh"

template <bool BACKWARD>
struct Shared {
    Tile<> keys[STRIPS];
    typename Incoming<BACKWARD>::Values values;
    Turns turns;
    Factors factors;
    Parameters parameters;
    Barrier early_landed, keys_landed;
};
static_assert(sizeof(Shared<true>) <= SHARED_BYTES);

// What one segment's v·kᵀ add at its end or, going backward, what its do·qᵀ add at its start.
template <bool BACKWARD>
__device__ inline void sum_segment(const Operands& x) {
    auto& s = dynamic_shared<Shared<BACKWARD>>();
    const Place at(x);
    const int first = at.first_segment * SEGMENT_CHUNKS, count = min(SEGMENT_CHUNKS, x.chunks - first);
    const auto chunk_at = [&](int done) { return first + (BACKWARD ? count - 1 - done : done); };
    const auto request_early = [&](int done) {
        s.early_landed.arrive_expecting(Incoming<BACKWARD>::BYTES);
        Incoming<BACKWARD>::request(x, at, chunk_at(done), s.values, s.turns, s.factors, s.early_landed);
    };
    const auto request_strips = [&](int done) {
        s.keys_landed.arrive_expecting(sizeof(s.keys));
        request_keys(s.keys, BACKWARD ? x.q : x.k, at, chunk_at(done), s.keys_landed);
    };
    in_one_thread_of(at.warp == 0, [&] {
        s.early_landed.expect_arrivals(1), s.keys_landed.expect_arrivals(1);
        publish_barriers();
        request_early(0), request_strips(0);
    });
    s.parameters.fill(x, at);
    State state = {};
    __syncthreads();

    for (int done = 0; done < count; ++done) {
        Pair turns[TURNING_STEPS][4];
        Fragments keys[STRIPS], written;
        s.early_landed.wait(done % 2);
        state.decay(s.factors);
        load_turns(turns, s.turns);
        s.keys_landed.wait(done % 2);
        embed(keys, s.keys, s.keys, s.parameters, !BACKWARD, turns);
        load_values<BACKWARD>(written, &s.values, s.parameters);
        weigh_values<BACKWARD>(written, written, s.factors);
        publish_tiles();
        state.pin_sums(), pin(written);
        begin_products();
        state.start_update(written, s.keys);
        commit_products();
        if (done + 1 < count) in_one_thread_of(at.warp == 0, [&] { request_early(done + 1); });
        wait_for_products<0>(), state.pin_sums();
        __syncthreads();
        if (done + 1 < count) in_one_thread_of(at.warp == 1, [&] { request_strips(done + 1); });
    }
    state.store(State::kept(x, BACKWARD, at.lane, at.first_segment + !BACKWARD));
}

extern "C" __global__ void __launch_bounds__(THREADS, 4) mamba3_sum_values(const __grid_constant__ Operands x) {
    sum_segment<false>(x);
}

extern "C" __global__ void __launch_bounds__(THREADS, 4) mamba3_sum_output_gradients(const __grid_constant__ Operands x) {
    sum_segment<true>(x);
}

// Replace the own sums of the first `count` segments, or the last ones going backward, by running ones.
// Phases start from 0 in each segment, so the state is turned back at each edge. A thread takes one pair.
extern "C" __global__ void __launch_bounds__(THREADS)
mamba3_walk_segments(const __grid_constant__ Operands x, int count, int backward) {
    constexpr int AHEAD = 8;
    const long long lane = blockIdx.x;
    const int pair = blockIdx.y * THREADS + threadIdx.x, angle = pair % (STATE_SIZE / 2), direction = backward ? -1 : 1;
    const int first = backward ? x.segments - 1 : 0;
    Pair* edge = State::kept(x, backward, lane, first + backward) + pair;
    float2 state = {};
    if (x.initial) {
        const float* row = x.initial + lane * STATE_CELLS + 2 * (pair - angle);
        state = {row[callers_column(2 * angle)], row[callers_column(2 * angle + 1)]};
    }

    for (int done = 0; done < count; done += AHEAD) {
        Pair sums[AHEAD];
        float2 turns[AHEAD];
        float decays[AHEAD];
        UNROLLED(i, AHEAD) if (done + i < count) {
            const long long segment = lane * x.segments + first + direction * (done + i);
            sums[i] = edge[direction * (i + 1) * (STATE_CELLS / 2)], decays[i] = x.segment_decays[segment];
            turns[i] = angle < ANGLES ? reinterpret_cast<const float2*>(x.segment_turns)[segment * ANGLES + angle] : float2{1, 0};
        }
        UNROLLED(i, AHEAD) if (done + i < count) {
            if (backward) turn_sums<false>(state.x, state.y, turns[i]);
            state = {state.x * decays[i] + unpack(sums[i], 0), state.y * decays[i] + unpack(sums[i], 1)};
            if (!backward) turn_sums<true>(state.x, state.y, turns[i]);
            edge += direction * (STATE_CELLS / 2);
            *edge = pack(state.x, state.y);
        }
    }
}

// Read 16 columns of a few chunks of every head's dq or dk once, and sum them over the heads and over the tokens.
// `gradient` is [B, T, R, G, N], and `d_bias` [B, stretches, warps of a rank, H, R, N]. After scans in
// clusters, a "head" is a cluster's sum, and `d_bias` is null.
extern "C" __global__ void __launch_bounds__(THREADS, 4) mamba3_sum_heads(
    const uint4* __restrict__ per_head, Pair* __restrict__ gradient, float* __restrict__ d_bias, int length, int chunks, int heads
) {
    constexpr int STEPS = 4 * STRIPS;
    const int step = blockIdx.x % STEPS, stretches = (chunks + SUMMED_CHUNKS - 1) / SUMMED_CHUNKS;
    const long long stretch = blockIdx.x / STEPS, batch = stretch / stretches;
    const int first = stretch % stretches * SUMMED_CHUNKS, group = blockIdx.y, members = heads / gridDim.y;

    const bool upper = lane() & 16, odd = lane() & 8;
    const uint4* from = per_head + (((batch * heads + group * members) * chunks + first) * STEPS + step) * THREADS + threadIdx.x;
    const bool with_bias = d_bias;
    d_bias += ((stretch * TOKEN_STEPS + warp() % TOKEN_STEPS) * heads + group * members) * RANK * STATE_SIZE;
    d_bias += warp() / TOKEN_STEPS * STATE_SIZE + callers_column(column_of(step, 2 * upper) + odd);

    float totals[SUMMED_CHUNKS][8] = {};
    uint4 ahead[SUMMED_CHUNKS] = {};
    const auto load_head = [&] {
        UNROLLED(chunk, SUMMED_CHUNKS) if (first + chunk < chunks) ahead[chunk] = __ldcs(from + chunk * STEPS * THREADS);
        from += static_cast<long long>(chunks) * STEPS * THREADS;
    };
    load_head();
#pragma unroll 2
    for (int member = 0; member < members; ++member, d_bias += RANK * STATE_SIZE) {
        uint4 loaded[SUMMED_CHUNKS];
        UNROLLED(chunk, SUMMED_CHUNKS) loaded[chunk] = ahead[chunk];
        if (member + 1 < members) load_head();
        float columns[4] = {};
        UNROLLED(chunk, SUMMED_CHUNKS) {
            const Pair pairs[4] = {loaded[chunk].x, loaded[chunk].y, loaded[chunk].z, loaded[chunk].w};
            UNROLLED(m, 4) UNROLLED(side, 2) {
                totals[chunk][2 * m + side] += unpack(pairs[m], side);
                columns[m / 2 * 2 + side] += unpack(pairs[m], side);
            }
        }
        if (!with_bias) continue;
        // Each exchange halves the columns that a thread is left with.
        UNROLLED(side, 2)
            columns[side] = (upper ? columns[2 + side] : columns[side])
                + __shfl_xor_sync(~0u, upper ? columns[side] : columns[2 + side], 16);
        float sum = (odd ? columns[1] : columns[0]) + __shfl_xor_sync(~0u, odd ? columns[0] : columns[1], 8);
        sum += __shfl_xor_sync(~0u, sum, 4);
        if (!(lane() & 4)) *d_bias = sum;
    }

    // Where the orders differ, the second value of one of the caller's pairs is 8 columns further on here.
    const bool apart = PAIRS_BY_HALF && step < TURNING_STEPS;
    const int first_token = first * CHUNK + row_of(0) % CHUNK, token_pairs = RANK * gridDim.y * (STATE_SIZE / 2);
    gradient += (batch * length + first_token) * token_pairs + (row_of(0) / CHUNK * gridDim.y + group) * (STATE_SIZE / 2);
    UNROLLED(m, 4) {
        Pair* to = gradient + callers_column(apart ? column_of(step, 0) + m / 2 : column_of(step, m)) / 2;
        UNROLLED(chunk, SUMMED_CHUNKS) {
            const float* sums = totals[chunk];
            const int later = chunk * CHUNK + m % 2 * 8, i = m % 2 * 2 + m / 2;
            const Pair pair = pack(apart ? sums[i] : sums[2 * m], apart ? sums[i + 4] : sums[2 * m + 1]);
            if (first_token + later < length) to[later * token_pairs] = pair;
        }
    }
}
