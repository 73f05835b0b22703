// Δ, decay, phase and documents to the tables that the scans read, and back. `tables.py` explains the method.
// Defines: WIDE_ANGLES (fp32 and not bf16), and those of the headers.
//
// A block takes one segment of one head, with a thread for each token. For the angles, each RUN threads share
// their run of tokens, and each of them takes a step of 8 angles.
#include "mamba3_chunk.cuh"

constexpr int RUN = TURNING_STEPS, WARPS = SEGMENT / 32;
// How many threads share a multiprocessor's registers.
constexpr int TABULATING_THREADS = RUN > 4 || WIDE_ANGLES ? 512 : 1024;
constexpr int DIFFERENTIATING_THREADS = RUN == 4 && !WIDE_ANGLES ? 768 : TABULATING_THREADS;
constexpr float PI = 3.14159265358979f, LOG2_E = 1.44269504088896f;
constexpr float LOWEST_LOG_DECAY = -30, SEVERING = -10, TINY = 1e-36f;
enum Rate { ADT, DT, TRAP, RATES };

__device__ inline float sigmoid(float x) { return fast_reciprocal(1 + fast_exp2(-LOG2_E * x)); }

// x less the nearest whole number.
__device__ inline float fraction(float x) { return x - __fadd_rn(__fadd_rn(x, 12582912.0f), -12582912.0f); }

struct Token {
    int start;  // of its document. The first one starts at −1, before the carry.
    float adt, dt, trap;
    bool continues;

    // Token t reaches itself with γ_t, and later ones with γ_t + δ_{t+1}.
    __device__ float gamma() const { return sigmoid(trap) * dt; }
    __device__ float delta() const { return continues ? sigmoid(-trap) * dt : 0.0f; }
};

// Zeros past the row's end. Loads here are clamped and not skipped, so that all are in flight at once.
__device__ inline Token load_token(const Operands& x, const Place& at, int t) {
    const int nearest = min(t, x.length - 1), start = x.starts[static_cast<long long>(at.batch) * x.length + nearest];
    const float* rates = x.rates + at.lane * RATES * x.length + nearest;
    const float adt = rates[ADT * x.length], dt = rates[DT * x.length], trap = rates[TRAP * x.length];
    return {start ? start : -1, t == nearest ? adt : 0.0f, t == nearest ? dt : 0.0f, trap, start < t || start == 0};
}

__device__ inline int own_step() { return lane() % RUN; }
__device__ inline int run_start() { return lane() - own_step(); }

// A step of one token's angles, or of their gradients, in the caller's order.
struct alignas(16) Angles {
    unsigned words[WIDE_ANGLES ? 8 : 4];

    __device__ float operator[](int i) const { return WIDE_ANGLES ? __uint_as_float(words[i]) : unpack(words[i / 2], i % 2); }

    __device__ void set(const float (&angles)[8]) {
        UNROLLED(i, sizeof(words) / 4)
            words[i] = WIDE_ANGLES ? __float_as_uint(angles[i]) : pack(angles[2 * i % 8], angles[2 * i % 8 + 1]);
    }
};

__device__ inline int callers_angle(int i) { return PAIRS_BY_HALF ? callers_column(2 * i) : i; }

__device__ inline void load_angles(Angles (&angles)[RUN], const Operands& x, const Place& at, int first) {
    const Angles* row = static_cast<const Angles*>(x.angles) + own_step();
    row += at.batch * x.angle_strides[0] + at.head * x.angle_strides[2];
    UNROLLED(i, RUN) angles[i] = row[min(first + i, x.length - 1) * x.angle_strides[1]];
}

// Good to the last bits, unlike `fast_tanh`, whose errors would add up in the phase.
__device__ inline float precise_tanh(float x) { return 2 * sigmoid(2 * x) - 1; }

// A thread's eight sums as they lie in shared memory.
struct alignas(16) Step {
    float sums[8];
};

extern "C" __global__ void __launch_bounds__(SEGMENT, TABULATING_THREADS / SEGMENT)
mamba3_tabulate(const __grid_constant__ Operands x) {
    __shared__ Step warp_phases[WARPS][RUN];
    __shared__ float log_sums[SEGMENT], chunk_decays[SEGMENT_CHUNKS];
    __shared__ int starts[SEGMENT];
    const Place at(x);
    const int first = at.first_segment * SEGMENT, own = threadIdx.x, t = first + own, run_first = t - own_step();
    const int tokens = x.chunks * CHUNK, within = own % CHUNK, chunk_end = own - within + CHUNK - 1;
    const long long segment = at.lane * x.segments + at.first_segment;
    const Token token = load_token(x, at, t), next = load_token(x, at, t + 1);
    Angles angles[RUN];
    load_angles(angles, x, at, run_first);

    // No sum takes a term from another document, so neighbours do not change even the last bit.
    const int document = token.start - (t - within), summed = within - max(document, 0);
    float sum = LOG2_E * fmaxf(token.adt, LOWEST_LOG_DECAY);
    UNROLLED(bit, 5) {
        const float earlier = __shfl_up_sync(~0u, sum, 1 << bit);
        if (1 << bit <= min(summed, lane())) sum += earlier;
    }
    log_sums[own] = sum, starts[own] = token.start;

    // Phases count revolutions, where dropping whole ones is exact. First within the run, then within the warp.
    const unsigned cuts = __ballot_sync(~0u, !token.continues);
    float phases[RUN][8];
    UNROLLED(i, RUN) {
        const float half_dt = __shfl_sync(~0u, 0.5f * token.dt, run_start() + i);
        UNROLLED(angle, 8) {
            const float before = i == 0 || cuts >> (run_start() + i) & 1 ? 0.0f : phases[max(i - 1, 0)][angle];
            phases[i][angle] = fmaf(half_dt, precise_tanh(angles[i][callers_angle(angle)]), before);
        }
    }
    const int uncut = __clz(cuts << (32 - RUN - run_start()));  // tokens, counting back from the run's end
    Step through, before;
    UNROLLED(angle, 8) {
        through.sums[angle] = fraction(phases[RUN - 1][angle]);
        UNROLLED(bit, 5) if (const int back = RUN << bit; back < 32) {
            const float earlier = __shfl_up_sync(~0u, through.sums[angle], back);
            if (back <= min(uncut, lane())) through.sums[angle] += earlier;
        }
        const float earlier = __shfl_up_sync(~0u, through.sums[angle], RUN);
        before.sums[angle] = run_start() ? earlier : 0.0f;
    }
    if (run_start() == 32 - RUN) warp_phases[warp()][own_step()] = through;
    __syncthreads();

    // A chunk of 64 tokens has two warps.
    const float first_warp = CHUNK > 32 && document < 32 ? log_sums[own - within + 31] : 0.0f;
    if (within >= 32) sum += first_warp;
    const float from_start = document < 0 ? fast_exp2(sum) : 0.0f, entry = token.gamma() + next.delta();
    if (own == chunk_end) chunk_decays[own / CHUNK] = from_start;
    if (t < tokens) {
        Factors& factors = x.factors[at.lane * x.chunks + t / CHUNK];
        factors.from_start[within] = from_start;
        const float to_end = fast_exp2(log_sums[chunk_end] + first_warp - sum) * entry;
        factors.to_end[within] = token.start == starts[chunk_end] ? to_end : 0.0f;
        factors.log_decay[within] = sum, factors.log_entry[within] = __log2f(entry) - sum;
        factors.gamma[within] = token.gamma(), factors.document[within] = max(document, 0);
    }

    for (int earlier = max(starts[own - own_step()] - first, 0) / 32; earlier < warp(); ++earlier) {
        const Step step = warp_phases[earlier][own_step()];
        UNROLLED(angle, 8) before.sums[angle] += step.sums[angle];
    }
    UNROLLED(i, RUN) {
        const bool continues = !(cuts >> run_start() & ((2 << i) - 1));
        Pair turns[8];
        UNROLLED(angle, 8) {
            const float radians = 2 * PI * fraction(continues ? phases[i][angle] + before.sums[angle] : phases[i][angle]);
            const float2 turn = {__cosf(radians), __sinf(radians)};
            turns[angle] = pack(turn.x, turn.y);
            if (i == RUN - 1 && own >= SEGMENT - RUN)
                reinterpret_cast<float2*>(x.segment_turns)[segment * ANGLES + 8 * own_step() + angle] = turn;
        }
        Pair* row = x.turns_table + (at.lane * tokens + run_first + i) * ANGLES;
        if (t < tokens) UNROLLED(upper, 2)
            *reinterpret_cast<uint4*>(row + place_of_angles(own_step(), upper)) =
                {turns[4 * upper], turns[4 * upper + 1], turns[4 * upper + 2], turns[4 * upper + 3]};
    }
    __syncthreads();
    if (own == 0) {
        float decay = 1;
        UNROLLED(chunk, SEGMENT_CHUNKS) decay *= chunk_decays[chunk];
        x.segment_decays[segment] = decay;
    }
}

// Sum over the threads of a run, leaving each with the sum for its own token.
__device__ inline float sum_for_own_token(float (&terms)[RUN]) {
    UNROLLED(round, 3) {
        const int half = RUN / 2 >> round;
        const bool upper = lane() & half;
        UNROLLED(i, RUN / 2) if (i < half)
            terms[i] = (upper ? terms[half + i] : terms[i]) + __shfl_xor_sync(~0u, upper ? terms[i] : terms[half + i], half);
    }
    return terms[0];
}

// What the tokens past this segment add to the gradients of its phases and of its decay, in parts to be summed.
struct Past {
    static constexpr int PAIRS = STATE_SIZE / 2;
    float phases[SEGMENT / PAIRS][PAIRS], decays[WARPS];

    __device__ void fill(const Operands& x, const Place& at) {
        const Pair* state = State::kept(x, false, at.lane, at.first_segment + 1) + threadIdx.x;
        const Pair* d_state = State::kept(x, true, at.lane, at.first_segment + 1) + threadIdx.x;
        float phase = 0, decay = 0;
        UNROLLED(i, STATE_CELLS / 2 / SEGMENT) {
            const Pair pair = state[i * SEGMENT], d_pair = d_state[i * SEGMENT];
            phase += unpack(pair, 1) * unpack(d_pair, 0) - unpack(pair, 0) * unpack(d_pair, 1);
            decay += unpack(pair, 0) * unpack(d_pair, 0) + unpack(pair, 1) * unpack(d_pair, 1);
        }
        UNROLLED(bit, 5) decay += __shfl_xor_sync(~0u, decay, 1 << bit);
        phases[threadIdx.x / PAIRS][threadIdx.x % PAIRS] = phase;
        if (lane() == 0) decays[warp()] = decay;
    }
};

// The gradients of the phase and the decay are sums over all later tokens. The state and its gradient give
// the sums past each segment afresh, so that rounding errors do not pile up along the row. A token that is
// cut off from earlier ones gets nothing, and hands nothing on.
extern "C" __global__ void __launch_bounds__(SEGMENT, DIFFERENTIATING_THREADS / SEGMENT)
mamba3_rate_gradients(const __grid_constant__ Operands x) {
    __shared__ Past past;
    __shared__ Step warp_phases[WARPS][RUN], later_phases[WARPS][RUN];
    __shared__ float warp_decays[WARPS], later_decays[WARPS];
    __shared__ unsigned warp_starts[WARPS], warp_cuts[WARPS];
    const Place at(x);
    const int first = at.first_segment * SEGMENT, own = threadIdx.x, t = first + own, run_first = t - own_step();
    const long long of_lane = at.lane * x.chunks * CHUNK, now = of_lane + min(t, x.length - 1), before = now - (now > of_lane);
    const Token token = load_token(x, at, t), next = load_token(x, at, t + 1), previous = load_token(x, at, max(t - 1, 0));
    const float q_product = x.q_products[now], k_product = x.k_products[now], same_token = x.same_token[now];
    const float rest_before = x.k_products[before] - x.same_token[before];
    float d_steps[RUN][8];
    UNROLLED(i, RUN) UNROLLED(upper, 2) {
        const float* row = x.d_phases + (of_lane + min(run_first + i, x.length - 1)) * ANGLES;
        const float4 four = __ldcs(reinterpret_cast<const float4*>(row + place_of_angles(own_step(), upper)));
        d_steps[i][4 * upper] = four.x, d_steps[i][4 * upper + 1] = four.y;
        d_steps[i][4 * upper + 2] = four.z, d_steps[i][4 * upper + 3] = four.w;
    }
    past.fill(x, at);

    // The products are gradients of logarithms: `same_token` of γ_t's, and the rest of γ_t + δ_{t+1}'s.
    const float entry = fmaxf(token.gamma() + next.delta(), TINY);
    const float d_log_gamma = same_token + (k_product - same_token) * __fdividef(token.gamma(), entry);
    const float d_log_delta = t > 0 ? rest_before * __fdividef(token.delta(), fmaxf(previous.gamma() + token.delta(), TINY)) : 0.0f;
    float d_dt = __fdividef(d_log_gamma + d_log_delta, fmaxf(token.dt, TINY));
    float* d_rates = x.d_rates + at.lane * RATES * x.length + t;
    if (t < x.length) d_rates[TRAP * x.length] = d_log_gamma * sigmoid(-token.trap) - d_log_delta * sigmoid(token.trap);

    const unsigned starts = __ballot_sync(~0u, !token.continues);
    const int uncut = __clz(__brev(starts >> lane()));  // tokens from this one on
    float d_adt = t < x.length && token.continues ? q_product - k_product : 0.0f;
    UNROLLED(bit, 5) {
        const float later = __shfl_down_sync(~0u, d_adt, 1 << bit);
        if (1 << bit < min(uncut, 32 - lane())) d_adt += later;
    }

    // The phase's sum also stops at a token that forgets everything. First within the run, then within the warp.
    const unsigned cuts = __ballot_sync(~0u, !token.continues || token.adt < SEVERING);
    const int uncut_in_phase = __clz(__brev(cuts >> run_start()));
    Step from_run, later;
    UNROLLED(angle, 8) {
        float sum = 0;
        UNROLLED(done, RUN) {
            const int i = RUN - 1 - done;
            d_steps[i][angle] = sum = (cuts >> (run_start() + i) & 1) || run_first + i >= x.length ? 0.0f : sum + d_steps[i][angle];
        }
        UNROLLED(bit, 5) if (const int ahead = RUN << bit; ahead < 32) {
            const float further = __shfl_down_sync(~0u, sum, ahead);
            if (ahead <= uncut_in_phase && ahead < 32 - lane()) sum += further;
        }
        const float further = __shfl_down_sync(~0u, sum, RUN);
        from_run.sums[angle] = sum, later.sums[angle] = run_start() < 32 - RUN ? further : 0.0f;
    }
    if (run_start() == 0) warp_phases[warp()][own_step()] = from_run;
    if (lane() == 0) warp_decays[warp()] = d_adt, warp_starts[warp()] = starts, warp_cuts[warp()] = cuts;
    __syncthreads();

    // One thread for each angle, and one for the decay, walks back over the warps.
    Angles angles[RUN];
    load_angles(angles, x, at, run_first);
    if (own < ANGLES) {
        float sum = 0;
        UNROLLED(i, SEGMENT / Past::PAIRS) sum += past.phases[i][own];
        UNROLLED(done, WARPS) {
            const int other = WARPS - 1 - done;
            later_phases[other][own / 8].sums[own % 8] = sum;
            sum = warp_phases[other][own / 8].sums[own % 8] + (warp_cuts[other] ? 0.0f : sum);
        }
    } else if (own == SEGMENT - 1) {
        float sum = 0;
        UNROLLED(other, WARPS) sum += past.decays[other];
        UNROLLED(done, WARPS) {
            const int other = WARPS - 1 - done;
            later_decays[other] = sum;
            sum = warp_decays[other] + (warp_starts[other] ? 0.0f : sum);
        }
    }
    __syncthreads();

    if (uncut == 32) d_adt += later_decays[warp()];
    if (t < x.length) d_rates[ADT * x.length] = token.adt > LOWEST_LOG_DECAY ? d_adt : 0.0f;
    const Step past_warp = later_phases[warp()][own_step()];
    if (!(cuts >> run_start() >> RUN)) UNROLLED(angle, 8) later.sums[angle] += past_warp.sums[angle];
    float d_dts[RUN] = {};
    UNROLLED(i, RUN) {
        const float pi_dt = __shfl_sync(~0u, PI * token.dt, run_start() + i);
        const bool reached = !((cuts >> run_start() & ((1 << RUN) - 1)) >> i);
        float d_angles[8];
        UNROLLED(angle, 8) {
            const float tanh = precise_tanh(angles[i][callers_angle(angle)]);
            const float d_step = reached ? d_steps[i][angle] + later.sums[angle] : d_steps[i][angle];
            d_angles[callers_angle(angle)] = pi_dt * (1 - tanh * tanh) * d_step, d_dts[i] += tanh * d_step;
        }
        const long long row = (static_cast<long long>(at.batch) * x.length + run_first + i) * x.heads + at.head;
        Angles rounded;
        rounded.set(d_angles);
        if (run_first + i < x.length) static_cast<Angles*>(x.d_angles)[row * RUN + own_step()] = rounded;
    }
    d_dt += PI * sum_for_own_token(d_dts);
    if (t < x.length) d_rates[DT * x.length] = d_dt;
}
