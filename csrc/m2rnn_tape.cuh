// What the backward pass of m2rnn.cu keeps of each token of a chunk. Macros: SHARED_TAPE.
//
// It fills half of a thread's registers, so that a multiprocessor has room for 8 warps. With a part of it in
// shared memory there is room for 12. That takes sm_90, bf16 and V = 16.
#pragma once
#include "m2rnn_chunk.cuh"

constexpr int RESIDENT_BLOCKS = SHARED_TAPE ? 12 / WARPS : 1;

template <class T>
struct InRegisters {
  T kept[CHUNK];

  void put(int t, const T& x) { kept[t] = x; }
  T get(int t) const { return kept[t]; }
};

#if SHARED_TAPE

struct Gaps {
  struct alignas(16) Aligned : Operand {};

  static Aligned& own(int t) {
    __shared__ Aligned kept[CHUNK][THREADS];
    return kept[t][threadIdx.x];
  }

  void put(int t, const Operand& x) { own(t) = {x}; }
  Operand get(int t) const { return Aligned(own(t)); }
};

// Each warp has rows of its own, and reads them back transposed for free.
struct Transposing {
  static uint4* row(int t) {
    __shared__ uint4 kept[CHUNK][THREADS];
    return kept[t] + threadIdx.x;
  }

  void put(int t, const Operand& x) {
    ptx::store_matrices(row(t), {x.block[0][0].bits, x.block[1][0].bits, x.block[0][1].bits, x.block[1][1].bits});
  }

  Operand get(int t) const {
    const uint4 x = ptx::load_transposed_matrices(row(t));
    return {{{{x.x}, {x.y}}, {{x.z}, {x.w}}}};
  }

  // A lane reads rows that others wrote.
  void finish() const { __syncwarp(); }
};

#else

struct Transposing : InRegisters<Tile<Pair, VALUE_DIM, ROWS>> {
  void put(int t, const Operand& x) { kept[t] = transpose(x); }
  void finish() const {}
};

using Gaps = InRegisters<Operand>;

#endif

struct Tape {
  Transposing h;             // the state before the token
  Gaps gap;                  // ∂h/∂f = h − z
  InRegisters<State> slope;  // ∂h/∂(h W) = (1 − f)(1 − z²)
};
