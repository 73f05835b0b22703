# The default: a laptop CPU or a 12 GB card.
name: hydra_small
pattern: MEMEREMEME*E
width: 384
vocab_size: 8192
streams: {kind: static, n: 2}
mamba: {rank: 4, state_size: 64, head_dim: 64}
m2rnn: {heads: 24, key_dim: 32, value_dim: 16}
attention: {heads: 6, kv_heads: 2, head_dim: 64, rope: true}
moe: {experts: 8, width: 256, top_k: 2, shared_width: 256, weights: mxfp4}
mlp: {width: 768}
