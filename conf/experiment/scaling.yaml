# @package _global_
# A ladder of depths and budgets for each family. The batch size and learning rate follow each budget.
defaults:
  - shared/sweep
  - _self_
train: {seq_len: 1024}
eval: {tokens: 262_144}
hydra:
  sweeper:
    params:
      model: transformer,hydra  # the first is the report's baseline
      model.depth: 2,4,6,8
      train.tokens_per_parameter: 4,8
