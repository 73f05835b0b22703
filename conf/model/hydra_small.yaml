# The default: a laptop CPU or a 12 GB card.
defaults: [hydra, _self_]
name: hydra_small
depth: 5
m2rnn: {heads: 16}
moe: {shared_width: 640}
