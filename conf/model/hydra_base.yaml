# For one H100.
defaults: [hydra, _self_]
name: hydra_base
depth: 16
pattern: MEMEMEREMEMEME*EMEMEMEREMEMEME*E
vocab_size: 32768
streams: {kind: dynamic, n: 4, sinkhorn_iterations: null}
logit_cap: 15
# The gains of the match embedding and of larger tables are measured only in small models.
embedding: {match_window: 0, ngram_rows: 500_000}
mamba: {rank: 4, state_size: 128, head_dim: 64, expand: 2}
m2rnn: {key_dim: 64}
attention: {kv_heads: 2, rope: false}
moe: {experts: 32, width: 512, top_k: 4, shared_width: 768}
