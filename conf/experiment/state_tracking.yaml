# @package _global_
# Which mixers keep a state exactly, however long the sequence. data=permutations is harder.
defaults:
  - shared/task
  - override /data: parity
  - _self_
