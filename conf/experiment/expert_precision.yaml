# @package _global_
# What training the experts in four bits costs in loss.
defaults:
  - shared/text
  - _self_
hydra:
  sweeper:
    params:
      model.moe.weights: bf16,mxfp4
