// What both directions of the fused mHC write and read share: who holds which values, and how they are summed (sm_90).
// Macros: N, WIDTH, ITERATIONS (of Sinkhorn; 0 for a collapse), CLUSTER, BLOCKS (for each multiprocessor), STAGES,
// SHARED_BYTES.
//
// A cluster walks over tiles of 8 tokens, and its blocks share out the columns. Lane 4g + t of a warp holds token g
// and, of every stream, chunk t of the warp's four. That is how mma lays out its operands, up to the columns' order.
#pragma once

using Index = long long;
using Pair = unsigned;  // two bf16 values

struct alignas(16) Chunk {
  Pair pairs[4];
};

constexpr bool COLLAPSE = ITERATIONS == 0;
constexpr int TILE = 8;
constexpr int ROW_CHUNKS = WIDTH / 8, CHUNKS = ROW_CHUNKS / CLUSTER;
constexpr int PITCH = CHUNKS | 4;  // puts neighbouring tokens in different banks
constexpr int THREADS = TILE * CHUNKS, WARPS = THREADS / 32;
constexpr int ROWS = COLLAPSE ? N : N * (N + 2), GROUPS = (ROWS + 7) / 8;  // of fn
constexpr int WRITE_ENTRIES = N + N * N;
constexpr unsigned ALL_LANES = ~0u;

#if CLUSTER > 1
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) __cluster_dims__(CLUSTER, 1, 1)
#else
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
#endif
#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

// One token's maps for a write, or their gradients.
struct alignas(16) Write {
  float post[N], comb[N][N];
};

// The entries of a `Write`, in the two tensors that hold them.
template <class Float>
inline Float* write_entry(Float* post, Float* comb, Index token, int entry) {
  return entry < N ? post + token * N + entry : comb + token * (N * N) + entry - N;
}

inline int block_rank() { return blockIdx.x % CLUSTER; }
inline int own_token() { return threadIdx.x % 32 / 4; }
inline int own_chunk() { return threadIdx.x / 32 * 4 + threadIdx.x % 4; }
inline int own_row_chunk() { return block_rank() * CHUNKS + own_chunk(); }

// Shares out COUNT items over the threads of a block, or of `SHARERS` blocks of its cluster.
template <int COUNT, int SHARERS = 1, class Visit>
inline void for_each_item(Visit visit) {
  UNROLLED(round, (COUNT - 1) / (THREADS * SHARERS) + 1)
  if (const unsigned i = (round * SHARERS + blockIdx.x % SHARERS) * THREADS + threadIdx.x; i < COUNT) visit(i);
}

// The tiles of this cluster. They go last to first: the products on either side go the other way, and share L2.
struct Walk {
  int tokens, first, stride, steps;

  explicit Walk(int tokens) : tokens(tokens), stride(gridDim.x / CLUSTER * TILE) {
    first = ((tokens - 1) / TILE - int(blockIdx.x / CLUSTER)) * TILE;
    steps = first / stride + 1;
  }

  int token(int step, int place) const { return first - step * stride + place; }
};

inline unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

template <class Layout>
inline Layout& dynamic_shared() {
  static_assert(sizeof(Layout) <= SHARED_BYTES);
  extern __shared__ Chunk shared[];
  return *reinterpret_cast<Layout*>(shared);
}

// What is not `present` arrives as zeros.
inline void copy_chunk(void* to, const void* from, bool present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(16 * present)
               : "memory");
}

inline void copy_float(float* to, const float* from, bool present) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)), "l"(from), "r"(4 * present)
               : "memory");
}

inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING>
inline void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// This block's columns of a tile, from a tensor [tokens, COUNT, WIDTH].
template <int COUNT>
struct Rows {
  Chunk chunks[COUNT][TILE][PITCH];

  void fetch(const Chunk* tensor, const Walk& walk, int step) {
    const int place = threadIdx.x / CHUNKS, chunk = threadIdx.x % CHUNKS, token = walk.token(step, place);
    const Chunk* from = tensor + Index(min(token, walk.tokens - 1)) * (COUNT * ROW_CHUNKS) + block_rank() * CHUNKS + chunk;
    UNROLLED(i, COUNT) copy_chunk(&chunks[i][place][chunk], from + i * ROW_CHUNKS, token < walk.tokens);
  }

  Chunk own(int i = 0) const { return chunks[i][own_token()][own_chunk()]; }
};

inline Pair pack(float low, float high) {
  Pair pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

inline Chunk pack(const float (&x)[8]) { return {pack(x[0], x[1]), pack(x[2], x[3]), pack(x[4], x[5]), pack(x[6], x[7])}; }

inline float value_of(const Chunk& chunk, int e) {
  return __uint_as_float(e % 2 ? chunk.pairs[e / 2] & 0xffff0000u : chunk.pairs[e / 2] << 16);
}

inline void load_floats(float (&x)[8], const float* from) {
  UNROLLED(half, 2) {
    const float4 four = reinterpret_cast<const float4*>(from)[half];
    x[4 * half] = four.x, x[4 * half + 1] = four.y, x[4 * half + 2] = four.z, x[4 * half + 3] = four.w;
  }
}

// Lane 4g + t gets row g of a group of fn's rows, at its own chunk of a stream.
inline Chunk own_fn_chunk(const float* fn, int group, int stream) {
  float values[8];
  load_floats(values, fn + (min(8 * group + own_token(), ROWS - 1) * N + stream) * WIDTH + 8 * own_row_chunk());
  return pack(values);
}

// Both directions must round the written streams alike, since the backward one writes them again.
inline void write_streams(Chunk (&written)[N], const Rows<N>& streams, const Rows<1>& update, const Write& maps) {
  const Write write = maps;
  const Chunk y = update.own();
  Chunk x[N];
  UNROLLED(i, N) x[i] = streams.own(i);
  UNROLLED(j, N) {
    float sum[8];
    UNROLLED(e, 8) {
      sum[e] = write.post[j] * value_of(y, e);
      UNROLLED(i, N) sum[e] = fmaf(write.comb[i][j], value_of(x[i], e), sum[e]);
    }
    written[j] = pack(sum);
  }
}

inline void weighted_sum(float (&u)[8], const float (&pre)[N], const Chunk (&streams)[N]) {
  UNROLLED(e, 8) {
    u[e] = pre[0] * value_of(streams[0], e);
    UNROLLED(i, N - 1) u[e] += pre[i + 1] * value_of(streams[i + 1], e);
  }
}

// sums[16, 8] += left[16, 16] @ right[16, 8], in mma's order of registers.
inline void multiply(float4& sums, uint4 left, uint2 right) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)
      : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(right.x), "r"(right.y));
}

// Lane 4g + t gets the products of token g's streams i and i + 1 with rows 2t and 2t + 1 of `right`, over a warp's columns.
inline void multiply_rows(float4& sums, const Chunk (&left)[N], int i, const Chunk& right) {
  const Pair *top = left[i].pairs, *bottom = left[min(i + 1, N - 1)].pairs;
  multiply(sums, {top[0], bottom[0], top[1], bottom[1]}, {right.pairs[0], right.pairs[1]});
  multiply(sums, {top[2], bottom[2], top[3], bottom[3]}, {right.pairs[2], right.pairs[3]});
}

// The dot products of a token's streams with another of its rows, over a warp's columns, in the lane `on_diagonal`.
inline void dot_streams(float (&dots)[N], const Chunk (&left)[N], const Chunk& right) {
  UNROLLED(i, N) if (i % 2 == 0) {
    float4 sums = {};
    multiply_rows(sums, left, i, right);
    dots[i] = own_token() % 2 ? sums.y : sums.x;
    if (i + 1 < N) dots[i + 1] = own_token() % 2 ? sums.w : sums.z;
  }
}

inline bool on_diagonal() { return threadIdx.x % 4 == own_token() / 2; }

inline void sync_cluster() {
  if (CLUSTER == 1) __syncthreads();
  else asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// Adds up each token's `Sums`, a struct of floats, over all the warps of a cluster and in a fixed order.
template <class Sums>
struct Reduction {
  static constexpr int FLOATS = sizeof(Sums) / 4;
  Sums of_warps[2][WARPS][TILE], of_blocks[2][CLUSTER][TILE];  // a warp can be one step ahead of another
  unsigned long long landed[2];

  // `sync_cluster` must follow.
  void start() {
    for_each_item<2 * WARPS * TILE * FLOATS>([&](unsigned i) { reinterpret_cast<float*>(of_warps)[i] = 0; });
    if (CLUSTER > 1 && threadIdx.x == 0) {
      UNROLLED(side, 2) asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(shared_address(&landed[side])) : "memory");
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
  }

  Sums& own(unsigned step) { return of_warps[step % 2][threadIdx.x / 32][own_token()]; }

  // This is the block's barrier for all else in a step too.
  void send(unsigned step) {
    const unsigned barrier = shared_address(&landed[step % 2]);
    __syncthreads();
    if (CLUSTER > 1 && threadIdx.x == 0)
      asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "n"(sizeof(of_blocks[0])) : "memory");
    for_each_item<TILE * FLOATS / 2>([&](unsigned i) {
      float2 sum = {};
      UNROLLED(warp, WARPS) {
        const float2 part = reinterpret_cast<float2*>(of_warps[step % 2][warp])[i];
        sum.x += part.x, sum.y += part.y;
      }
      float2* to = reinterpret_cast<float2*>(of_blocks[step % 2][block_rank()]) + i;
      if (CLUSTER == 1) *to = sum;
      else UNROLLED(rank, CLUSTER)
        asm volatile("{ .reg .b32 to, landed; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 landed, %1, %2;"
                     "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [to], {%3, %4}, [landed]; }"
                     ::"r"(shared_address(to)), "r"(barrier), "r"(rank), "f"(sum.x), "f"(sum.y) : "memory");
    });
  }

  // A cluster's barrier would also wait for the stores to global memory, so each block counts the bytes that land.
  void receive(unsigned step) {
    if (CLUSTER == 1) __syncthreads();
    else
      asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again; }"
                   ::"r"(shared_address(&landed[step % 2])), "r"(step / 2 % 2) : "memory");
  }

  float total(unsigned step, int place, int entry) const {
    float sum = reinterpret_cast<const float*>(&of_blocks[step % 2][0][place])[entry];
    UNROLLED(rank, CLUSTER - 1) sum += reinterpret_cast<const float*>(&of_blocks[step % 2][rank + 1][place])[entry];
    return sum;
  }

  Sums own_total(unsigned step) const {
    Sums sums;
    UNROLLED(entry, FLOATS) reinterpret_cast<float*>(&sums)[entry] = total(step, own_token(), entry);
    return sums;
  }
};
