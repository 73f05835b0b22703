# Educational web pages: the start of the 10-billion-token sample. data.max_tokens=null takes it all.
kind: hf
path: HuggingFaceFW/fineweb-edu
config: sample-10BT
split: train
max_tokens: 1_000_000_000
validation_fraction: 0.002
