# @package _global_
# Mamba-3 with one input and output a head (SISO), against MIMO.
defaults:
  - shared/text
  - _self_
hydra:
  sweeper:
    params:
      model.mamba.rank: 1,2,4
