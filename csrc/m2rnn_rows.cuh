// For kernels in which a thread owns VECTOR neighbouring channels of a [batch, length, channels] tensor.
#pragma once
#include "m2rnn_tile.cuh"

struct Floats {
  float x[VECTOR];

  template <class Element>
  static Floats of(Element element) {
    Floats result;
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) result.x[i] = element(i);
    return result;
  }

  // Of a parameter, whose channels lie `stride` apart.
  static Floats load(const float* first, int stride = 1) {
    return of([=](int i) { return __ldg(first + i * stride); });
  }

  Floats operator+(Floats other) const {
    return of([&](int i) { return x[i] + other.x[i]; });
  }
  Floats operator*(Floats other) const {
    return of([&](int i) { return x[i] * other.x[i]; });
  }
  Floats operator*(float factor) const {
    return of([&](int i) { return x[i] * factor; });
  }

  float sum() const {
    float total = x[0];
#pragma unroll
    for (int i = 1; i < VECTOR; ++i) total += x[i];
    return total;
  }
};

// The same channels as they lie in memory, so that one instruction moves them. Pairs save shuffling halves of registers.
struct alignas(VECTOR * sizeof(Scalar)) Stored {
#if VECTOR == 1
  Scalar x;

  static Stored of(Floats values) { return {to_scalar(values.x[0])}; }
  Floats widen() const { return {to_float(x)}; }
#else
  Pair pairs[VECTOR / 2];

  static Stored of(Floats values) {
    Stored stored;
#pragma unroll
    for (int i = 0; i < VECTOR / 2; ++i) stored.pairs[i] = to_pair({values.x[2 * i], values.x[2 * i + 1]});
    return stored;
  }

  Floats widen() const {
    return Floats::of([&](int i) { return i % 2 ? to_floats(pairs[i / 2]).y : to_floats(pairs[i / 2]).x; });
  }
#endif
};

template <class T>
inline void store(T* first, Floats values) {
  struct alignas(sizeof(Floats)) Aligned : Floats {};
  if constexpr (sizeof(T) == sizeof(float)) *(Aligned*)first = {values};
  else *(Stored*)first = Stored::of(values);
}

struct Rows {
  Scalar* data;
  Index batch_stride, token_stride;

  Scalar* at(int batch, int token, int channel) const {
    return data + batch * batch_stride + channel + token * token_stride;
  }

  Stored load(int batch, int token, int channel) const {
    return *(Stored*)at(batch, token, channel);
  }
};

inline float sigmoid(float x) { return ptx::reciprocal_approx(1 + ptx::exp2_approx(-1.44269504f * x)); }
inline Floats silu(Floats a) {
  return Floats::of([&](int i) { return a.x[i] * sigmoid(a.x[i]); });
}

inline Floats silu_slope(Floats a) {
  return Floats::of([&](int i) {
    const float s = sigmoid(a.x[i]);
    return s + a.x[i] * s * (1 - s);
  });
}
