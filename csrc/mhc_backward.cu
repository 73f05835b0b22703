// The gradients of mhc_forward.cu in one pass. It writes the streams again, and their gradient stays in registers.

#include "mhc_maps.cuh"

constexpr int SCALES = COLLAPSE ? 1 : 3;
constexpr int PREPARERS = 128;  // threads in a block of mhc_prepare
constexpr int STRIP = 32;  // columns of partial sums; those of base and scale are padded to one

// What one thread works out for a token, before any of its columns are read.
struct alignas(16) Prepared {
  Write write;
  float d_products[8 * GROUPS];  // of fn @ X, except for pre's rows
  float pre[N], pre_slopes[N], pre_mixes[N], overlaps[N];
  float inverse_rms, inverse_norm;
  float along;  // mixes · their gradient, except for pre's rows
};

constexpr int PIECES = sizeof(Prepared) / sizeof(Chunk);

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

inline void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// A thread takes a token. Each block leaves a row of partial sums for base and scale.
extern "C" __global__ void __launch_bounds__(PREPARERS)
    mhc_prepare(const float* post, const float* comb, const float* base, const float* scale, const Moments* moments,
                const float* d_next_post, const float* d_next_comb, Chunk* prepared, float* d_base_scale, int tokens,
                float norm_eps, float map_eps, float projection_eps) {
  __shared__ Prepared results[PREPARERS];
  __shared__ float warp_sums[PREPARERS / 32][STRIP];
  asm volatile("griddepcontrol.launch_dependents;");
  const Index first = Index(blockIdx.x) * PREPARERS, token = min(first + threadIdx.x, tokens - 1ll);
  const Read read(moments[token], base, scale, {norm_eps, map_eps, projection_eps});
  Prepared& own = results[threadIdx.x];
  UNROLLED(k, WRITE_ENTRIES) reinterpret_cast<float*>(&own.write)[k] = *write_entry(post, comb, token, k);
  UNROLLED(i, N) {
    own.pre[i] = read.pre[i], own.pre_slopes[i] = sigmoid_slope(read.logits[i]);
    own.pre_mixes[i] = read.mixes[i], own.overlaps[i] = read.overlaps[i];
  }
  own.inverse_rms = read.inverse_rms, own.inverse_norm = read.inverse_norm;

  float grads[STRIP] = {}, along = 0;  // of base, which are the logits' too, and then of scale
  if constexpr (!COLLAPSE) {
    UNROLLED(i, N) grads[N + i] = 2 * d_next_post[token * N + i] * sigmoid_slope(read.logits[N + i]);
    UNROLLED(k, N * N) grads[2 * N + k] = d_next_comb[token * (N * N) + k];
    Sinkhorn(read.logits + 2 * N, map_eps).differentiate(grads + 2 * N);
    UNROLLED(row, ROWS) if (row >= N) grads[ROWS + scale_of(row)] += grads[row] * read.mixes[row];
    along = scale[1] * grads[ROWS + 1] + scale[2] * grads[ROWS + 2];
  }
  own.along = along;
  UNROLLED(row, 8 * GROUPS)
  own.d_products[row] = row >= N && row < ROWS ? scale[scale_of(row)] * grads[row] * read.inverse_rms : 0;
  UNROLLED(k, STRIP) {
    const bool used = k >= N && k < ROWS + SCALES && k != ROWS;
    const float sum = used ? lane_sum<1, 32>(first + threadIdx.x < tokens ? grads[k] : 0) : 0;
    if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32][k] = sum;
  }
  __syncthreads();
  UNROLLED(round, PIECES)
  if (const int i = round * PREPARERS + threadIdx.x; first + i / PIECES < tokens)
    prepared[first * PIECES + i] = reinterpret_cast<Chunk*>(results)[i];
  if (threadIdx.x < STRIP) {
    float sum = 0;
    for (const auto& sums : warp_sums) sum += sums[threadIdx.x];
    d_base_scale[blockIdx.x * STRIP + threadIdx.x] = sum;
  }
}

// Each cluster leaves a row of partial sums for fn, one for the gain, and one for pre's entries of base and scale.
KERNEL mhc_backward(const Chunk* streams, const Chunk* update, const float* fn, const float* scale, const float* gain,
                    const Chunk* prepared, const Chunk* d_normed, const Chunk* d_written, Chunk* d_streams,
                    Chunk* d_update, float* d_post, float* d_comb, float* d_fn, float* d_base_scale, float* d_gain,
                    int tokens) {
  Shared& shared = dynamic_shared<Shared>();
  const Walk walk(tokens);
  const int lane = threadIdx.x % 32;

  const auto fetch_rows = [&](unsigned step) {
    if (step >= walk.steps) return;
    Stage& stage = shared.stages[step % STAGES];
    stage.streams.fetch(streams, walk, step);
    stage.update.fetch(update, walk, step);
    stage.d_normed.fetch(d_normed, walk, step);
    if (!COLLAPSE) stage.d_written.fetch(d_written, walk, step);
  };
  const auto fetch_prepared = [&](unsigned step) {
    if (step < walk.steps) for_each_item<TILE * PIECES>([&](unsigned i) {
      const int token = walk.token(step, i / PIECES);
      copy_chunk(reinterpret_cast<Chunk*>(shared.stages[step % STAGES].prepared) + i,
                 prepared + Index(min(token, tokens - 1)) * PIECES + i % PIECES, token < tokens);
    });
    commit_copies();
  };
  UNROLLED(step, STAGES - 1) fetch_rows(step);

  // Of fn and its gradient, lane 4g + t holds rows 2t and 2t + 1 of each group, at column g of each pair's 8 × 8 block.
  UNROLLED(i, N) UNROLLED(group, GROUPS) {
    Chunk chunk = own_fn_chunk(fn, group, i);
    UNROLLED(pair, 4) chunk.pairs[pair] = transposed(chunk.pairs[pair]);
    shared.fn[i][group][threadIdx.x] = chunk;
  }
  shared.dots.start();
  wait_for_previous_kernel();
  UNROLLED(step, STAGES - 1) fetch_prepared(step);
  wait_for_copies<STAGES - 2>();
  sync_cluster();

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
      if (lane % 4 == 0) shared.dots.own(step).reads[i] = sum;
    }
    wait_for_copies<STAGES - 3>();
    shared.dots.send(step);

    // While the sums travel, all that does not need them.
    fetch_rows(step + STAGES - 1);
    fetch_prepared(step + STAGES - 1);
    float u[8], d_u[8], d_x[N][8];
    weighted_sum(u, own.pre, x);
    UNROLLED(e, 8) {
      const float scaled = own.inverse_norm * value_of(d_out, e);
      gain_sums[e] += scaled * u[e];
      d_u[e] = scaled * gains[e];
    }
    const auto project = [&](int group, float2 two) {
      const Pair d_products = pack(two.x, two.y), by_token = transposed(d_products);
      UNROLLED(i, N) {
        const Chunk own_fn = shared.fn[i][group][threadIdx.x];
        UNROLLED(half, 2) {
          float* grad = d_x[i] + 4 * half;
          float4 sums = {grad[0], grad[1], grad[2], grad[3]};
          // On the diagonal twice, d_products meets two pairs of fn's columns at once.
          multiply(sums, {d_products, 0, 0, d_products}, {own_fn.pairs[2 * half], own_fn.pairs[2 * half + 1]});
          grad[0] = sums.x, grad[1] = sums.y, grad[2] = sums.z, grad[3] = sums.w;
          multiply(fn_sums[i][group][half], transposed(x[i].pairs[2 * half]), transposed(x[i].pairs[2 * half + 1]), by_token);
        }
      }
    };
    const float2* d_products = reinterpret_cast<const float2*>(own.d_products) + lane % 4;
    UNROLLED(i, N) {
      const Chunk carried = COLLAPSE ? Chunk{} : stage.d_written.own(i);
      UNROLLED(e, 8) d_x[i][e] = value_of(carried, e) + own.pre[i] * d_u[e];
    }
    UNROLLED(group, GROUPS - 1) project(group + 1, d_products[4 * (group + 1)]);
    shared.dots.receive(step);
    if (step) store_d_write(step - 1);

    // The weighted sum u has the gradient inverse_norm · gain ⊙ d_normed + pull · u.
    const Dots dots = shared.dots.own_total(step);
    float pull = 0, along = own.along;
    UNROLLED(i, N) pull += own.pre[i] * dots.reads[i];
    pull *= own.inverse_norm * own.inverse_norm * own.inverse_norm * (-1.0f / WIDTH);
    float2 first_products = d_products[0];
    UNROLLED(i, N) {
      const float d_logit = (own.inverse_norm * dots.reads[i] + pull * own.overlaps[i]) * own.pre_slopes[i];
      pre_sums[i] += d_logit, pre_sums[N] += d_logit * own.pre_mixes[i];
      along += pre_scale * d_logit * own.pre_mixes[i];
      if (lane % 4 == i / 2) (i % 2 ? first_products.y : first_products.x) = pre_scale * d_logit * own.inverse_rms;
    }
    const float shrink = along * own.inverse_rms * own.inverse_rms * (-1.0f / (N * WIDTH));
    UNROLLED(i, N) UNROLLED(e, 8) d_x[i][e] = fmaf(own.pre[i] * pull, u[e], fmaf(shrink, value_of(x[i], e), d_x[i][e]));
    project(0, first_products);

    // Back through the write, in which the update is one more source beside the streams.
    Chunk rounded[N];
    UNROLLED(j, N) rounded[j] = pack(d_x[j]);
    UNROLLED(source, N + 1) {
      const float* shares = source ? own.write.comb[source - 1] : own.write.post;
      const Chunk row = source ? stage.streams.own(source - 1) : stage.update.own();
      float grad[8] = {}, d_shares[N];
      UNROLLED(j, N) UNROLLED(e, 8) grad[e] += shares[j] * d_x[j][e];
      dot_streams(d_shares, rounded, row);
      Write& d_write = shared.dots.own(step + 1).d_write;
      if (on_diagonal()) UNROLLED(j, N) (source ? d_write.comb[source - 1] : d_write.post)[j] = d_shares[j];
      if (token < tokens) {
        if (source) d_streams[(token * N + source - 1) * ROW_CHUNKS + own_row_chunk()] = pack(grad);
        else d_update[token * ROW_CHUNKS + own_row_chunk()] = pack(grad);
      }
    }
  }

  shared.dots.send(walk.steps);
  const Index cluster = blockIdx.x / CLUSTER;
  UNROLLED(i, N) UNROLLED(group, GROUPS) UNROLLED(side, 2) {
    // Neighbours in g hold every other column of a chunk. They trade, so that each stores half of it.
    const float4 low = fn_sums[i][group][0], high = fn_sums[i][group][1];
    const bool odd = own_token() % 2;
    const float4 kept = odd ? high : low, given = odd ? low : high;
    const float a = side ? kept.y : kept.x, b = __shfl_xor_sync(ALL_LANES, side ? given.y : given.x, 4);
    const float c = side ? kept.w : kept.z, d = __shfl_xor_sync(ALL_LANES, side ? given.w : given.z, 4);
    if (const int row = 8 * group + lane % 4 * 2 + side; row < ROWS)
      reinterpret_cast<float4*>(d_fn + ((cluster * ROWS + row) * N + i) * WIDTH)[own_row_chunk() / 4 * 8 + own_token()] =
          odd ? float4{b, a, d, c} : float4{a, b, c, d};
  }
  UNROLLED(e, 8) {
    const float sum = lane_sum<4, 32>(gain_sums[e]);
    if (own_token() == e) d_gain[cluster * WIDTH + 8 * own_row_chunk() + e] = sum;
  }
  // Every warp has summed the same gradients for pre, so one of them counts.
  float own_sum = 0;
  UNROLLED(k, N + 1) if (const float sum = lane_sum<4, 32>(pre_sums[k]); lane == (k < N ? k : ROWS)) own_sum = sum;
  if (block_rank() == 0 && threadIdx.x < STRIP) d_base_scale[cluster * STRIP + lane] = own_sum;
  shared.dots.receive(walk.steps);
  store_d_write(walk.steps - 1);
  if (CLUSTER > 1) sync_cluster();  // no block may leave before what it sent has landed
}

// Sums those down their rows in a fixed order, and stores the results or adds them. A block takes a strip of columns.
extern "C" __global__ void __launch_bounds__(8 * STRIP)
    mhc_totals(const float* d_fn, const float* d_base_scale, const float* d_gain, float* fn, float* base, float* scale,
               float* gain, int clusters, int map_rows, bool add) {
  constexpr int FN_STRIPS = ROWS * N * WIDTH / STRIP, GAIN_STRIPS = WIDTH / STRIP;
  __shared__ float4 parts[8][STRIP / 4];
  const int strip = blockIdx.x, column = threadIdx.x;
  const float* from = d_base_scale;
  float* to = column < ROWS ? base + column : column < ROWS + SCALES ? scale + column - ROWS : nullptr;
  int height = map_rows, pitch = STRIP;
  if (strip < FN_STRIPS) {
    from = d_fn + strip * STRIP, to = fn + strip * STRIP + column, height = clusters, pitch = FN_STRIPS * STRIP;
  } else if (const int first = (strip - FN_STRIPS) * STRIP; strip < FN_STRIPS + GAIN_STRIPS) {
    from = d_gain + first, to = gain + first + column, height = clusters, pitch = WIDTH;
  }
  wait_for_previous_kernel();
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
