// The M2RNN layer's depthwise causal convolution and SiLU. Macros: TAPS, RUN, VECTOR, FP32.
//
// A thread slides a window over RUN tokens of its channels, so it loads each input once for all taps.
// It asks for the next GROUP tokens before it works on the present ones.
#include "m2rnn_rows.cuh"

constexpr int REACH = TAPS - 1, GROUP = 4;

struct Problem {
  Rows x;
  const int* doc_ids;   // null for one document a row
  const float* weight;  // [channels, TAPS]
  const float* bias;
  Index batch, length, channels;
};

// A thread's share.
struct Run {
  Index number;  // among the runs of all rows
  int batch, first, end, channel;

  Run(const Problem& problem) {
    const int length = problem.length, runs = (length + RUN - 1) / RUN, vectors = problem.channels / VECTOR;
    const Index thread = Index(blockIdx.x) * blockDim.x + threadIdx.x;
    number = thread / vectors, channel = thread % vectors * VECTOR;
    batch = number / runs, first = number % runs * RUN, end = min(first + RUN, length);
  }
};

// Reads a token after another, and zeros once `left` of them are read.
template <class T>
struct Reader {
  const char* next;
  Index stride;
  int left;
  T ahead[GROUP], group[GROUP];

  Reader(const void* first, Index stride, int tokens) : next((const char*)first), stride(stride), left(tokens) {
    request();
  }

  Reader(const Rows& rows, const Run& run, int tokens)
      : Reader(rows.at(run.batch, run.first, run.channel), rows.token_stride * sizeof(Scalar), tokens) {}

  void request() {
#pragma unroll
    for (int i = 0; i < GROUP; ++i, next += stride) ahead[i] = i < left ? *(const T*)next : T{};
    left -= GROUP;
  }

  void advance() {
#pragma unroll
    for (int i = 0; i < GROUP; ++i) group[i] = ahead[i];
    request();
  }
};

struct Window {
  Reader<Stored> inputs;
  Reader<int> ids;
  Floats weight[TAPS], x[TAPS] = {};  // by how far back they look
  Floats bias;
  int id = 0, earlier = -1;  // the present token's document, and how many of its tokens came before

  Window(const Problem& problem, const Run& run, int tokens)
      : inputs(problem.x, run, tokens),
        ids(problem.doc_ids + run.batch * problem.length + run.first, sizeof(int), problem.doc_ids ? tokens : 0),
        bias(Floats::load(problem.bias + run.channel)) {
#pragma unroll
    for (int back = REACH; back >= 0; --back) {
      weight[back] = Floats::load(problem.weight + run.channel * TAPS + REACH - back, TAPS);
      const int token = max(run.first - back, 0);
      if (back == 0) break;
      slide(problem.x.load(run.batch, token, run.channel),
            problem.doc_ids ? problem.doc_ids[run.batch * problem.length + token] : 0);
      if (back > run.first) earlier = -1;
    }
  }

  void advance() { inputs.advance(), ids.advance(); }

  void slide(Stored input, int document) {
#pragma unroll
    for (int back = REACH; back > 0; --back) x[back] = x[back - 1];
    x[0] = input.widen();
    earlier = document == id ? earlier + 1 : 0, id = document;
  }

  // Moves on to token i of the group.
  Floats convolve(int i) {
    slide(inputs.group[i], ids.group[i]);
    Floats total = bias;
#pragma unroll
    for (int back = 0; back < TAPS; ++back) {
      if (reaches(back)) total = total + weight[back] * x[back];
    }
    return total;
  }

  bool reaches(int back) const { return back == 0 || back <= earlier; }
};

extern "C" __global__ void conv_forward(const Problem problem, const Rows y) {
  const Run run(problem);
  if (run.batch >= problem.batch) return;
  Window window(problem, run, run.end - run.first);
  Scalar* out = y.at(run.batch, run.first, run.channel);
#pragma unroll 1
  for (int t = run.first; t < run.end; t += GROUP) {
    window.advance();
#pragma unroll
    for (int i = 0; i < GROUP; ++i, out += y.token_stride) {
      const Floats result = silu(window.convolve(i));
      if (t + i < run.end) store(out, result);
    }
  }
}

// What the channels from `first` on get by a second path: rows ⊙ gain.
struct Skip {
  Rows rows;
  const float* gain;
  Index first;
};

// An input's gradient also comes from the REACH tokens after it, so a thread goes that far past its run.
// `sums` is [runs, TAPS + 1, channels]: each run's share of the weight's gradient, and then the bias's.
extern "C" __global__ void conv_backward(const Problem problem, const Rows grad_y, const Rows grad_x,
                                         const Skip skip, float* sums) {
  const Run run(problem);
  if (run.batch >= problem.batch) return;
  const int tokens = min(run.end + REACH, int(problem.length)) - run.first;
  Run skipped = run;
  skipped.channel -= skip.first;
  const bool skips = skipped.channel >= 0;
  Reader<Stored> dy(grad_y, run, tokens), second(skip.rows, skipped, skips ? tokens : 0);
  Window window(problem, run, tokens);
  const Floats gain = skips ? Floats::load(skip.gain + skipped.channel) : Floats{};

  Floats dx[TAPS] = {}, dweight[TAPS] = {}, dbias = {};
  Scalar* out = grad_x.at(run.batch, run.first - REACH, run.channel);
#pragma unroll 1
  for (int t = run.first; t < run.end + REACH; t += GROUP) {
    window.advance(), dy.advance(), second.advance();
#pragma unroll
    for (int i = 0; i < GROUP; ++i, out += grad_x.token_stride) {
      const Floats slope = silu_slope(window.convolve(i));
      const Floats grad = (dy.group[i].widen() + gain * second.group[i].widen()) * slope;
      const Floats own = t + i < run.end ? grad : Floats{};
      dbias = dbias + own;
#pragma unroll
      for (int back = REACH; back >= 0; --back) {
        dx[back] = back ? dx[max(back - 1, 0)] : Floats{};
        if (!window.reaches(back)) continue;
        dweight[back] = dweight[back] + own * window.x[back];
        dx[back] = dx[back] + grad * window.weight[back];
      }
      if (t + i - REACH >= run.first && t + i - REACH < run.end) store(out, dx[REACH]);
    }
  }
  float* own = sums + run.number * (TAPS + 1) * problem.channels + run.channel;
#pragma unroll
  for (int tap = 0; tap < TAPS; ++tap) store(own + tap * problem.channels, dweight[REACH - tap]);
  store(own + TAPS * problem.channels, dbias);
}
