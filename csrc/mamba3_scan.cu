// Mamba-3's three scans on Hopper. Defines: PASS, RESIDENT_BLOCKS and SHARED_BYTES, and those of the headers.
//
//     pass      in time   own  other  writers  readers  results
//     OUTPUTS   forward   q    k      v                 y
//     QUERIES   forward   q    k      v        do       do, dz, dq
//     KEYS      backward  k    q      do       v        dv, dk
//
// `other` and the writers update the state. `own` reads it for a result as wide as a head, and the readers
// read it for the gradient of `own`. A block is one warpgroup, and RESIDENT_BLOCKS of them share a multiprocessor.
// Each operand of the next chunk is requested as soon as the last use of its tile is over.
#include "mamba3_gate.cuh"
#include "mamba3_heads.cuh"

enum Pass { OUTPUTS, QUERIES, KEYS };
constexpr bool BACKWARD = PASS == KEYS, GRADIENTS = PASS != OUTPUTS;
constexpr int STORING = 0;  // the warp that stores tiles; the warps share the requests
// Where the stores are large, waiting for them costs more than requesting `late` only in its own chunk.
constexpr bool DEFERS = GRADIENTS && RANK == 1 && STRIPS > 1;

// What each row gives to the gradients of its token's phase and rates. The length avoids bank conflicts.
struct alignas(16) Share {
    float d_phases[ANGLES], product, unused[3];
};

struct Shared {
    Tile<> own[STRIPS];
    union {
        Tile<> others[2][STRIPS];  // OUTPUTS takes turns between the two, and the other passes keep the state in the second
        struct {
            Tile<> first[STRIPS];
            Share shares[SIDE];
        } after_state;
    };
    Tile<> readers;  // QUERIES finds dy here, and OUTPUTS leaves y
    union {
        struct {
            Tile<> scores, writers;
        } mixed;
        Tile<> spare[2];  // free sooner than the keys' own tiles, so as many of the next keys as fit land here
    };
    Incoming<BACKWARD>::Values values;
    Tile<CHUNK> late;  // z and then dz, or v and then dv
    Turns turns[2];
    Factors factors;
    Parameters parameters;
    WarpSums of_warps;
    float same_token[RANK][SIDE];  // each row's scores with its own token, and then their share in the first rank's place
    Barrier early_landed, own_landed, other_landed, late_landed;
    HeadSums head_sums;

    __device__ auto& other(int chunk) { return others[GRADIENTS ? 0 : chunk % 2]; }
    __device__ auto& state() { return others[1]; }
    __device__ auto& shares() { return after_state.shares; }
    __device__ Tile<>* raw_own() { return GRADIENTS ? spare : own; }
    __device__ Tile<>* raw_other(int chunk) { return GRADIENTS && STRIPS == 1 ? spare + 1 : other(chunk); }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

__device__ inline void request_early(Shared& s, const Operands& x, const Place& at, int chunk) {
    s.early_landed.arrive_expecting(Incoming<BACKWARD>::BYTES);
    Incoming<BACKWARD>::request(x, at, chunk, s.values, s.turns[chunk % 2], s.factors, s.early_landed);
}

__device__ inline void request_own(Shared& s, const Operands& x, const Place& at, int chunk) {
    s.own_landed.arrive_expecting(sizeof(s.own));
    request_keys(s.raw_own(), BACKWARD ? x.k : x.q, at, chunk, s.own_landed);
}

__device__ inline void request_other(Shared& s, const Operands& x, const Place& at, int chunk) {
    s.other_landed.arrive_expecting(sizeof(s.own));
    request_keys(s.raw_other(chunk), BACKWARD ? x.q : x.k, at, chunk, s.other_landed);
}

__device__ inline void request_late(Shared& s, const Operands& x, const Place& at, int chunk) {
    s.late_landed.arrive_expecting(sizeof(s.late) * ((BACKWARD || GATED) + (PASS == QUERIES)));
    if (BACKWARD || GATED) load_box(&s.late, BACKWARD ? x.v : x.z, at.tokens(chunk), s.late_landed);
    if (PASS == QUERIES) load_box(&s.readers, x.d_y, at.tokens(chunk), s.late_landed);
}

// One of the four threads of a row holds its products with the rows of the same token.
__device__ inline bool on_diagonal() { return lane() % 4 == lane() / 8; }

__device__ inline float same_token_product(const Sums& products, int rank, int m) {
    float found = 0;
    UNROLLED(token_step, TOKEN_STEPS) {
        const int i = cell(rank * TOKEN_STEPS + token_step, 3 * m, 0);
        const float either = lane() & 4 ? products[i + 1] : products[i];
        if (token_step == 0 || warp() % TOKEN_STEPS == token_step) found = either;
    }
    return found;
}

// Weigh [rows, rows] products by token, and add `diagonal` where a row meets itself.
__device__ inline void mix(Fragments& mixed, const Sums& products, const Tokens& mixing, Pair diagonal) {
    round_sums(mixed, products);
    UNROLLED(step, 4) UNROLLED(m, 4) {
        const Pair added = m % 3 == 0 && step == warp() ? diagonal : 0;
        mixed[step][m] = times_plus(mixed[step][m], mixing[step % TOKEN_STEPS][m], added);
    }
}

// Store a strip of this head's gradient of `own`, and each row's share. The shares come from the unrounded
// gradient, because those of q and k for a pair of tokens must cancel outside the pair.
__device__ inline void store_key_gradient(
    uint4* to, Shared& s, float (&products)[4], const Sums& gradient, const Fragments& own,
    int strip, const Turns& turns_tile
) {
    Pair turns[TURNING_STEPS][4];
    if (4 * strip < TURNING_STEPS) load_turns(turns, turns_tile);
    UNROLLED(step, 4) {
        const int of_state = 4 * strip + step;
        Pair pairs[4];
        UNROLLED(m, 4) {
            const float a = unpack(own[step][m], 0), d_a = gradient[cell(step, m, 0)];
            const float b = unpack(own[step][m], 1), d_b = gradient[cell(step, m, 1)];
            products[m] = fmaf(a, d_a, fmaf(b, d_b, products[m]));
            pairs[m] = pack(d_a, d_b);
            if (of_state < TURNING_STEPS) {
                s.shares()[row_of(m)].d_phases[place_of_angles(of_state, m / 2) + lane() % 4] = a * d_b - b * d_a;
                pairs[m] = turn_back(doubled(pairs[m], 0), doubled(pairs[m], 1), turns[of_state % TURNING_STEPS][m]);
            }
        }
        s.head_sums.add(to, of_state, {pairs[0], pairs[1], pairs[2], pairs[3]});
    }
}

// Sum the shares over the ranks. KEYS adds once to what QUERIES stored, so the sum is deterministic.
__device__ inline void store_shares(
    const Operands& x, long long first_token, const Share (&shares)[SIDE], const float (&same_tokens)[SIDE]
) {
    constexpr int QUADS = ANGLES / 4;
    UNROLLED(round, (CHUNK * QUADS + THREADS - 1) / THREADS) {
        const int i = round * THREADS + threadIdx.x;
        if (CHUNK * QUADS < THREADS && i >= CHUNK * QUADS) break;
        float4 sum = reinterpret_cast<const float4*>(&shares[i / QUADS])[i % QUADS];
        UNROLLED(rank, RANK - 1) {
            const float4 share = reinterpret_cast<const float4*>(&shares[(rank + 1) * CHUNK + i / QUADS])[i % QUADS];
            sum = {sum.x + share.x, sum.y + share.y, sum.z + share.z, sum.w + share.w};
        }
        float4* to = reinterpret_cast<float4*>(x.d_phases + first_token * ANGLES) + i;
        if (BACKWARD) add_to_global(to, sum);
        else *to = sum;
    }
    const int token = THREADS - 1 - threadIdx.x;
    if (token >= CHUNK) return;
    float product = 0, same_token = 0;
    UNROLLED(rank, RANK) {
        product += shares[rank * CHUNK + token].product;
        if (BACKWARD) same_token += same_tokens[rank * CHUNK + token];
    }
    (BACKWARD ? x.k_products : x.q_products)[first_token + token] = product;
    if (BACKWARD) x.same_token[first_token + token] = same_token;
}

// Sums over all of a block's tokens.
struct GainGradients {
    GainSums skip, v_up, z_up, down;

    __device__ void store(const Operands& x, const Parameters& parameters) {
        if (BACKWARD) {
            store_gain_gradient(x, SKIP, skip), store_gain_gradient(x, V_UP, v_up);
        } else {
            UNROLLED(rank, RANK) UNROLLED(m, 2) z_up[rank][m] *= 0.5f * parameters.gain(DOWN, rank, m);
            store_gain_gradient(x, Z_UP, z_up), store_gain_gradient(x, DOWN, down);
        }
    }
};

// One chunk on its way through a scan.
struct Chunk {
    Shared& s;
    const Operands& x;
    const Place& at;
    const int number, next, parity;  // `next` is negative after the block's last chunk
    const bool is_first;

    Tokens mixing;
    Pair reads[2];  // the weight of the state in each of the thread's rows
    Sums o;  // [P, rows]: o, or the gradient of each rank's v

    __device__ void sum_previous() {
        if (!is_first) s.head_sums.sum(x, at, number + (BACKWARD ? 1 : -1), parity ^ 1);
    }

    __device__ void embed_keys(Fragments (&own)[STRIPS]) {
        Pair turns[TURNING_STEPS][4];
        Fragments other[STRIPS];
        s.early_landed.wait(parity);
        load_turns(turns, s.turns[number % 2]);
        s.own_landed.wait(parity);
        embed(own, s.own, s.raw_own(), s.parameters, BACKWARD, turns);
        s.other_landed.wait(parity);
        embed(other, s.other(number), s.raw_other(number), s.parameters, !BACKWARD, turns);
        publish_tiles();
    }

    // Finds o, and leaves the update of the state running.
    __device__ void advance(State& state) {
        const float (&from_state)[CHUNK] = BACKWARD ? s.factors.to_end : s.factors.from_start;
        Sums scores;
        Fragments own[STRIPS], entering[STRIPS], mixed, values, written;
        embed_keys(own);
        UNROLLED(strip, STRIPS) pin(own[strip]);
        begin_products();
        UNROLLED(strip, STRIPS) multiply<false>(scores, own[strip], s.other(number)[strip], strip);
        commit_products();
        if (!GRADIENTS && next >= 0) in_one_thread_of(at.warp == 2, [&] { request_other(s, x, at, next); });
        if (DEFERS) in_one_thread_of(at.warp == STORING, [&] { wait_for_stores(), request_late(s, x, at, number); });
        UNROLLED(strip, STRIPS) {
            round_sums(entering[strip], state.strips[strip]), pin(entering[strip]);
            if (GRADIENTS) store_tile(&s.state()[strip], entering[strip]);
        }
        wait_for_products<0>(), pin(scores);
        begin_products();
        UNROLLED(strip, STRIPS) multiply<false>(o, entering[strip], s.own[strip], strip);
        commit_products();

        weigh_tokens<BACKWARD>(mixing, s.factors);
        UNROLLED(m, 2) reads[m] = pack(of_row(from_state, m), of_row(from_state, m));
        if (BACKWARD) UNROLLED(rank, RANK) UNROLLED(m, 2) {
            const float score = same_token_product(scores, rank, m) * of_row(s.factors.gamma, m);
            if (on_diagonal()) s.same_token[rank][row_of(m)] = score;
        }
        // The skip connection rides on the diagonal.
        mix(mixed, scores, mixing, on_diagonal() ? s.parameters.skip[lane() / 4 % 2] : 0);
        store_tile(&s.mixed.scores, mixed);
        load_values<BACKWARD>(values, &s.values, s.parameters);
        if (GRADIENTS) store_tile<true>(&s.mixed.writers, values);
        wait_for_products<0>(), pin(o);
        weigh_values<BACKWARD>(written, values, s.factors);
        state.decay(s.factors);
        UNROLLED(step, 4) UNROLLED(m, 4) UNROLLED(side, 2) o[cell(step, m, side)] *= of_side(of_columns(from_state, step, m), side);
        if (!GRADIENTS) in_one_thread_of(at.warp == STORING, wait_for_stores);
        publish_tiles();

        pin(o), pin(values), pin(written), state.pin_sums();
        begin_products();
        multiply<false>(o, values, s.mixed.scores, true);
        commit_products();
        state.start_update(written, s.other(number));
        commit_products();
        if (next >= 0) in_one_thread_of(at.warp == 1, [&] { request_early(s, x, at, next); });
        if (!GRADIENTS && next >= 0) in_one_thread_of(at.warp == 2, [&] { request_own(s, x, at, next); });
        wait_for_products<1>(), pin(o);
    }

    // From o to y, to the gradient of o and dz, or to dv.
    __device__ void finish_values(State& state, GainGradients& d_gains) {
        if (RANK == 1) wait_for_products<0>();  // there, the update's operand would not leave enough registers
        s.late_landed.wait(parity);
        if (PASS == OUTPUTS) read_out(&s.readers, o, &s.late, s.parameters, s.of_warps);
        if (PASS == QUERIES) read_out_backward(&s.readers, &s.late, o, d_gains.z_up, d_gains.down, s.parameters, s.of_warps);
        if (PASS == KEYS) spread_backward(&s.readers, &s.late, o, d_gains.v_up, s.parameters);
        wait_for_products<0>(), state.pin_sums();
        publish_tiles();
    }

    __device__ void store_values() {
        in_one_thread_of(at.warp == STORING, [&] {
            if (PASS == OUTPUTS) store_box(x.result, at.tokens(number), &s.readers);
            else if (BACKWARD || GATED) store_box(x.result, at.tokens(number), &s.late);
            if (PASS == QUERIES) store_bytes(x.d_o + at.lane * x.chunks + number, &s.readers, sizeof(s.readers));
        });
        if (!GRADIENTS && next >= 0) in_one_thread_of(at.warp == 3, [&] { request_late(s, x, at, next); });
    }

    // The last strip goes first, since only the first one must wait for the place of the shares.
    __device__ void find_key_gradient(GainGradients& d_gains) {
        constexpr int LAST = STRIPS - 1;
        Sums d_scores, gradient[STRIPS];
        Fragments readers, mixed, own;
        begin_products();
        multiply<false>(d_scores, s.readers, s.mixed.writers, false);
        commit_products();
        // Rounded just as the other pass rounds what it writes, so that more of their errors cancel.
        load_tile(readers, &s.readers);
        UNROLLED(step, 4) UNROLLED(m, 4) readers[step][m] = times(readers[step][m], reads[m % 2]);
        pin(readers);
        store_values();

        wait_for_products<0>(), pin(d_scores);
        if (BACKWARD && on_diagonal()) UNROLLED(m, 2) {
            float same_token = 0;
            UNROLLED(rank, RANK) {
                const float product = same_token_product(d_scores, rank, m);
                same_token += product * s.same_token[rank][row_of(m)];
                if (rank == warp() / TOKEN_STEPS) d_gains.skip[0][m] += product;
            }
            s.same_token[0][row_of(m)] = same_token;
        }
        mix(mixed, d_scores, mixing, 0), pin(mixed);
        begin_products();
        multiply<true>(gradient[LAST], readers, s.state()[LAST], false);
        multiply<true>(gradient[LAST], mixed, s.other(number)[LAST], true);
        commit_products();

        const long long of_lane = at.lane * x.chunks + number;
        float products[4] = {};
        const auto store_strip = [&](int strip) {
            pin(gradient[strip]);
            if (strip == LAST) s.head_sums.wait_for_room();
            uint4* to = x.per_head + of_lane * (4 * STRIPS * THREADS);
            store_key_gradient(to, s, products, gradient[strip], own, strip, s.turns[number % 2]);
        };
        if constexpr (STRIPS > 1) {
            multiply<true>(gradient[0], readers, s.state()[0], false);
            multiply<true>(gradient[0], mixed, s.other(number)[0], true);
            commit_products();
        }
        __syncthreads();  // all warps are done with `mixed`
        if (next >= 0) in_one_thread_of(at.warp == 1, [&] { request_own(s, x, at, next); });
        if (STRIPS == 1 && next >= 0) in_one_thread_of(at.warp == 2, [&] { request_other(s, x, at, next); });
        if constexpr (STRIPS > 1) {
            load_tile(own, &s.own[LAST]);
            wait_for_products<(TURNING > SIDE ? 0 : 1)>();
            if (TURNING > SIDE) __syncthreads();
            store_strip(LAST);
        }
        load_tile(own, &s.own[0]);
        wait_for_products<0>();
        __syncthreads();
        if (STRIPS > 1 && next >= 0) in_one_thread_of(at.warp == 2, [&] { request_other(s, x, at, next); });
        if (!DEFERS && next >= 0) in_one_thread_of(at.warp == STORING, [&] { wait_for_stores(), request_late(s, x, at, next); });
        store_strip(0);
        UNROLLED(m, 2) {
            const float product = sum_of_row(products[m] + products[m + 2]);
            if (lane() % 4 == 0) s.shares()[row_of(m)].product = product;
        }
        __syncthreads();
        store_shares(x, of_lane * CHUNK, s.shares(), s.same_token[0]);
    }
};

// `mamba3_walk_segments` has kept the states up to the last block of a row, which adds the rest. QUERIES finds all.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
#if CLUSTER > 1
__cluster_dims__(CLUSTER, 1, 1)
#endif
mamba3_scan(const __grid_constant__ Operands x) {
    Shared& s = dynamic_shared<Shared>();
    const Place at(x);
    const int first = at.first_segment * SEGMENT_CHUNKS, last = min(at.end_segment * SEGMENT_CHUNKS, x.chunks) - 1;
    const bool starts_scan = PASS != QUERIES && at.part == (BACKWARD ? x.parts - 1 : 0);
    const bool ends_scan = PASS != QUERIES && at.part == (BACKWARD ? 0 : x.parts - 1);
    int chunk = BACKWARD ? last : first;
    in_one_thread_of(at.warp == 0, [&] {
        s.early_landed.expect_arrivals(1), s.own_landed.expect_arrivals(1);
        s.other_landed.expect_arrivals(1), s.late_landed.expect_arrivals(1);
        publish_barriers();
        request_early(s, x, at, chunk), request_own(s, x, at, chunk), request_other(s, x, at, chunk);
        if (!DEFERS) request_late(s, x, at, chunk);
    });
    State state = {};
    Pair* first_edge = State::kept(x, BACKWARD, at.lane, BACKWARD ? at.end_segment : at.first_segment);
    if (!starts_scan) state.load(first_edge);
    if (starts_scan && x.initial) state.load_carry(x.initial + at.lane * STATE_CELLS);
    if (starts_scan) state.store(first_edge);
    s.parameters.fill(x, at);
    GainGradients d_gains = {};
    s.head_sums.open(at);
    __syncthreads();

    for (int parity = 0; chunk >= 0; parity ^= 1) {
        const int segment = chunk / SEGMENT_CHUNKS, next = chunk == (BACKWARD ? first : last) ? -1 : chunk + (BACKWARD ? -1 : 1);
        const bool opens_segment = chunk % SEGMENT_CHUNKS == 0, closes_segment = (chunk + 1) % SEGMENT_CHUNKS == 0 || chunk == last;
        if (BACKWARD && closes_segment) state.turn<false>(x, at, segment);
        Chunk work = {s, x, at, chunk, next, parity, chunk == (BACKWARD ? last : first)};
        work.advance(state);
        work.sum_previous();
        work.finish_values(state, d_gains);
        if (GRADIENTS) work.find_key_gradient(d_gains);
        else work.store_values();
        if (!BACKWARD && closes_segment) state.turn<true>(x, at, segment);
        if (ends_scan && (BACKWARD ? opens_segment : closes_segment))
            state.store(State::kept(x, BACKWARD, at.lane, segment + !BACKWARD));
        chunk = next;
    }
    s.head_sums.sum(x, at, BACKWARD ? first : last, (last - first) % 2), s.head_sums.close(x, at);
    if (ends_scan) state.store_carry(x.final + at.lane * STATE_CELLS);
    if (GRADIENTS) d_gains.store(x, s.parameters);
    in_one_thread_of(at.warp == STORING, wait_for_stores);
}
