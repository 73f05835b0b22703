# @package _global_
# The hybrid against the Transformer in equal GPU time, on the source of the installed packages.
defaults:
  - shared/sweep
  - override /data: packages
  - _self_
match: {by: time}
train: {seq_len: 1024, seconds: 25, take_turns: true}
# The published scores are on exactly these documents.
data: {validation_documents: 0}
eval: {tokens: 1_048_576, sampling: whole}
checkpoint: {every: 0}
logger: {health_every: 0}
hydra:
  sweeper:
    params:
      model: hydra_small,transformer_small
