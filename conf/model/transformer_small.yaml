# A dense baseline with the active parameters of hydra_small.
defaults: [hydra_small, _self_]
name: transformer_small
pattern: "*-*-*-*-*-*-"
streams: {kind: none}
attention: {rope: true}
mlp: {width: 1216}
