# Existing Megatron .bin/.idx files, read where they lie.
kind: indexed
path: null  # their common prefix, a folder of them or a glob
tokenizer: null  # the one that made them; without it there is no text and no bits per byte
