# For eight GPUs and more.
defaults: [hydra_base, _self_]
name: hydra_large
depth: 24
pattern: MEMEMEREMEMEME*EMEMEMEREMEMEME*EMEMEMEREMEMEME*E
width: 2048
attention: {kv_heads: 4}
moe: {experts: 64, width: 640, top_k: 3, shared_width: 960}
