# @package _global_
# Two layers of one mixer at a time, matched to the largest, with nothing else to help them.
defaults:
  - sweep
  # No recipe for text: plain layers, and AdamW at one rate on a cosine.
  - override /model: null
  - override /optim: null
  - _self_
model:
  name: two_layers
  pattern: M-M-
  width: 128
  streams: {kind: none}
  mamba: {rank: 1, state_size: 64, head_dim: 64}
  m2rnn: {heads: 8, key_dim: 64}
  attention: {heads: 2, kv_heads: 2, head_dim: 64, rope: true}
  mlp: {width: 256}
match: {by: active_parameters}
train: {seq_len: 32, batch_size: 128, tokens: 4_096_000}
optim: {weight_decay: 0}
eval: {every: 0, tokens: 32_768}
hydra:
  sweeper:
    params:
      model.pattern: "*-*-,M-M-,R-R-"
      optim.lr: 3e-3,1e-2,3e-2  # whether a task is learnt at all depends on it
