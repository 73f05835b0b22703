# @package _global_
# Which mixers find a value by its key, however far back it is.
defaults:
  - shared/task
  - override /data: recall
  - _self_
