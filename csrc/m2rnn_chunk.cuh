// How a warp of m2rnn.cu finds its inputs, and loads them a chunk of tokens at a time.
#pragma once
#include "m2rnn_tile.cuh"

constexpr int CHUNK = 8;
constexpr int ROWS = 16;
constexpr int WARPS = KEY_DIM / ROWS;
constexpr int THREADS = 32 * WARPS;

using State = Tile<float2, ROWS, VALUE_DIM>;
using Operand = Tile<Pair, ROWS, VALUE_DIM>;
using Weight = Tile<Pair, VALUE_DIM, VALUE_DIM>;
template <int WIDTH>
using Tokens = Tile<Pair, CHUNK, WIDTH>;
template <int WIDTH>
using Results = Tile<float2, WIDTH, CHUNK>;
struct alignas(16) Checkpoint {
  Operand h;
};

// One head's tokens in one row of the batch.
template <class T>
struct Sequence {
  T* first;
  unsigned stride;  // in bytes, which makes an address one widening multiply-add

  T* at(unsigned token) const { return (T*)((char*)first + (unsigned long long)token * stride); }
};

// A [batch, length, heads, ...] tensor. Each of its heads serves `sharing` of the state's.
template <class T>
struct View {
  T* data;
  Index batch_stride;
  unsigned token_bytes;
  Index head_stride, sharing;

  Sequence<T> sequence(int offset = 0) const {
    const Index head = blockIdx.y / unsigned(sharing);
    return {data + blockIdx.x * batch_stride + head * head_stride + offset, token_bytes};
  }
};

struct Problem {
  View<const Scalar> q, k, v;
  View<const float> f;
  View<const int> doc_ids;  // with zero strides for one document a row
  const float* weight;
  Checkpoint* checkpoints;  // the state before each chunk; null when no backward pass follows
  Index length;

  int chunks() const { return (length + CHUNK - 1) / CHUNK; }
};

inline int warp() { return threadIdx.x / 32; }

// This warp's place among the 16-row tiles of a [batch, heads, K, V] tensor.
inline Index tile_index() { return (Index(blockIdx.x) * gridDim.y + blockIdx.y) * WARPS + warp(); }

// The token that this lane loads. Past the row's end it is the last one again, which no step uses.
inline int lane_token(int chunk, int length) { return min(chunk * CHUNK + lane_row(), length - 1); }

// `sequence` starts at this lane's column.
template <int WIDTH>
inline Tokens<WIDTH> load_tokens(const Sequence<const Scalar>& sequence, int token) {
  return tile_of<CHUNK, WIDTH>([&](int, int j) { return load_pair(sequence.at(token) + 8 * j); });
}

struct Chunk {
  Tokens<ROWS> q, k;
  Tokens<VALUE_DIM> v;
  float f;  // like the ids, of this lane's token
  int doc_id, previous_doc_id;

  float forget(int t) const { return __shfl_sync(ALL_LANES, f, 4 * t); }
  float update(int t) const { return __shfl_sync(ALL_LANES, 1 - f, 4 * t); }
};

// Which of a chunk's tokens exist, and which start a document.
struct Layout {
  int tokens;
  unsigned starts;

  Layout(const Chunk& in, int tokens_left)
      : tokens(min(tokens_left, CHUNK)), starts(__ballot_sync(ALL_LANES, in.doc_id != in.previous_doc_id)) {}

  bool has(int t) const { return t < tokens; }
  bool starts_document(int t) const { return starts >> 4 * t & 1; }
};

struct RegularLayout {
  bool has(int) const { return true; }
  bool starts_document(int) const { return false; }
};

// Nearly all chunks are whole and start no document, and get a copy of `body` that checks for neither.
// fp32, which is for checking results and slow to compile, does without.
template <class Body>
inline auto specialize(Layout layout, Body body) {
  return !FP32 && layout.tokens == CHUNK && !layout.starts ? body(RegularLayout{}) : body(layout);
}

struct Reader {
  Sequence<const Scalar> q, k, v;
  Sequence<const float> f;
  Sequence<const int> doc_ids;
  Sequence<Checkpoint> checkpoints;  // by chunk
  int length;

  Reader(const Problem& problem)
      : q(problem.q.sequence(warp() * ROWS + lane_column())),
        k(problem.k.sequence(warp() * ROWS + lane_column())),
        v(problem.v.sequence(lane_column())),
        f(problem.f.sequence()),
        doc_ids(problem.doc_ids.sequence()),
        checkpoints{problem.checkpoints + tile_index() * problem.chunks() * 32 + threadIdx.x % 32,
                    32 * sizeof(Checkpoint)},
        length(problem.length) {}

  Chunk load(int chunk) const {
    const int token = lane_token(chunk, length);
    const int id = __ldg(doc_ids.at(token)), previous_id = __ldg(doc_ids.at(max(token - 1, 0)));
    const auto values = load_tokens<VALUE_DIM>(v, token);
    return {load_tokens<ROWS>(q, token),
            load_tokens<ROWS>(k, token),
            values,
            __ldg(f.at(token)),
            id,
            previous_id};
  }
};
