"""What the ops accept, for the checks of settings, which run before PyTorch is imported."""

# Each op's GPU backends, fastest first.
BACKENDS = {
    "mhc": ("cuda", "triton"),
    "mamba3": ("cuda", "triton"),
    "m2rnn": ("cuda",),
    "attention": ("cuda", "triton"),
    "experts": ("cuda", "triton"),
    "loss": ("cuda", "triton"),
    "muon": ("triton",),
    "mlp": ("cuda", "triton"),
    "rmsprop": ("triton",),
}
MAX_STREAMS = 8
CLIP_RULES = ("carry", "total")
MXFP4_BLOCK = 32
SCALE_RULES = ("even", "floor", "rceil", "deepseek")
