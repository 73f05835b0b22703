# A dense baseline with the hybrid's recipe, with every size following from model.depth.
defaults: [hydra, _self_]
name: transformer_d${.depth}
pattern: ${blocks:'*-',${.depth}}
streams: {kind: none}
