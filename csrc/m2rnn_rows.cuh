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

// The same channels as they lie in memory, so that one instruction moves them.
template <class T>
struct alignas(VECTOR * sizeof(T)) Stored {
  T x[VECTOR];

  Floats widen() const {
    return Floats::of([&](int i) { return to_float(x[i]); });
  }
};

template <class T>
inline void store(T* first, Floats values) {
  Stored<T> stored;
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) {
    if constexpr (sizeof(T) == sizeof(float)) stored.x[i] = values.x[i];
    else stored.x[i] = to_scalar(values.x[i]);
  }
  *(Stored<T>*)first = stored;
}

struct Rows {
  Scalar* data;
  Index batch_stride, token_stride;

  Scalar* at(int batch, int token, int channel) const {
    return data + batch * batch_stride + channel + token * token_stride;
  }

  Stored<Scalar> load(int batch, int token, int channel) const {
    return *(Stored<Scalar>*)at(batch, token, channel);
  }
};

inline float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }
inline Floats silu(Floats a) {
  return Floats::of([&](int i) { return a.x[i] * sigmoid(a.x[i]); });
}

inline Floats silu_slope(Floats a) {
  return Floats::of([&](int i) {
    const float s = sigmoid(a.x[i]);
    return s + a.x[i] * s * (1 - s);
  });
}
