// The gradients of mhc_forward.cu in one pass. It writes the streams again, and their gradient stays in registers.

#include "mhc_maps.cuh"

constexpr int SCALES = COLLAPSE ? 1 : 3;
constexpr int STRIP = 32;  // columns of partial sums; those of base and scale are padded to one

// What one thread works out for a token, before any of its columns are read.
struct alignas(16) Prepared {
  Write write;
  float d_products[8 * GROUPS];  // of fn @ X, except for pre's rows
  float pre[N], pre_slopes[N], pre_mixes[N], overlaps[N];
  float inverse_rms, inverse_norm;
  float along;  // mixes · their gradient, except for pre's rows
};

// One reduction serves two tiles: the read of this one, and the write of the one before.
struct alignas(16) Dots {
  Write d_write;
  float reads[N];  // Xi · (gain ⊙ d_normed)
};

struct Stage {
  Rows<N> streams;
  Rows<1> update, d_normed;
  Rows<COLLAPSE ? 1 : N> d_written;
  Prepared prepared[TILE];
};

struct Shared {
  Chunk fn[N][GROUPS][THREADS];
  Reduction<Dots> dots;
  float d_base_scale[WARPS][ROWS + SCALES];
  Stage stages[STAGES];
};

// sums[16, 8] += (top over bottom)[16, 8] @ right[8, 8]
inline void multiply(float4& sums, Pair top, Pair bottom, Pair right) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
      : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w) : "r"(top), "r"(bottom), "r"(right));
}

inline Pair transposed(Pair block) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(block));
  return block;
}

// Over the lanes that differ in the bits from FROM to below TO.
template <int FROM, int TO>
inline float lane_sum(float x) {
#pragma unroll
  for (int distance = FROM; distance < TO; distance *= 2) x += __shfl_xor_sync(ALL_LANES, x, distance);
  return x;
}

// Of fn and its gradient, lane 4g + t holds rows 2t and 2t + 1 of each group, at column g of each pair's 8 × 8 block.
inline int fn_row(int group, int side) { return 8 * group + threadIdx.x % 4 * 2 + side; }

inline int fn_offset(int row, int stream, int pair) {
  const int chunk = block_rank() * CHUNKS + threadIdx.x / 32 * 4 + own_token() / 2;
  return (row * N + stream) * WIDTH + 8 * chunk + 2 * pair + own_token() % 2;
}

// The parameters' gradients are partial sums: fn's and the gain's for each cluster, the others for each block.
KERNEL mhc_backward(const Chunk* streams, const Chunk* update, const float* post, const float* comb, const float* fn,
                    const float* base, const float* scale, const float* gain,
                    const Moments* moments, const Chunk* d_normed, const Chunk* d_written, const float* d_next_post,
                    const float* d_next_comb, Prepared* prepared, Chunk* d_streams, Chunk* d_update, float* d_post,
                    float* d_comb, float* d_fn, float* d_base_scale, float* d_gain, int tokens, float norm_eps,
                    float map_eps, float projection_eps) {
  Shared& shared = dynamic_shared<Shared>();
  const Walk walk(tokens);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;

  const auto fetch_rows = [&](unsigned step) {
    if (step >= walk.steps) return;
    Stage& stage = shared.stages[step % STAGES];
    stage.streams.fetch(streams, walk, step);
    stage.update.fetch(update, walk, step);
    stage.d_normed.fetch(d_normed, walk, step);
    if (!COLLAPSE) stage.d_written.fetch(d_written, walk, step);
  };
  const auto fetch_prepared = [&](unsigned step) {
    constexpr int PIECES = sizeof(Prepared) / 16;
    if (step < walk.steps) for_each_item<TILE * PIECES>([&](unsigned i) {
      const int token = walk.token(step, i / PIECES);
      copy_chunk(reinterpret_cast<Chunk*>(shared.stages[step % STAGES].prepared) + i,
                 reinterpret_cast<Chunk*>(prepared + min(token, tokens - 1)) + i % PIECES, token < tokens);
    });
    commit_copies();
  };
  UNROLLED(step, STAGES - 1) fetch_rows(step);

  UNROLLED(i, N) UNROLLED(group, GROUPS) {
    Chunk chunk;
    UNROLLED(pair, 4) {
      const auto value = [&](int side) { return fn[fn_offset(min(fn_row(group, side), ROWS - 1), i, pair)]; };
      chunk.pairs[pair] = pack(value(0), value(1));
    }
    shared.fn[i][group][threadIdx.x] = chunk;
  }

  float map_sums[ROWS + SCALES] = {};
  walk.for_each_token([&](Index token) {
    const Read read(moments[token], base, scale, {norm_eps, map_eps, projection_eps});
    Prepared own = {};
    if constexpr (!COLLAPSE) {
      float d_logits[ROWS];
      UNROLLED(i, N) d_logits[N + i] = 2 * d_next_post[token * N + i] * sigmoid_slope(read.logits[N + i]);
      UNROLLED(k, N * N) d_logits[2 * N + k] = d_next_comb[token * (N * N) + k];
      Sinkhorn(read.logits + 2 * N, map_eps).differentiate(d_logits + 2 * N);
      UNROLLED(row, ROWS) if (row >= N) {
        map_sums[row] += d_logits[row];
        map_sums[ROWS + scale_of(row)] += d_logits[row] * read.mixes[row];
        own.along += scale[scale_of(row)] * d_logits[row] * read.mixes[row];
        own.d_products[row] = scale[scale_of(row)] * d_logits[row] * read.inverse_rms;
      }
    }
    UNROLLED(k, WRITE_ENTRIES) reinterpret_cast<float*>(&own.write)[k] = *write_entry(post, comb, token, k);
    UNROLLED(i, N) {
      own.pre[i] = read.pre[i], own.pre_slopes[i] = sigmoid_slope(read.logits[i]);
      own.pre_mixes[i] = read.mixes[i], own.overlaps[i] = read.overlaps[i];
    }
    own.inverse_rms = read.inverse_rms, own.inverse_norm = read.inverse_norm;
    prepared[token] = own;
  });
  UNROLLED(k, ROWS + SCALES) {
    const float sum = k < N || k == ROWS ? 0 : lane_sum<1, 32>(map_sums[k]);
    if (lane == 0) shared.d_base_scale[warp][k] = sum;
  }
  shared.dots.start();
  sync_cluster();
  UNROLLED(step, STAGES - 1) fetch_prepared(step);

  const auto store_d_write = [&](int step) {
    for_each_item<TILE * WRITE_ENTRIES, CLUSTER>([&](unsigned i) {
      if (const int place = i / WRITE_ENTRIES, token = walk.token(step, place); token < tokens)
        *write_entry(d_post, d_comb, token, i % WRITE_ENTRIES) = shared.dots.total(step + 1, place, i % WRITE_ENTRIES);
    });
  };

  float gains[8], gain_sums[8] = {}, pre_sums[N + 1] = {};
  float4 fn_sums[N][GROUPS][2] = {};
  load_floats(gains, gain + 8 * own_row_chunk());
  const float pre_scale = scale[0];

  for (unsigned step = 0; step < walk.steps; ++step) {
    wait_for_copies<STAGES - 2>();
    fetch_rows(step + STAGES - 1);
    fetch_prepared(step + STAGES - 1);
    const Stage& stage = shared.stages[step % STAGES];
    const Prepared& own = stage.prepared[own_token()];
    const Index token = walk.token(step, own_token());

    Chunk x[N];
    write_streams(x, stage.streams, stage.update, own.write);
    const Chunk d_out = stage.d_normed.own();
    UNROLLED(i, N) {
      float sum = 0;
      UNROLLED(e, 8) sum += gains[e] * value_of(d_out, e) * value_of(x[i], e);
      sum = lane_sum<1, 4>(sum);
      if (lane % 4 == 0) shared.dots.own().reads[i] = sum;
    }
    shared.dots.run(step);
    if (step) store_d_write(step - 1);

    // The weighted sum u has the gradient inverse_norm · gain ⊙ d_normed + pull · u.
    const Dots dots = shared.dots.own_total(step);
    float pull = 0, along = own.along;
    UNROLLED(i, N) pull += own.pre[i] * dots.reads[i];
    pull *= own.inverse_norm * own.inverse_norm * own.inverse_norm * (-1.0f / WIDTH);
    float2 first_products = reinterpret_cast<const float2*>(own.d_products)[lane % 4];
    UNROLLED(i, N) {
      const float d_logit = (own.inverse_norm * dots.reads[i] + pull * own.overlaps[i]) * own.pre_slopes[i];
      pre_sums[i] += d_logit, pre_sums[N] += d_logit * own.pre_mixes[i];
      along += pre_scale * d_logit * own.pre_mixes[i];
      if (lane % 4 == i / 2) (i % 2 ? first_products.y : first_products.x) = pre_scale * d_logit * own.inverse_rms;
    }
    const float shrink = along * own.inverse_rms * own.inverse_rms * (-1.0f / (N * WIDTH));
    Pair d_products[GROUPS];
    UNROLLED(group, GROUPS) {
      const float2 two = group ? reinterpret_cast<const float2*>(own.d_products)[4 * group + lane % 4] : first_products;
      d_products[group] = pack(two.x, two.y);
    }

    float d_u[8], d_x[N][8];
    weighted_sum(d_u, own.pre, x);
    UNROLLED(e, 8) {
      const float scaled = own.inverse_norm * value_of(d_out, e);
      gain_sums[e] += scaled * d_u[e];
      d_u[e] = scaled * gains[e] + pull * d_u[e];
    }
    Pair by_token[GROUPS];
    UNROLLED(group, GROUPS) by_token[group] = transposed(d_products[group]);
    UNROLLED(i, N) {
      const Chunk carried = COLLAPSE ? Chunk{} : stage.d_written.own(i);
      Chunk own_fn[GROUPS];
      UNROLLED(group, GROUPS) own_fn[group] = shared.fn[i][group][threadIdx.x];
      UNROLLED(half, 2) {
        const auto direct = [&](int e) { return value_of(carried, e) + own.pre[i] * d_u[e] + shrink * value_of(x[i], e); };
        float4 sums = {direct(4 * half), direct(4 * half + 1), direct(4 * half + 2), direct(4 * half + 3)};
        // On the diagonal twice, d_products meets two pairs of fn's columns at once.
        UNROLLED(group, GROUPS)
        multiply(sums, {d_products[group], 0, 0, d_products[group]}, {own_fn[group].pairs[2 * half], own_fn[group].pairs[2 * half + 1]});
        d_x[i][4 * half] = sums.x, d_x[i][4 * half + 1] = sums.y, d_x[i][4 * half + 2] = sums.z, d_x[i][4 * half + 3] = sums.w;
        const Pair top = transposed(x[i].pairs[2 * half]), bottom = transposed(x[i].pairs[2 * half + 1]);
        UNROLLED(group, GROUPS) multiply(fn_sums[i][group][half], top, bottom, by_token[group]);
      }
    }

    // Back through the write, in which the update is one more source beside the streams.
    Chunk rounded[N];
    UNROLLED(j, N) rounded[j] = pack(d_x[j]);
    UNROLLED(source, N + 1) {
      const float* shares = source ? own.write.comb[source - 1] : own.write.post;
      const Chunk row = source ? stage.streams.own(source - 1) : stage.update.own();
      float grad[8] = {}, d_shares[N];
      UNROLLED(j, N) UNROLLED(e, 8) grad[e] += shares[j] * d_x[j][e];
      dot_streams(d_shares, rounded, row);
      Write& d_write = shared.dots.own().d_write;
      if (on_diagonal()) UNROLLED(j, N) (source ? d_write.comb[source - 1] : d_write.post)[j] = d_shares[j];
      if (token < tokens) {
        if (source) d_streams[(token * N + source - 1) * ROW_CHUNKS + own_row_chunk()] = pack(grad);
        else d_update[token * ROW_CHUNKS + own_row_chunk()] = pack(grad);
      }
    }
  }

  // Every warp has summed the same gradients for pre, so one of them counts.
  UNROLLED(k, N + 1) {
    const float sum = lane_sum<4, 32>(pre_sums[k]);
    if (block_rank() == 0 && threadIdx.x == 0) shared.d_base_scale[0][k < N ? k : ROWS] = sum;
  }
  shared.dots.run(walk.steps);
  store_d_write(walk.steps - 1);
  if (CLUSTER > 1) sync_cluster();  // no block may leave before what it sent has landed

  const Index cluster = blockIdx.x / CLUSTER;
  UNROLLED(i, N) UNROLLED(group, GROUPS) UNROLLED(pair, 4) UNROLLED(side, 2) {
    const float4 sums = fn_sums[i][group][pair / 2];
    if (const int row = fn_row(group, side); row < ROWS)
      d_fn[cluster * (ROWS * N * WIDTH) + fn_offset(row, i, pair)] = pair % 2 ? (side ? sums.w : sums.z) : (side ? sums.y : sums.x);
  }
  UNROLLED(e, 8) {
    const float sum = lane_sum<4, 32>(gain_sums[e]);
    if (own_token() == e) d_gain[cluster * WIDTH + 8 * own_row_chunk() + e] = sum;
  }
  if (threadIdx.x < STRIP) {
    float sum = 0;
    if (threadIdx.x < ROWS + SCALES) UNROLLED(other, WARPS) sum += shared.d_base_scale[other][threadIdx.x];
    d_base_scale[blockIdx.x * STRIP + threadIdx.x] = sum;
  }
}

// Sums those down their rows in a fixed order, and stores the results or adds them. A block takes a strip of columns.
extern "C" __global__ void __launch_bounds__(8 * STRIP)
    mhc_totals(const float* d_fn, const float* d_base_scale, const float* d_gain, float* fn, float* base, float* scale,
               float* gain, int clusters, bool add) {
  constexpr int FN_STRIPS = ROWS * N * WIDTH / STRIP, GAIN_STRIPS = WIDTH / STRIP;
  __shared__ float4 parts[8][STRIP / 4];
  const int strip = blockIdx.x, column = threadIdx.x;
  const float* from = d_base_scale;
  float* to = column < ROWS ? base + column : column < ROWS + SCALES ? scale + column - ROWS : nullptr;
  int height = clusters * CLUSTER, pitch = STRIP;
  if (strip < FN_STRIPS) {
    from = d_fn + strip * STRIP, to = fn + strip * STRIP + column, height = clusters, pitch = FN_STRIPS * STRIP;
  } else if (const int first = (strip - FN_STRIPS) * STRIP; strip < FN_STRIPS + GAIN_STRIPS) {
    from = d_gain + first, to = gain + first + column, height = clusters, pitch = WIDTH;
  }
  asm volatile("griddepcontrol.wait;" ::: "memory");
  float4 sum = {};
#pragma unroll 5
  for (int row = threadIdx.x / 8; row < height; row += 32) {
    const float4 x = __ldcg(reinterpret_cast<const float4*>(from + Index(row) * pitch) + threadIdx.x % 8);
    sum.x += x.x, sum.y += x.y, sum.z += x.z, sum.w += x.w;
  }
  sum = {lane_sum<8, 32>(sum.x), lane_sum<8, 32>(sum.y), lane_sum<8, 32>(sum.z), lane_sum<8, 32>(sum.w)};
  if (threadIdx.x % 32 < 8) parts[threadIdx.x / 32][threadIdx.x % 8] = sum;
  __syncthreads();
  if (column >= STRIP || !to) return;
  float total = 0;
  UNROLLED(warp, 8) total += reinterpret_cast<float*>(parts[warp])[column];
  *to = add ? *to + total : total;
}
