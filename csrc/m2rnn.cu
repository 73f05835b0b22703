// M2RNN, forward and backward. Macros: KEY_DIM and VALUE_DIM (multiples of 16), FP32, CLIP_TOTAL, SHARED_TAPE.
//
//   z = tanh(h W + k vᵀ)      h ← f h + (1 − f) z      y = hᵀ q
//
// Block (x, y) runs head y of the batch's row x. The state's rows evolve independently, so each warp
// keeps 16 of them in registers, in fp32, from the first token to the last.
//
// Tokens come in chunks of 8, the short side of an mma. A chunk's q, k and v are each one operand,
// and a token takes its turn by masking the others to zero. Its result then lands in its own column
// of an accumulator, so no sum over a warp's lanes is left to do.
//
// A name that ends in _t is a transpose.
#include "m2rnn_tape.cuh"

template <int HEIGHT>
inline auto load_matrix(const float* matrices, Index index) {
  const float* matrix = matrices + index * HEIGHT * VALUE_DIM;
  return gather<HEIGHT, VALUE_DIM>([&](int row, int column) {
    return float2{matrix[row * VALUE_DIM + column], matrix[row * VALUE_DIM + column + 1]};
  });
}

// Null stands for zeros.
inline State load_state(const float* states) { return states ? load_matrix<ROWS>(states, tile_index()) : State{}; }

template <int HEIGHT>
inline void store_matrix(float* matrices, Index index, const Tile<float2, HEIGHT, VALUE_DIM>& tile) {
  for_each(tile, [&](int row, int column, float2 x) {
    *reinterpret_cast<float2*>(matrices + (index * HEIGHT + row) * VALUE_DIM + column) = x;
  });
}

// W − I. Training starts from W = I, where the state forgets nothing, and rounding errors would pile up
// just as long. As h + h (W − I), the identity's share of the product stays in fp32.
inline Weight load_weight_less_identity(const Problem& problem) {
  const auto identity = gather<VALUE_DIM, VALUE_DIM>(
      [](int row, int column) { return float2{float(row == column), float(row == column + 1)}; });
  const auto weight = load_matrix<VALUE_DIM>(problem.weight, blockIdx.y);
  return map([](float2 w, float2 i) { return to_pair(w - i); }, weight, identity);
}

// z for token t, from the state in both precisions.
inline State candidate(State h, const Operand& rounded, const Weight& weight_t,
                       const Tile<Pair, ROWS, CHUNK>& k_t, const Tile<Pair, VALUE_DIM, CHUNK>& v_t, int t) {
  add_product(h, k_t, only_column(t, v_t));
  add_product(h, rounded, weight_t);
  return map([](float2 x) { return tanh(x); }, h);
}

// In this form it shares h − z with the backward pass's tape.
inline State blend(float update, const State& h, const State& z) {
  return map([=](float2 h, float2 z) { return h - update * (h - z); }, h, z);
}

// Sums over the state's rows end here, since each warp has only 16 of them. Chunks alternate between two
// of these, so one barrier a chunk will do.
struct alignas(16) PartialSums {
  // The last four columns are terms of df. They also spread a warp's stores over all banks.
  float of[WARPS][CHUNK][VALUE_DIM + 4];

  void put(const Results<VALUE_DIM>& results) {
    for_each(results, [&](int value, int t, float2 x) {
      of[warp()][t][value] = x.x;
      of[warp()][t + 1][value] = x.y;
    });
  }

  float total(int t, int column) const {
    float sum = of[0][t][column];
#pragma unroll
    for (int other = 1; other < WARPS; ++other) sum += of[other][t][column];
    return sum;
  }

  void store(const Sequence<Scalar>& out, int chunk, int tokens) const {
#pragma unroll
    for (int first = 0; first < CHUNK * VALUE_DIM; first += THREADS) {
      const int t = (first + threadIdx.x) / VALUE_DIM, value = (first + threadIdx.x) % VALUE_DIM;
      if (t < tokens) out.at(chunk * CHUNK + t)[value] = to_scalar(total(t, value));
    }
  }
};

template <class Layout>
inline Results<VALUE_DIM> forward_chunk(State& h, const Weight& weight_t, const Chunk& in, Layout layout) {
  const auto k_t = transpose(in.k);
  const auto v_t = transpose(in.v);
  Results<VALUE_DIM> y = {};
#pragma unroll
  for (int t = 0; t < CHUNK; ++t) {
    if (!layout.has(t)) continue;
    if (layout.starts_document(t)) h = {};
    h = blend(in.update(t), h, candidate(h, to_operand(h), weight_t, k_t, v_t, t));
    add_product(y, transpose(to_operand(h)), only_row(t, in.q));
  }
  return y;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    m2rnn_forward(const Problem problem, const float* initial_state, const View<Scalar> y,
                  float* final_state) {
  __shared__ PartialSums sums[2];
  const Reader reader(problem);
  const auto out = y.sequence();
  const Weight weight_t = transpose(load_weight_less_identity(problem));
  State h = load_state(initial_state);
  Chunk next = reader.load(0);
  for (int chunk = 0; chunk < problem.chunks(); ++chunk) {
    const Chunk in = next;
    const Layout layout(in, reader.length - chunk * CHUNK);
    next = reader.load(chunk + 1);
    if (problem.checkpoints) *reader.checkpoints.at(chunk) = {to_operand(h)};
    sums[chunk % 2].put(
        specialize(layout, [&](auto layout) { return forward_chunk(h, weight_t, in, layout); }));
    __syncthreads();
    sums[chunk % 2].store(out, chunk, layout.tokens);
  }
  store_matrix(final_state, tile_index(), h);
}

struct BackwardChunk : Chunk {
  Tokens<VALUE_DIM> dy;
  Checkpoint checkpoint;
};

// Runs the chunk again from its checkpoint. dq needs only the states, so it is returned from here.
template <class Layout>
inline Results<ROWS> record(Tape& tape, const Weight& weight_t, const BackwardChunk& in, Layout layout) {
  Results<ROWS> dq = {};
  const auto k_t = transpose(in.k);
  const auto v_t = transpose(in.v);
  State h = map([](Pair p) { return to_floats(p); }, in.checkpoint.h);
#pragma unroll
  for (int t = 0; t < CHUNK; ++t) {
    if (!layout.has(t)) continue;
    if (layout.starts_document(t)) h = {};
    const float update = in.update(t);
    const Operand rounded = to_operand(h);
    const State z = candidate(h, rounded, weight_t, k_t, v_t, t);
    const auto gap = map([](float2 h, float2 z) { return to_pair(h - z); }, h, z);
    const auto slope = map([=](float2 z) { return float2{update, update} - update * z * z; }, z);
    tape.h.put(t, rounded), tape.gap.put(t, gap), tape.slope.put(t, slope);
    h = blend(update, h, z);
    add_product(dq, to_operand(h), only_row(t, in.dy));
  }
  return dq;
}

// What the backward pass carries from chunk to chunk.
struct Carry {
  State e;  // the gradient that reaches the state from later tokens
  Tile<float2, VALUE_DIM, VALUE_DIM> grad_weight_t;
};

using ForgetTerms = Tile<Pair, 8, 8 * CHUNK>;  // block t sums to token t's df

struct ChunkGradients {
  Results<ROWS> k;
  Results<VALUE_DIM> v;
  ForgetTerms f;
};

template <class Layout>
inline ChunkGradients rewind(Carry& carry, const Tape& tape, const Weight& weight, const BackwardChunk& in,
                             Layout layout, float clip) {
  ChunkGradients grad = {};
  const auto q_t = transpose(in.q);
  const auto dy_t = transpose(in.dy);
  const auto clipped = [=](float2 x) { return float2{ptx::clamp(x.x, clip), ptx::clamp(x.y, clip)}; };
#pragma unroll
  for (int t = CHUNK - 1; t >= 0; --t) {
    if (!layout.has(t)) continue;
    const float f = in.forget(t);
    State g = CLIP_TOTAL ? carry.e : map(clipped, carry.e);
    add_product(g, q_t, only_column(t, dy_t));
    if (CLIP_TOTAL) g = map(clipped, g);

    const State exact_p = map([](float2 g, float2 slope) { return g * slope; }, g, tape.slope.get(t));
    const Operand p = to_operand(exact_p);
    carry.e = map([&](float2 g, float2 p) { return f * g + p; }, g, exact_p);
    add_product(carry.e, p, weight);
    if (layout.starts_document(t)) carry.e = {};

    const auto p_t = transpose(p);
    add_product(grad.k, p, only_row(t, in.v));
    grad.f.block[0][t] = partial_dot(to_operand(g), tape.gap.get(t));
    add_product(grad.v, p_t, only_row(t, in.k));
    add_product(carry.grad_weight_t, p_t, tape.h.get(t));
  }
  return grad;
}

// Heads that share a q or a k add to one gradient, which is laid out as the accumulators are: it is
// [batch, chunks, heads, K, CHUNK], and the view's "tokens" are chunks.
inline void add_key_gradient(float* tile, const Results<ROWS>& results) {
  for_each(results, [&](int row, int t, float2 x) { ptx::atomic_add((float2*)(tile + row * CHUNK + t), x); });
}

inline void put_forget_gradient(PartialSums& sums, const ForgetTerms& terms) {
  const auto own_block =
      gather<16, 8 * CHUNK>([](int t, int column) { return column / 8 == t ? to_pair({1, 1}) : Pair{}; });
  Tile<float2, 16, 8> row_sums = {};
  add_product(row_sums, own_block, terms);
  const float2 pair = row_sums.block[0][0];
  sums.of[warp()][lane_row()][VALUE_DIM + threadIdx.x % 4] = pair.x + pair.y;
}

inline void store_forget_gradient(const PartialSums& sums, const Sequence<float>& out, int chunk,
                                  int tokens) {
  const int t = threadIdx.x;
  if (t >= tokens) return;
  float total = 0;
#pragma unroll
  for (int term = 0; term < 4; ++term) total += sums.total(t, VALUE_DIM + term);
  *out.at(chunk * CHUNK + t) = total;
}

struct Gradients {
  View<float> q, k;
  View<Scalar> v;
  View<float> f;
  float* weight;  // [batch, WARPS, heads, V, V], for the caller to sum
  float* initial_state;
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    m2rnn_backward(const Problem problem, const View<const Scalar> grad_y, const float* grad_final_state,
                   const Gradients out, float clip) {
  __shared__ PartialSums sums[2];
  const Reader reader(problem);
  const auto dy = grad_y.sequence(lane_column());
  const auto dq = out.q.sequence(warp() * ROWS * CHUNK), dk = out.k.sequence(warp() * ROWS * CHUNK);
  const auto dv = out.v.sequence();
  const auto df = out.f.sequence();
  const auto load = [&](int chunk) {
    const auto dy_tokens = load_tokens<VALUE_DIM>(dy, lane_token(chunk, reader.length));
    return BackwardChunk{reader.load(chunk), dy_tokens, *reader.checkpoints.at(chunk)};
  };

  const Weight weight = load_weight_less_identity(problem), weight_t = transpose(weight);
  Carry carry = {load_state(grad_final_state), {}};
  BackwardChunk next = load(problem.chunks() - 1);
  for (int chunk = problem.chunks() - 1; chunk >= 0; --chunk) {
    const BackwardChunk in = next;
    const Layout layout(in, reader.length - chunk * CHUNK);
    Tape tape = {};
    const auto grad_q = specialize(layout, [&](auto layout) { return record(tape, weight_t, in, layout); });
    tape.h.finish();
    add_key_gradient(dq.at(chunk), grad_q);
    next = load(max(chunk - 1, 0));
    const auto grad =
        specialize(layout, [&](auto layout) { return rewind(carry, tape, weight, in, layout, clip); });
    PartialSums& partial = sums[chunk % 2];
    partial.put(grad.v);
    put_forget_gradient(partial, grad.f);
    add_key_gradient(dk.at(chunk), grad.k);
    __syncthreads();
    partial.store(dv, chunk, layout.tokens);
    store_forget_gradient(partial, df, chunk, layout.tokens);
  }
  float* grad_weight = out.weight + ((Index(blockIdx.x) * WARPS + warp()) * gridDim.y + blockIdx.y) * VALUE_DIM * VALUE_DIM;
  for_each(carry.grad_weight_t, [&](int row, int column, float2 x) {
    grad_weight[column * VALUE_DIM + row] = x.x, grad_weight[(column + 1) * VALUE_DIM + row] = x.y;
  });
  store_matrix(out.initial_state, tile_index(), carry.e);
}
