# @package _global_
# Which mixers keep a state exactly, however long the sequence. data=permutations is harder.
defaults:
  - shared/task
  - override /data: parity
  - _self_
model:
  # With the shared shape, M2RNN fits parity at the training length and fails beyond it.
  m2rnn: {key_dim: 16, value_dim: 32, conv_width: 1}
hydra:
  sweeper:
    params:
      optim.lr: 1e-3,3e-3,1e-2,3e-2
