# @package _global_
# Seeds come first, so that a sweep that is cut short has every arm at its first seeds.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2
checkpoint: {keep: 1, before_decay: false}
eval: {sample: false}
