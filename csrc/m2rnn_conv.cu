// The M2RNN layer's depthwise causal convolution and SiLU. Macros: TAPS, RUN, VECTOR, FP32.
//
// A thread takes its channels through RUN tokens, so it loads each input once for all taps.
#include "m2rnn_rows.cuh"

constexpr int REACH = TAPS - 1;

struct Problem {
  Rows x;
  const int* doc_ids;   // null for one document a row
  const float* weight;  // [channels, TAPS]
  const float* bias;
  Index batch, length, channels;
};

// A thread's share: TOKENS tokens from `first` on, with the inputs that they reach back to.
template <int TOKENS>
struct Window {
  Index run;  // among the runs of all rows
  int batch, first, channel;
  Floats weight[TAPS];  // by how far back they look
  Floats bias;
  Stored<Scalar> x[REACH + TOKENS];
  bool continues[REACH + TOKENS];  // the document of the token before

  // False for the last block's spare threads.
  bool load(const Problem& problem) {
    const int length = problem.length, runs = (length + RUN - 1) / RUN, vectors = problem.channels / VECTOR;
    const Index thread = Index(blockIdx.x) * blockDim.x + threadIdx.x;
    run = thread / vectors, channel = thread % vectors * VECTOR;
    batch = run / runs, first = run % runs * RUN;
    if (batch >= problem.batch) return false;
    bias = Floats::load(problem.bias + channel);
#pragma unroll
    for (int back = 0; back < TAPS; ++back) {
      weight[back] = Floats::load(problem.weight + channel * TAPS + REACH - back, TAPS);
    }
    int previous_id = 0;
#pragma unroll
    for (int i = 0; i < REACH + TOKENS; ++i) {
      const int token = min(max(first - REACH + i, 0), length - 1);
      const int id = problem.doc_ids ? __ldg(problem.doc_ids + batch * problem.length + token) : 0;
      x[i] = problem.x.load(batch, token, channel);
      continues[i] = token > 0 && id == previous_id;
      previous_id = id;
    }
    return true;
  }

  // Whether the input `back` tokens before token t is in t's document.
  bool reaches(int t, int back) const {
    bool same = true;
#pragma unroll
    for (int i = 0; i < REACH; ++i) same &= i >= back || continues[REACH + t - i];
    return same;
  }

  Floats input(int t, int back) const { return x[REACH + t - back].widen(); }

  Floats convolve(int t) const {
    Floats total = bias;
#pragma unroll
    for (int back = 0; back < TAPS; ++back) {
      if (reaches(t, back)) total = total + weight[back] * input(t, back);
    }
    return total;
  }
};

extern "C" __global__ void conv_forward(const Problem problem, const Rows y) {
  Window<RUN> in;
  if (!in.load(problem)) return;
#pragma unroll
  for (int t = 0; t < RUN; ++t) {
    if (in.first + t < problem.length) store(y.at(in.batch, in.first + t, in.channel), silu(in.convolve(t)));
  }
}

// An input's gradient also comes from the REACH tokens after it, so a thread goes that far past its run.
// `sums` is [runs, TAPS + 1, channels]: each run's share of the weight's gradient, and then the bias's.
extern "C" __global__ void conv_backward(const Problem problem, const Rows grad_y, const Rows grad_x,
                                         float* sums) {
  Window<RUN + REACH> in;
  if (!in.load(problem)) return;
  const int tokens = problem.length - in.first;
  Stored<Scalar> dy[RUN + REACH];
#pragma unroll
  for (int t = 0; t < RUN + REACH; ++t)
    dy[t] = grad_y.load(in.batch, in.first + min(t, tokens - 1), in.channel);

  Floats dx[RUN] = {}, dweight[TAPS] = {}, dbias = {};
#pragma unroll
  for (int t = 0; t < RUN + REACH; ++t) {
    const Floats grad = t < tokens ? dy[t].widen() * silu_slope(in.convolve(t)) : Floats{};
    if (t < RUN) dbias = dbias + grad;
#pragma unroll
    for (int back = 0; back < TAPS; ++back) {
      if (!in.reaches(t, back)) continue;
      if (t < RUN) dweight[back] = dweight[back] + grad * in.input(t, back);
      if (back <= t && t - back < RUN) dx[t - back] = dx[t - back] + grad * in.weight[back];
    }
    const int done = t - REACH;
    if (done >= 0 && done < tokens) store(grad_x.at(in.batch, in.first + done, in.channel), dx[done]);
  }
  float* own = sums + in.run * (TAPS + 1) * problem.channels + in.channel;
#pragma unroll
  for (int tap = 0; tap < TAPS; ++tap) store(own + tap * problem.channels, dweight[REACH - tap]);
  store(own + TAPS * problem.channels, dbias);
}
