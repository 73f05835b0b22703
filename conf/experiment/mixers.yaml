# @package _global_
# Each mixer alone, and the hybrid. The feed-forward layers grow until each arm is as large as Mamba's.
defaults:
  - shared/text
  - _self_
model: {pattern: MEMEMEMEMEME}
match: {by: active_parameters}
hydra:
  sweeper:
    params:
      model.pattern: "*E*E*E*E*E*E,MEMEMEMEMEME,RERERERERERE,MEMEREMEME*E"
