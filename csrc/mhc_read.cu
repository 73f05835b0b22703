// The dynamic mHC read in one pass over bf16 streams: projection, its norm, weighted sum, output norm.
// Macros: N, WIDTH, ROWS (of fn, at most 24), STAGES, NORM (0 none, 1 RMSNorm, 2 LayerNorm).
//
// One block on each multiprocessor keeps all of fn in its registers, and passes the streams through
// shared memory 8 tokens at a time. To project them, each warp takes an eighth of every token's values.
// For everything else, copies included, each warp takes one whole token.

using Index = long long;
using Chunk = uint4;  // 8 bf16 values

constexpr int WARPS = 8;
constexpr int STREAM_CHUNKS = WIDTH / 8;
constexpr int TOKEN_CHUNKS = N * STREAM_CHUNKS;
constexpr int PITCH = (TOKEN_CHUNKS + 7) / 8 * 8 + 4;  // puts neighbouring tokens in different banks
constexpr int LANE_CHUNKS = (STREAM_CHUNKS + 31) / 32;
constexpr int STEPS = (TOKEN_CHUNKS + 31) / 32;
constexpr int GROUPS = (ROWS + 7) / 8;  // of fn's rows
constexpr int PRODUCTS_PITCH = 40;
constexpr unsigned ALL_LANES = ~0u;

inline void copy_async(Chunk* to, const Chunk* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(unsigned(__cvta_generic_to_shared(to))), "l"(from)
               : "memory");
}

// sums += left @ rightᵀ, for 8 rows of 16 values each. The instruction's other 8 rows go unused.
inline void mma(float4& sums, uint2 left, uint2 right) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%8,%5,%8}, {%6,%7}, {%0,%1,%2,%3};"
      : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)
      : "r"(left.x), "r"(left.y), "r"(right.x), "r"(right.y), "r"(0));
}

inline unsigned narrow(float low, float high) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

inline float value_of(Chunk chunk, int e) {
  const unsigned pairs[] = {chunk.x, chunk.y, chunk.z, chunk.w};
  return __uint_as_float(e % 2 ? pairs[e / 2] & 0xffff0000u : pairs[e / 2] << 16);
}

inline float row_mean(float sum) {
#pragma unroll
  for (int distance = 16; distance; distance /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
  return sum * (1.0f / WIDTH);
}

// visit(part, chunk) for each chunk of a row that this lane owns.
template <class Visit>
inline void for_own_chunks(Visit visit) {
#pragma unroll
  for (int part = 0; part < LANE_CHUNKS; ++part) {
    const int chunk = 32 * part + threadIdx.x % 32;
    if (STREAM_CHUNKS % 32 == 0 || chunk < STREAM_CHUNKS) visit(part, chunk);
  }
}

// fn as mma's right operand. A sum does not care about its order, so a lane takes whole chunks of fn
// and of the tokens alike, and needs no ldmatrix.
struct Projector {
  Chunk fn[GROUPS][STEPS];

  static Chunk own_chunk(const Chunk* row, int step) {
    const int chunk = 32 * step + threadIdx.x / 32 * 4 + threadIdx.x % 4;
    return TOKEN_CHUNKS % 32 == 0 || chunk < TOKEN_CHUNKS ? row[chunk] : Chunk{};
  }

  explicit Projector(const Chunk* rows) {
#pragma unroll
    for (int group = 0; group < GROUPS; ++group) {
      const int row = min(8 * group + threadIdx.x % 32 / 4, ROWS - 1);
#pragma unroll
      for (int step = 0; step < STEPS; ++step) fn[group][step] = own_chunk(rows + row * TOKEN_CHUNKS, step);
    }
  }

  // This warp's part of products[token][row]. The 8 tokens themselves follow fn's rows, which leaves
  // a token's sum of squares at row 8·GROUPS + token.
  void project(const Chunk (&tokens)[WARPS][PITCH], float (&products)[WARPS][PRODUCTS_PITCH]) const {
    const int token = threadIdx.x % 32 / 4;
    float4 sums[GROUPS + 1] = {};
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const Chunk x = own_chunk(tokens[token], step);
#pragma unroll
      for (int group = 0; group <= GROUPS; ++group) {
        const Chunk rows = group < GROUPS ? fn[group][step] : x;
        mma(sums[group], {x.x, x.y}, {rows.x, rows.y});
        mma(sums[group], {x.z, x.w}, {rows.z, rows.w});
      }
    }
#pragma unroll
    for (int group = 0; group <= GROUPS; ++group)
      reinterpret_cast<float2*>(products[token])[4 * group + threadIdx.x % 4] = {sums[group].x, sums[group].y};
  }
};

inline void normalize(float (&u)[LANE_CHUNKS][8], const float* gain, const float* bias, float eps) {
  float sum = 0, squares = 0;
  for_own_chunks([&](int part, int) {
    for (const float value : u[part]) sum += value;
  });
  const float mean = NORM == 2 ? row_mean(sum) : 0;
  for_own_chunks([&](int part, int) {
    for (float& value : u[part]) value -= mean, squares += value * value;
  });
  const float inverse_rms = rsqrtf(row_mean(squares) + eps);
  for_own_chunks([&](int part, int chunk) {
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      u[part][e] *= inverse_rms * gain[8 * chunk + e];
      if (NORM == 2) u[part][e] += bias[8 * chunk + e];
    }
  });
}

// Strides are in chunks, and `gap` is as in kernels/mhc/gpu/strides.py.
extern "C" __global__ void __launch_bounds__(32 * WARPS, 1)
    mhc_read(const Chunk* streams, Index gap, Index token_stride, Index stream_stride, const Chunk* fn,
             const float* base, const float* scale, const float* gain, const float* bias, Chunk* out, float* mixes,
             float* inverse_rms, int length, int tokens, float eps, float map_eps, float projection_eps) {
  extern __shared__ Chunk shared[];
  const auto stages = reinterpret_cast<Chunk(*)[WARPS][PITCH]>(shared);
  __shared__ __align__(8) float products[WARPS][WARPS][PRODUCTS_PITCH];
  __shared__ __align__(16) float affine[NORM ? NORM : 1][WIDTH];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, step = gridDim.x * WARPS;

  const auto fetch = [&](int token, int stage) {
    if (token >= 0) {
      const Chunk* row = streams + token / length * gap + token * token_stride;
#pragma unroll
      for (int i = 0; i < N; ++i)
        for_own_chunks([&](int, int chunk) {
          copy_async(&stages[stage][warp][i * STREAM_CHUNKS + chunk], row + i * stream_stride + chunk);
        });
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  };

  // Last to first: the write that came before left its last tokens in L2.
  int token = tokens - 1 - blockIdx.x * WARPS - warp;
  for (int stage = 0; stage < STAGES; ++stage) fetch(token - stage * step, stage);
  const Projector projector(fn);
  for (int column = threadIdx.x; NORM && column < WIDTH; column += 32 * WARPS) {
    affine[0][column] = gain[column];
    if (NORM == 2) affine[NORM - 1][column] = bias[column];
  }
  const float pre_scale = scale[0], pre_base = base[min(lane, N - 1)];

  for (int stage = 0; token + warp >= 0; token -= step, stage = (stage + 1) % STAGES) {
    asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 1) : "memory");
    __syncthreads();
    projector.project(stages[stage], products[warp]);
    __syncthreads();

    float product = 0;
    for (const auto& part : products) product += part[warp][lane];
    const float squares = __shfl_sync(ALL_LANES, product, 8 * GROUPS + warp);
    const float inverse = rsqrtf(squares * (1.0f / (N * WIDTH)) + projection_eps);
    const float mix = product * inverse;
    const float pre = __fdividef(1, 1 + __expf(-(pre_scale * mix + pre_base))) + map_eps;

    float u[LANE_CHUNKS][8] = {};
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float share = __shfl_sync(ALL_LANES, pre, i);
      for_own_chunks([&](int part, int chunk) {
        const Chunk x = stages[stage][warp][i * STREAM_CHUNKS + chunk];
#pragma unroll
        for (int e = 0; e < 8; ++e) u[part][e] += share * value_of(x, e);
      });
    }
    // A lane overwrites only what it has just read itself.
    fetch(token - STAGES * step, stage);
    if (token < 0) continue;

    if (NORM) normalize(u, affine[0], affine[NORM == 2], eps);
    for_own_chunks([&](int part, int chunk) {
      const float* v = u[part];
      out[Index(token) * STREAM_CHUNKS + chunk] = {narrow(v[0], v[1]), narrow(v[2], v[3]), narrow(v[4], v[5]),
                                                   narrow(v[6], v[7])};
    });
    if (lane < ROWS) mixes[Index(token) * ROWS + lane] = mix;
    if (lane == 0) inverse_rms[token] = inverse;
  }
}
