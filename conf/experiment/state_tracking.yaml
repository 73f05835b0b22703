# @package _global_
# Which mixers keep a state exactly, however long the sequence. data=parity is the easier task.
defaults:
  - shared/task
  - override /data: permutations
  - _self_
