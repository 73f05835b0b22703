# @package _global_
# AdamW against Muon, each at its best learning rate.
defaults:
  - shared/text
  - _self_
hydra:
  sweeper:
    params:
      optim: adamw,muon
      optim.lr: 7.5e-4,1.5e-3,3e-3,6e-3,1.2e-2
