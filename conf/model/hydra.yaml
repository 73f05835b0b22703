# The hybrid, with every size following from model.depth. A block is a mixer and a feed-forward layer.
name: hydra_d${.depth}
depth: 5
pattern: ${blocks:'R-*-M-*-*E',${.depth}}
width: ${multiple_of:128,${times:64,${.depth}}}
vocab_size: 8192
logit_cap: 12
streams: {kind: dynamic, n: 2, sinkhorn_iterations: 5}
init: {embedding_std: 0.8, head_std: 0.001, output_scale: 0}
embedding:
  norm: true
  ngram_orders: [2, 3, 4]
  ngram_rows: ${times:100000,${..depth}}
  ngram_width: 64
  match_window: 2048
mamba: {rank: 1, state_size: 64, head_dim: 64, expand: 1}
m2rnn:
  heads: ${times:0.0625,${..width}}
  key_dim: 32
  value_dim: 16
attention:
  heads: ${times:0.0078125,${..width}}
  kv_heads: ${.heads}
  head_dim: 128
  rope_base: 100000
  qk_norm: true
  score_gain: 1.44
  value_embedding: true
  token_shift: true
moe:
  experts: 8
  width: ${..width}
  top_k: 2
  gain: 2
  shared_width: ${times:1,${..width}}
  shared_activation: relu2
  weights: mxfp4
mlp:
  width: ${times:4,${..width}}
  activation: relu2
  token_shift: true
