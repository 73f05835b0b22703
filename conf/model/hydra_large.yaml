# Eight GPUs and more.
name: hydra_large
pattern: MEMEMEREMEMEME*EMEMEMEREMEMEME*EMEMEMEREMEMEME*E
width: 2048
vocab_size: 32768
streams: {kind: dynamic, n: 4}
mamba: {rank: 4, state_size: 128, head_dim: 64}
m2rnn: {heads: 128, key_dim: 64, value_dim: 16}
attention: {heads: 16, kv_heads: 4, head_dim: 128, rope: false}
moe: {experts: 64, width: 640, top_k: 3, shared_width: 640, weights: mxfp4}
mlp: {width: 2560}
