# @package _global_
# What compiling and CUDA graphs gain in speed, and cost at the first step.
defaults:
  - shared/text
  - _self_
hydra:
  sweeper:
    params:
      compile: none,regional,full
      compile.cuda_graphs: false,true
