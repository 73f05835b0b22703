# Existing token files, read where they lie: Megatron's .bin/.idx, or nanoGPT's or llm.c's .bin.
kind: indexed
path: null  # a .bin file, Megatron's common prefix, a folder or a glob
tokenizer: null  # the one that made them; without it there is no text and no bits per byte
