# A dense baseline for hydra_small.
defaults: [transformer, _self_]
name: transformer_small
depth: 6
mlp: {width: 1480}
