# @package _global_
# The hybrid against the Transformer in equal GPU time, on the source of the installed packages.
defaults:
  - shared/sweep
  - override /data: packages
  - _self_
match: {by: time}
train: {seq_len: 1024, seconds: 25, take_turns: true}
eval: {tokens: 1_048_576}
checkpoint: {every: 0}
logger: {health_every: 0}
hydra:
  sweeper:
    params:
      model: hydra_small,transformer_small
