// One sublayer's write into dynamic bf16 streams and the next one's read, with its RMSNorm and maps, in one pass.
// A collapse stores neither the streams nor any maps.

#include "mhc_maps.cuh"

struct Stage {
  Rows<N> streams;
  Rows<1> update;
  Write writes[TILE];
};

struct Shared {
  Stage stages[STAGES];
  Reduction<Moments> moments;
};

KERNEL mhc_forward(const Chunk* streams, const Chunk* update, const float* post, const float* comb, const float* fn,
                   const float* base, const float* scale, const float* gain, Chunk* normed, Moments* moments,
                   Chunk* written, float* next_pre, float* next_post, float* next_comb, int tokens, float norm_eps,
                   float map_eps, float projection_eps) {
  Shared& shared = dynamic_shared<Shared>();
  const Walk walk(tokens);
  const Epsilons eps = {norm_eps, map_eps, projection_eps};

  const auto fetch = [&](unsigned step) {
    if (step < walk.steps) {
      Stage& stage = shared.stages[step % STAGES];
      stage.streams.fetch(streams, walk, step);
      stage.update.fetch(update, walk, step);
      for_each_item<TILE * WRITE_ENTRIES>([&](unsigned i) {
        const int place = i / WRITE_ENTRIES, entry = i % WRITE_ENTRIES, token = walk.token(step, place);
        copy_float(reinterpret_cast<float*>(&stage.writes[place]) + entry,
                   write_entry(post, comb, min(token, tokens - 1), entry), token < tokens);
      });
    }
    commit_copies();
  };
  UNROLLED(step, STAGES) fetch(step);

  Chunk own_fn[GROUPS][N];
  float gains[8];
  UNROLLED(group, GROUPS) UNROLLED(i, N) own_fn[group][i] = own_fn_chunk(fn, group, i);
  load_floats(gains, gain + 8 * own_row_chunk());
  shared.moments.start();
  wait_for_copies<STAGES - 1>();
  sync_cluster();

  for (unsigned step = 0; step < walk.steps; ++step) {
    const Stage& stage = shared.stages[step % STAGES];
    const Index token = walk.token(step, own_token());

    Chunk x[N];
    write_streams(x, stage.streams, stage.update, stage.writes[own_token()]);
    Moments& part = shared.moments.own(step);
    UNROLLED(group, GROUPS) {
      float4 even = {}, odd = {};  // each has a use for only one of the two streams that it is given
      UNROLLED(i, N) multiply_rows(i % 2 ? odd : even, x, i - i % 2, own_fn[group][i]);
      reinterpret_cast<float2*>(part.products)[4 * group + threadIdx.x % 4] = {even.x + odd.z, even.y + odd.w};
    }
    float gram[N][N];
    UNROLLED(i, N) dot_streams(gram[i], x, x[i]);
    if (on_diagonal()) UNROLLED(i, N) UNROLLED(j, N) if (j <= i) part.gram[Moments::at(i, j)] = gram[i][j];
    wait_for_copies<STAGES - 2>();
    shared.moments.send(step);
    fetch(step + STAGES);
    if (!COLLAPSE && token < tokens) UNROLLED(i, N) written[(token * N + i) * ROW_CHUNKS + own_row_chunk()] = x[i];
    shared.moments.receive(step);

    const Read read(shared.moments.own_total(step), base, scale, eps);
    float u[8];
    weighted_sum(u, read.pre, x);
    UNROLLED(e, 8) u[e] *= read.inverse_norm * gains[e];
    if (token < tokens) normed[token * ROW_CHUNKS + own_row_chunk()] = pack(u);

    constexpr int FLOATS = Reduction<Moments>::FLOATS;
    for_each_item<TILE * FLOATS, CLUSTER>([&](unsigned i) {
      if (walk.token(step, i / FLOATS) < tokens)
        reinterpret_cast<float*>(moments + walk.token(step, 0))[i] = shared.moments.total(step, i / FLOATS, i % FLOATS);
    });
  }

  // Sinkhorn is one long chain of small steps, so it waits until each thread can take a token of its own.
  sync_cluster();
  if constexpr (!COLLAPSE)
    for (int index = (threadIdx.x / 32 * CLUSTER + block_rank()) * 32 + threadIdx.x % 32; index < walk.steps * TILE;
         index += THREADS * CLUSTER) {
      const Index token = walk.token(index / TILE, index % TILE);
      if (token >= tokens) continue;
      const Read read(moments[token], base, scale, eps);
      Sinkhorn sinkhorn(read.logits + 2 * N, eps.map);
      sinkhorn.run();
      UNROLLED(i, N) next_pre[token * N + i] = read.pre[i], next_post[token * N + i] = 2 * sigmoid(read.logits[N + i]);
      UNROLLED(k, N * N) next_comb[token * (N * N) + k] = sinkhorn.matrix[k];
    }
}
