# @package _global_
# What the kernels gain together, and what is lost by switching each one off. The loss should not move.
defaults:
  - shared/text
  - _self_
hydra:
  sweeper:
    params:
      kernels: torch,auto,{mhc:torch},{mamba3:torch},{m2rnn:torch},{experts:torch},{loss:torch}
