# Every letter, small enough for tests.
name: hydra_tiny
pattern: MER-*E
width: 64
vocab_size: 512
streams: {kind: static, n: 2}
mamba: {rank: 2, state_size: 16, head_dim: 16}
m2rnn: {heads: 4, key_dim: 16, value_dim: 16}
attention: {heads: 4, kv_heads: 2, head_dim: 16, rope: true}
moe: {experts: 4, width: 32, top_k: 2, shared_width: 32, weights: mxfp4}
mlp: {width: 128}
