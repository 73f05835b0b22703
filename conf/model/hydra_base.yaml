# The benchmark: one H100.
name: hydra_base
pattern: MEMEMEREMEMEME*EMEMEMEREMEMEME*E
width: 1024
vocab_size: 32768
streams: {kind: dynamic, n: 4}
mamba: {rank: 4, state_size: 128, head_dim: 64}
m2rnn: {heads: 64, key_dim: 64, value_dim: 16}
attention: {heads: 8, kv_heads: 2, head_dim: 128, rope: false}
moe: {experts: 32, width: 512, top_k: 4, shared_width: 512, weights: mxfp4}
mlp: {width: 2560}
