# AdamW for everything. Its matrices take a lower rate than Muon's, so the other roles' multiples are higher.
name: adamw
beta1: 0.7
beta2: 0.995
eps: 1.0e-10
schedule: wsd
decay_fraction: 0.65
final_lr_fraction: 0.05
roles:
  embedding: {lr: null, weight_decay: 0}
  table: {lr: 30, weight_decay: 0}
  head: {lr: 12, weight_decay: 0.1}
  streams: {lr: 2, weight_decay: 0}
  small: {lr: 15, weight_decay: 0}
