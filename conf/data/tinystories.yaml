# Short stories in a small vocabulary, which small models learn to write.
kind: hf
path: roneneldan/TinyStories
split: train
validation_fraction: 0.005
