# A dense baseline for hydra_small.
defaults: [transformer, _self_]
name: transformer_small
depth: 5
