# Muon for the mixers' matrices, row-wise RMSprop for the lookup tables, and AdamW for the rest.
# docs/recipe.md explains it.
name: muon
tables: rmsprop
beta1: 0.8
beta2: 0.995
momentum: 0.9
eps: 1.0e-10
weight_decay: null
schedule: wsd
decay_fraction: 0.65
final_lr_fraction: 0.05
roles:
  embedding: {lr: null, weight_decay: 0}
  table: {lr: 15, weight_decay: 0}
  head: {lr: 1, weight_decay: 0.01}
  router: {lr: 0.5, weight_decay: 0}
  streams: {lr: 0.5, weight_decay: 0}
  small: {lr: 2, weight_decay: 0}
muon:
  split: true
  polynomial: polar_express
  beta2: 0.9
  cautious: true
  decay_schedule: cosine
  momentum_warmup_steps: 300
