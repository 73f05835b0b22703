# A dense baseline with the active parameters of hydra_base.
defaults: [hydra_base, _self_]
name: transformer_base
depth: 20
pattern: ${blocks:'*-',${.depth}}
width: 1024
streams: {kind: none}
attention: {rope: true}
mlp: {width: 4352}
