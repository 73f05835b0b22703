// The M2RNN layer's forget gate, f = exp(−A softplus(x + bias)). Macros: RUN, FP32.
//
// A thread takes one head through RUN tokens.
#define VECTOR 1
#include "m2rnn_rows.cuh"

struct Problem {
  Rows x;
  const float *log_a, *bias;
  Index batch, length, heads;
};

struct Share {
  Index run;  // among the runs of all rows
  int batch, first, head, tokens;
  float a, x[RUN];

  // False for the last block's spare threads.
  bool load(const Problem& problem) {
    const int length = problem.length, runs = (length + RUN - 1) / RUN;
    const Index thread = Index(blockIdx.x) * blockDim.x + threadIdx.x;
    run = thread / problem.heads, head = thread % problem.heads;
    batch = run / runs, first = run % runs * RUN, tokens = min(length - first, RUN);
    if (batch >= problem.batch) return false;
    a = expf(problem.log_a[head]);
#pragma unroll
    for (int t = 0; t < RUN; ++t) x[t] = to_float(*problem.x.at(batch, token(t), head)) + problem.bias[head];
    return true;
  }

  int token(int t) const { return first + min(t, tokens - 1); }
  Index place(const Problem& problem, int t) const { return (batch * problem.length + token(t)) * problem.heads + head; }
  float log_f(int t) const { return -a * (x[t] > 20 ? x[t] : log1pf(expf(x[t]))); }
};

extern "C" __global__ void decay_forward(const Problem problem, float* f) {
  Share in;
  if (!in.load(problem)) return;
#pragma unroll
  for (int t = 0; t < RUN; ++t) {
    if (t < in.tokens) f[in.place(problem, t)] = expf(in.log_f(t));
  }
}

// `sums` is [runs, 2, heads]: each run's share of the gradients of log A and the bias.
extern "C" __global__ void decay_backward(const Problem problem, const float* grad_f, const Rows grad_x, float* sums) {
  Share in;
  if (!in.load(problem)) return;
  float df[RUN], dlog_a = 0, dbias = 0;
#pragma unroll
  for (int t = 0; t < RUN; ++t) df[t] = grad_f[in.place(problem, t)];
#pragma unroll
  for (int t = 0; t < RUN; ++t) {
    if (t >= in.tokens) break;
    const float log_f = in.log_f(t), dlog_f = df[t] * expf(log_f), dx = -in.a * dlog_f * sigmoid(in.x[t]);
    *grad_x.at(in.batch, in.token(t), in.head) = to_scalar(dx);
    dlog_a += dlog_f * log_f, dbias += dx;
  }
  sums += in.run * 2 * problem.heads + in.head;
  sums[0] = dlog_a, sums[problem.heads] = dbias;
}
