# @package _global_
# AdamW against Muon, each at its best learning rate.
defaults:
  - shared/text
  - _self_
hydra:
  sweeper:
    params:
      optim: adamw,muon
      optim.lr: 5e-4,1e-3,2e-3,4e-3,8e-3
