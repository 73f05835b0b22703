# @package _global_
# A plain residual against mHC streams.
defaults:
  - shared/text
  - _self_
hydra:
  sweeper:
    params:
      model.streams: "{kind:none,n:1},{kind:static,n:2},{kind:dynamic,n:4}"
