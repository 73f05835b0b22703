model:
  name: hydra_tiny
  pattern: MER-*
  width: 32
  vocab_size: 280
  norm: rmsnorm
  streams:
    kind: static
    'n': 2
    sinkhorn_iterations: null
    recompute: false
  mamba:
    rank: 2
    state_size: 16
    head_dim: 16
    expand: 2
    groups: 1
    rope_fraction: 0.5
    min_decay_rate: 0.0001
    output_norm: false
  m2rnn:
    heads: 2
    key_dim: 16
    value_dim: 16
    query_heads: 1
    key_heads: 1
    conv_width: 4
    bias: false
    skip: true
    clip: 1.0
    clip_rule: carry
    norm_eps: 1.0e-05
  attention:
    heads: 2
    kv_heads: 1
    head_dim: 16
    rope: true
    rope_base: 10000.0
  moe:
    experts: 2
    width: 32
    top_k: 1
    shared_width: 16
    weights: mxfp4
    scale_rule: even
    quantise_from_step: 0
    balance: bias
    bias_rate: 0.001
    aux_weight: 0.01
  mlp:
    width: 16
kernels:
  mhc: auto
  mamba3: auto
  m2rnn: auto
  experts: auto
  loss: auto
compile:
  mode: none
  cuda_graphs: true
data:
  kind: files
  path: corpus.jsonl
  weight: null
  column: text
  max_tokens: null
  max_document_mb: 10.0
  format: null
  encoding: null
  delimiter: null
  quoted: true
  text_unit: auto
  config: null
  split: train
  revision: null
  blend: []
  tokenizer: null
  eod_token: null
  validation_fraction: 0.02
  cache_dir: null
task:
  name: null
  items: 3
  pairs: 8
  symbols: 32
  test_lengths:
  - 1
  - 2
  - 4
  - 8
match:
  by: none
  target: null
  adjust:
  - model.moe.width
  - model.moe.shared_width
  - model.mlp.width
train:
  steps: 8
  tokens: null
  seq_len: 16
  batch_size: 4
  micro_batch_size: 4
  recompute: []
  max_skipped_steps: 5
  memory_cap_gib: null
  take_turns: false
optim:
  name: adamw
  lr: 0.005
  beta1: 0.9
  beta2: 0.95
  eps: 1.0e-08
  momentum: 0.95
  weight_decay: 0.1
  clip_norm: 1.0
  schedule: cosine
  warmup_steps: 0
  decay_fraction: 0.2
  final_lr_fraction: 0.1
parallel:
  ep: 1
  shard: all
eval:
  every: 50
  tokens: 4096
  sample: false
checkpoint:
  every: 50
  keep: 3
logger:
  name: none
  project: hydralm
  entity: null
  group: null
  health_every: 50
seed: 0
device: cpu
run_dir: stopped-init-from
init_from: export
profile: false
