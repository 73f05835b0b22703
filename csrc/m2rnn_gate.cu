// The M2RNN layer's skip, gate and norm. Macros: CHANNELS, THREADS, RUN, VECTOR, FP32.
//
//   out = rms((y + skip ⊙ v) ⊙ silu(gate)) ⊙ weight
//
// A block takes RUN tokens, one at a time, with the token's channels in its threads' registers.
#include "m2rnn_rows.cuh"

constexpr int PARTS = (CHANNELS / VECTOR + THREADS - 1) / THREADS;

struct Problem {
  Rows y, v, gate;
  const float *skip, *weight;
  Index length;
};

// visit(part, channel) for each vector of channels that this thread owns.
template <class Visit>
inline void for_each_part(Visit visit) {
#pragma unroll
  for (int part = 0; part < PARTS; ++part) {
    const int channel = (part * THREADS + threadIdx.x) * VECTOR;
    if (channel < CHANNELS) visit(part, channel);
  }
}

// Two means over a token's channels. Tokens alternate between buffers, so one barrier will do.
inline float2 channel_means(float2 sum, int token) {
  __shared__ float2 of_warp[2][THREADS / 32];
#pragma unroll
  for (int lanes = 1; lanes < 32; lanes *= 2) {
    sum = sum + float2{__shfl_xor_sync(ALL_LANES, sum.x, lanes), __shfl_xor_sync(ALL_LANES, sum.y, lanes)};
  }
  if (threadIdx.x % 32 == 0) of_warp[token % 2][threadIdx.x / 32] = sum;
  __syncthreads();
  sum = {};
#pragma unroll
  for (int warp = 0; warp < THREADS / 32; ++warp) sum = sum + of_warp[token % 2][warp];
  return 1.0f / CHANNELS * sum;
}

struct Parameters {
  Floats skip[PARTS], weight[PARTS];

  Parameters(const Problem& problem) {
    for_each_part([&](int part, int channel) {
      skip[part] = Floats::load(problem.skip + channel),
      weight[part] = Floats::load(problem.weight + channel);
    });
  }
};

// A token's inputs. The backward pass has too few warps to hide their wait, so it asks for them a token early.
struct Token {
  Stored y[PARTS], v[PARTS], gate[PARTS], grad[PARTS];

  void load(const Problem& problem, const Rows* grad_out, int batch, int token) {
    for_each_part([&](int part, int channel) {
      y[part] = problem.y.load(batch, token, channel), v[part] = problem.v.load(batch, token, channel);
      gate[part] = problem.gate.load(batch, token, channel);
      if (grad_out) grad[part] = grad_out->load(batch, token, channel);
    });
  }
};

struct Gated {
  Floats v, gate, mixed, value;

  Gated() = default;
  Gated(const Token& token, Floats skip, int part)
      : v(token.v[part].widen()),
        gate(token.gate[part].widen()),
        mixed(token.y[part].widen() + skip * v),
        value(mixed * silu(gate)) {}
};

// A block's tokens: blocks go through the runs of the batch's first row, and then the next row's.
struct Run {
  int batch, first, end;

  Run(int length) {
    const int runs = (length + RUN - 1) / RUN;
    batch = blockIdx.x / runs, first = blockIdx.x % runs * RUN, end = min(first + RUN, length);
  }
};

extern "C" __global__ void __launch_bounds__(THREADS)
    gate_forward(const Problem problem, float eps, const Rows out) {
  const Parameters parameters(problem);
  const Run run(problem.length);
  for (int token = run.first; token < run.end; ++token) {
    Token now;
    now.load(problem, nullptr, run.batch, token);
    Floats value[PARTS];
    float squares = 0;
    for_each_part([&](int part, int channel) {
      value[part] = Gated(now, parameters.skip[part], part).value;
      squares += (value[part] * value[part]).sum();
    });
    const float scale = rsqrtf(channel_means({squares, 0}, token).x + eps);
    for_each_part([&](int part, int channel) {
      store(out.at(run.batch, token, channel), value[part] * scale * parameters.weight[part]);
    });
  }
}

// `sums` is [runs, 2, CHANNELS]: each run's share of the gradients of skip and weight.
extern "C" __global__ void __launch_bounds__(THREADS)
    gate_backward(const Problem problem, float eps, const Rows grad_out, const Rows grad_y,
                  const Rows grad_gate, float* sums) {
  const Parameters parameters(problem);
  const Run run(problem.length);
  Floats dskip[PARTS] = {}, dweight[PARTS] = {};
  Token next;
  next.load(problem, &grad_out, run.batch, run.first);
  for (int token = run.first; token < run.end; ++token) {
    const Token now = next;
    if (token + 1 < run.end) next.load(problem, &grad_out, run.batch, token + 1);
    Gated in[PARTS];
    Floats grad[PARTS];
    float2 moments = {};
    for_each_part([&](int part, int channel) {
      grad[part] = now.grad[part].widen();
      in[part] = Gated(now, parameters.skip[part], part);
      const Floats value = in[part].value;
      moments = moments + float2{(value * value).sum(), (value * grad[part] * parameters.weight[part]).sum()};
    });
    moments = channel_means(moments, token);
    const float scale = rsqrtf(moments.x + eps), pull = -moments.y * scale * scale;
    for_each_part([&](int part, int channel) {
      const auto [v, gate, mixed, value] = in[part];
      const Floats dvalue = (grad[part] * parameters.weight[part] + value * pull) * scale;
      const Floats dmixed = dvalue * silu(gate);
      store(grad_y.at(run.batch, token, channel), dmixed);
      store(grad_gate.at(run.batch, token, channel), dvalue * mixed * silu_slope(gate));
      dskip[part] = dskip[part] + dmixed * v;
      dweight[part] = dweight[part] + grad[part] * value * scale;
    });
  }
  float* own = sums + Index(blockIdx.x) * 2 * CHANNELS;
  for_each_part([&](int part, int channel) {
    store(own + channel, dskip[part]);
    store(own + CHANNELS + channel, dweight[part]);
  });
}
