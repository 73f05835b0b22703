# A dense baseline with the active parameters of hydra_base.
defaults: [hydra_base, _self_]
name: transformer_base
pattern: "*-*-*-*-*-*-*-*-*-*-*-*-*-*-*-*-*-*-*-*-"
streams: {kind: none}
attention: {rope: true}
mlp: {width: 2912}
