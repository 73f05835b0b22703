# @package _global_
# All that would otherwise follow the device is pinned. The budget is within one pass over data=stdlib.
defaults:
  - sweep
  - override /data: stdlib
  - _self_
train: {seq_len: 512, batch_size: 16, tokens: 2_457_600}
eval: {tokens: 65_536}
