// What every scan does with a chunk: its operands, its weights, and the state. Defines: SEGMENT, and the tiles'.
#pragma once

#include "mamba3_tiles.cuh"

constexpr int SEGMENT_CHUNKS = SEGMENT / CHUNK, STATE_CELLS = SIDE * STATE_SIZE;
enum Gain { SKIP, V_UP, Z_UP, DOWN, GAINS };

// `mamba3_tabulate` writes one for each chunk. Token s reaches a later t with 2^(log_decay[t] + log_entry[s]).
struct alignas(16) Factors {
    float from_start[CHUNK], to_end[CHUNK], log_decay[CHUNK], log_entry[CHUNK], gamma[CHUNK], document[CHUNK];
};

// `hopper.py` mirrors this, and `gpu.py` has the operands' shapes.
struct Operands {
    TensorMap q, k, turns, v, z, d_y, result;  // the result is y, dz or dv
    const float *rates, *biases, *gains;
    const void* angles;
    const int* starts;

    Pair* turns_table;  // [B, H, tokens, ANGLES], which `turns` reads; tokens are padded to whole chunks
    Factors* factors;  // [B, H, chunks]
    float *segment_turns, *segment_decays;  // [B, H, segments, TURNING] and [B, H, segments]
    Pair *states, *d_states;  // [B, H, segments + 1, P, N]
    const float* initial;  // the carry with which the scan starts, or its gradient; null for zeros
    float* final;

    Tile<>* d_o;  // [B, H, chunks]
    uint4* per_head;  // dq or dk as fragments, [B, H / CLUSTER, chunks, N / 16, THREADS]
    float *d_phases, *q_products, *k_products, *same_token;  // [B, H, tokens, ANGLES], and [B, H, tokens]
    float *d_gains, *d_rates, *d_bias;  // each block has a set of gains and, in a cluster, of biases
    void* d_angles;  // [B, T, H, ANGLES]

    long long angle_strides[3];  // in steps of 8 angles
    int length, heads, groups, chunks, segments;
    int first_segment, span, parts;  // a row has `parts` blocks, each with `span` segments
};

// The work of one block. Heads vary fastest, so that blocks which run together share q and k in the cache.
struct Place {
    int batch, head, group, part, first_segment, end_segment;
    int warp = __shfl_sync(~0u, ::warp(), 0);  // which the compiler now knows to be the same for all its threads
    long long lane;  // batch·H + head

    __device__ explicit Place(const Operands& x) {
        head = blockIdx.x % x.heads, part = blockIdx.x / x.heads % x.parts, batch = blockIdx.x / x.heads / x.parts;
        group = head / (x.heads / x.groups), lane = static_cast<long long>(batch) * x.heads + head;
        first_segment = x.first_segment + part * x.span, end_segment = min(first_segment + x.span, x.segments);
    }

    __device__ Corner tokens(int chunk) const { return {batch, head, chunk * CHUNK, 0}; }
};

// One head's parameters.
struct Parameters {
    uint4 biases[2][RANK][STATE_SIZE / 32][4];  // of q and k, in the order of the fragments
    float gains[GAINS - V_UP][RANK][SIDE];
    Pair skip[2];  // in either side of a pair

    __device__ void fill(const Operands& x, const Place& at) {
        if (threadIdx.x < 2) skip[threadIdx.x] = pack(x.gains[(at.head * GAINS + SKIP) * RANK * SIDE], 0) << 16 * threadIdx.x;
        UNROLLED(round, (RANK * STATE_SIZE + THREADS - 1) / THREADS) {
            const unsigned i = round * THREADS + threadIdx.x;
            if (i >= RANK * STATE_SIZE) break;
            const int of_k = i / (RANK * STATE_SIZE / 2), pair = i % (RANK * STATE_SIZE / 2);
            const float* from = x.biases + (of_k * x.heads + at.head) * RANK * STATE_SIZE + 2 * pair;
            reinterpret_cast<Pair*>(biases)[i / 16 * 16 + i % 4 * 4 + i / 4 % 4] = pack(from[0], from[1]);
        }
        const float4* from = reinterpret_cast<const float4*>(x.gains + (at.head * GAINS + V_UP) * RANK * SIDE);
        UNROLLED(round, 2) {
            const unsigned i = round * THREADS + threadIdx.x;
            if (i < sizeof(gains) / 16) reinterpret_cast<float4*>(gains)[i] = from[i];
        }
    }

    __device__ float gain(Gain which, int rank, int m) const { return gains[which - V_UP][rank][row_of(m)]; }
};

// The operands that a scan reads first: v or, going backward, the gradient of o; the turns; the factors.
template <bool BACKWARD>
struct Incoming {
    using Values = Tile<BACKWARD ? SIDE : CHUNK>;
    static constexpr int BYTES = sizeof(Values) + sizeof(Turns) + sizeof(Factors);

    __device__ static void request(
        const Operands& x, const Place& at, int chunk, Values& values, Turns& turns, Factors& factors, Barrier& landed
    ) {
        if (BACKWARD) landed.copy(&values, x.d_o + at.lane * x.chunks + chunk, sizeof(Values));
        else load_box(&values, x.v, at.tokens(chunk), landed);
        load_box(&turns, x.turns, {at.batch, at.head, chunk * (CHUNK * TURNING / SIDE), 0}, landed);
        landed.copy(&factors, x.factors + at.lane * x.chunks + chunk, sizeof(Factors));
    }
};

__device__ inline void request_keys(Tile<>* to, const TensorMap& from, const Place& at, int chunk, Barrier& landed) {
    UNROLLED(strip, STRIPS) load_box(&to[strip], from, {at.batch, at.group, chunk * CHUNK, strip * SIDE}, landed);
}

// Bias and turn q or k on its way to `keys`, which may be where it lies, and leave a copy in `embedded`.
__device__ inline void embed(
    Fragments (&embedded)[STRIPS], Tile<> (&keys)[STRIPS], const Tile<>* landed, const Parameters& parameters, bool is_k,
    const Pair (&turns)[TURNING_STEPS][4]
) {
    Fragments raw[STRIPS];
    UNROLLED(strip, STRIPS) load_tile(raw[strip], &landed[strip]);
    Pair biased[STATE_SIZE / 8][2];  // by 8 of the caller's columns, and by row
    UNROLLED(step, 4 * STRIPS) {
        const uint4 bias = parameters.biases[is_k][warp() / TOKEN_STEPS][step / 2][lane() % 4];
        const Pair of_step[2] = {step % 2 ? bias.z : bias.x, step % 2 ? bias.w : bias.y};
        UNROLLED(m, 4) biased[2 * step + m / 2][m % 2] = plus(raw[step / 4][step % 4][m], of_step[m / 2]);
    }
    UNROLLED(step, 4 * STRIPS) UNROLLED(m, 4) {
        const int a = callers_column(16 * step + m / 2 * 8), b = callers_column(16 * step + m / 2 * 8 + 1);
        const Pair with_a = biased[a / 8][m % 2], with_b = biased[b / 8][m % 2];
        embedded[step / 4][step % 4][m] =
            step < TURNING_STEPS ? turn(doubled(with_a, a % 2), doubled(with_b, b % 2), turns[step % TURNING_STEPS][m]) : with_a;
    }
    UNROLLED(strip, STRIPS) store_tile(&keys[strip], embedded[strip]);
}

// Give each rank its v.
__device__ inline void spread(Fragments& values, const Pair (&v)[TOKEN_STEPS][4], const Parameters& parameters) {
    UNROLLED(step, 4) UNROLLED(m, 4) {
        const float up = parameters.gain(V_UP, step / TOKEN_STEPS, m);
        values[step][m] = times(v[step % TOKEN_STEPS][m], pack(up, up));
    }
}

// What is written to the state, [P, rows]: v for each rank or, going backward, the gradient of o.
template <bool BACKWARD>
__device__ inline void load_values(Fragments& values, const void* tile, const Parameters& parameters) {
    if (BACKWARD) return load_tile<true>(values, tile);
    Pair v[TOKEN_STEPS][4];
    load_tile<true>(v, tile);
    spread(values, v, parameters);
}

// A factor for each of the two tokens in a pair of columns.
__device__ inline float2 of_columns(const float (&factor)[CHUNK], int step, int m) {
    return *reinterpret_cast<const float2*>(&factor[column_of(step % TOKEN_STEPS, m)]);
}

__device__ inline float of_row(const float (&factor)[CHUNK], int m) { return factor[row_of(m) % CHUNK]; }

// The values, each with the weight with which it reaches the chunk's far edge.
template <bool BACKWARD>
__device__ inline void weigh_values(Fragments& written, const Fragments& values, const Factors& factors) {
    UNROLLED(step, 4) UNROLLED(m, 4) {
        const float2 weights = of_columns(BACKWARD ? factors.from_start : factors.to_end, step, m);
        written[step][m] = times(values[step][m], pack(weights.x, weights.y));
    }
}

// The weights between the tokens of the rows and of the columns. Going backward, the rows have the earlier ones.
template <bool BACKWARD>
__device__ inline void weigh_tokens(Pair (&mixing)[TOKEN_STEPS][4], const Factors& factors) {
    UNROLLED(step, TOKEN_STEPS) UNROLLED(m, 4) {
        const float2 logs = of_columns(BACKWARD ? factors.log_decay : factors.log_entry, step, m);
        const float2 documents = of_columns(factors.document, step, m);
        const float log = of_row(BACKWARD ? factors.log_entry : factors.log_decay, m), gamma = of_row(factors.gamma, m);
        const float document = of_row(factors.document, m);
        const int row = row_of(0) % CHUNK - column_of(0, 0);
        float weights[2];
        UNROLLED(side, 2) {
            const int column = 16 * step + m / 2 * 8 - m % 2 * 8 + side;
            const bool linked = (BACKWARD ? row < column : row > column) & (document == of_side(documents, side));
            const float reach = fast_exp2(log + of_side(logs, side));
            weights[side] = linked ? reach : 0.0f;
            if (m / 2 == m % 2 && row == column) weights[side] = gamma;
        }
        mixing[step][m] = pack(weights[0], weights[1]);
    }
}

// The state [P, N] of a head, or its gradient.
struct State {
    Sums strips[STRIPS];

    __device__ static Pair* kept(const Operands& x, bool gradient, long long lane, int edge) {
        return (gradient ? x.d_states : x.states) + (lane * (x.segments + 1) + edge) * (STATE_CELLS / 2);
    }

    // Calls visit(the pair's two sums, its step, its m).
    template <class Visit>
    __device__ void each_pair(Visit visit) {
        UNROLLED(step, 4 * STRIPS) UNROLLED(m, 4)
            visit(strips[step / 4][cell(step % 4, m, 0)], strips[step / 4][cell(step % 4, m, 1)], step, m);
    }

    __device__ static int pair_at(int step, int m) {
        return row_of(0) * (STATE_SIZE / 2) + lane() % 4 + (m % 2 * 4 * STATE_SIZE + 8 * step + m / 2 * 4);
    }

    __device__ void load(const Pair* from) {
        each_pair([&](float& a, float& b, int step, int m) {
            const Pair pair = from[pair_at(step, m)];
            a = unpack(pair, 0), b = unpack(pair, 1);
        });
    }

    __device__ void store(Pair* to) {
        each_pair([&](float a, float b, int step, int m) { to[pair_at(step, m)] = pack(a, b); });
    }

    // A carry is in fp32 and in the caller's order.
    __device__ static int in_carry(int step, int m, int side) {
        return row_of(0) * STATE_SIZE + lane() % 4 * 2 + (m % 2 * 8 * STATE_SIZE + callers_column(16 * step + m / 2 * 8 + side));
    }

    __device__ void load_carry(const float* from) {
        each_pair([&](float& a, float& b, int step, int m) { a = from[in_carry(step, m, 0)], b = from[in_carry(step, m, 1)]; });
    }

    __device__ void store_carry(float* to) {
        each_pair([&](float a, float b, int step, int m) { to[in_carry(step, m, 0)] = a, to[in_carry(step, m, 1)] = b; });
    }

    // By the phase that a segment gained.
    template <bool BACK>
    __device__ void turn(const Operands& x, const Place& at, int segment) {
        const float* turns = x.segment_turns + (at.lane * x.segments + segment) * TURNING;
        each_pair([&](float& a, float& b, int step, int m) {
            if (step < TURNING_STEPS) turn_sums<BACK>(a, b, *reinterpret_cast<const float2*>(turns + column_of(step, m)));
        });
    }

    __device__ void decay(const Factors& factors) {
        const float kept = factors.from_start[CHUNK - 1];
        UNROLLED(strip, STRIPS) UNROLLED(i, 32) strips[strip][i] *= kept;
    }

    __device__ void start_update(const Fragments& written, const Tile<> (&keys)[STRIPS]) {
        UNROLLED(strip, STRIPS) multiply<true>(strips[strip], written, keys[strip], true);
    }

    __device__ void pin_sums() { UNROLLED(strip, STRIPS) pin(strips[strip]); }
};
