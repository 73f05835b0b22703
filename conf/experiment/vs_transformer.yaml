# @package _global_
# A Transformer, with and without M2RNN for half its attention, and with and without four streams.
defaults:
  - shared/text
  - override /model: transformer_small
  - _self_
hydra:
  sweeper:
    params:
      model.pattern: "*-*-*-*-*-*-,R-*-R-*-R-*-"
      model.streams: "{kind:none,n:1},{kind:dynamic,n:4}"
