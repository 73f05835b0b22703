// From one token's sums over its columns to its maps, and back, all in one thread.
#pragma once

#include "mhc_tiles.cuh"

// All that a read needs to know of a token's streams X. The backward pass keeps it.
struct alignas(16) Moments {
  float products[8 * GROUPS];   // fn @ X
  float gram[N * (N + 1) / 2];  // Xi · Xj for j ≤ i

  static constexpr int at(int i, int j) { return i < j ? j * (j + 1) / 2 + i : i * (i + 1) / 2 + j; }
};

struct Epsilons {
  float norm, map, projection;
};

inline float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

inline float sigmoid(float x) { return reciprocal(1 + __expf(-x)); }

inline float sigmoid_slope(float x) { return sigmoid(x) * sigmoid(-x); }

// Which of the scales a row of fn has: that of pre, post or comb.
constexpr int scale_of(int row) { return row < N ? 0 : row < 2 * N ? 1 : 2; }

struct Read {
  float inverse_rms;  // of all the streams
  float mixes[ROWS], logits[ROWS], pre[N];
  float overlaps[N];   // Xi · u, where u = Σ pre_i Xi
  float inverse_norm;  // the inverse RMS of u

  Read(const Moments& moments, const float* base, const float* scale, Epsilons eps) {
    float squares = 0;
    UNROLLED(i, N) squares += moments.gram[Moments::at(i, i)];
    inverse_rms = rsqrtf(squares * (1.0f / (N * WIDTH)) + eps.projection);
    UNROLLED(row, ROWS) {
      mixes[row] = moments.products[row] * inverse_rms;
      logits[row] = scale[scale_of(row)] * mixes[row] + base[row];
    }
    UNROLLED(i, N) pre[i] = sigmoid(logits[i]) + eps.map;
    squares = 0;
    UNROLLED(i, N) {
      overlaps[i] = 0;
      UNROLLED(j, N) overlaps[i] += pre[j] * moments.gram[Moments::at(i, j)];
      squares += pre[i] * overlaps[i];
    }
    // Streams that cancel can leave a sum just below zero.
    inverse_norm = rsqrtf(fabsf(squares) * (1.0f / WIDTH) + eps.norm);
  }
};

// The same steps as in kernels/mhc/gpu/sinkhorn.py. Even ones divide the columns, and odd ones the rows.
struct Sinkhorn {
  static constexpr int STEPS = COLLAPSE ? 1 : 2 * ITERATIONS - 1;
  float softmax[N * N], matrix[N * N], eps;

  static constexpr int at(int step, int line, int k) { return step % 2 ? line * N + k : k * N + line; }

  Sinkhorn(const float* logits, float eps) : eps(eps) {
    UNROLLED(i, N) {
      float largest = logits[i * N], sum = 0;
      UNROLLED(j, N) largest = fmaxf(largest, logits[i * N + j]);
      UNROLLED(j, N) sum += softmax[i * N + j] = __expf(logits[i * N + j] - largest);
      UNROLLED(j, N) matrix[i * N + j] = (softmax[i * N + j] *= reciprocal(sum)) + eps;
    }
  }

  void divide(int step, float (&divisors)[N]) {
    UNROLLED(line, N) {
      divisors[line] = eps;
      UNROLLED(k, N) divisors[line] += matrix[at(step, line, k)];
      UNROLLED(k, N) matrix[at(step, line, k)] *= reciprocal(divisors[line]);
    }
  }

  void run() {
    float divisors[N];
    divide(0, divisors);
#pragma unroll 1
    for (int iteration = 1; iteration < ITERATIONS; ++iteration) divide(1, divisors), divide(0, divisors);
  }

  // In place of `run`. Turns the gradient of its result into that of the logits.
  void differentiate(float* grad) {
    float divisors[STEPS][N];
    UNROLLED(step, STEPS) divide(step, divisors[step]);
    UNROLLED(k, N * N) grad[k] *= matrix[k];
    UNROLLED(undone, STEPS) UNROLLED(line, N) {
      const int step = STEPS - 1 - undone;
      float sum = 0;
      UNROLLED(k, N) sum += grad[at(step, line, k)];
      UNROLLED(k, N) {
        grad[at(step, line, k)] -= matrix[at(step, line, k)] * sum;
        matrix[at(step, line, k)] *= divisors[step][line];
      }
    }
    UNROLLED(i, N) {
      float sum = 0;
      UNROLLED(j, N) {
        const float first = softmax[i * N + j] + eps;
        sum += grad[i * N + j] *= first > 0 ? __fdividef(softmax[i * N + j], first) : 0;
      }
      UNROLLED(j, N) grad[i * N + j] -= softmax[i * N + j] * sum;
    }
  }
};
