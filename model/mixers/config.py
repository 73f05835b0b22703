"""The settings of the built-in mixers. They stand apart so that they can be checked without PyTorch."""

from dataclasses import dataclass

from hydralm.common.settings import require, require_choice, require_non_negative, require_positive
from hydralm.kernels.choices import CLIP_RULES, MXFP4_BLOCK, SCALE_RULES

ACTIVATIONS = ("swiglu", "relu2")
WEIGHT_MODES = ("bf16", "mxfp4", "mxfp4_frozen")


@dataclass
class Mamba3Config:
    rank: int = 4  # 1 is SISO; 2 and 4 are MIMO
    state_size: int = 128
    head_dim: int = 64
    expand: int = 2  # the heads' total width over the model's
    groups: int = 1  # sets of B and C, each shared by its heads
    rope_fraction: float = 0.5  # the part of the state that rotates
    min_decay_rate: float = 1e-4  # the least −A
    output_norm: bool = False  # an RMS norm on each head, before the gate

    def check(self, width: int) -> None:
        for name in ("state_size", "head_dim", "expand", "groups", "min_decay_rate"):
            require_positive(f"model.mamba.{name}", getattr(self, name))
        require_choice("model.mamba.rank", self.rank, (1, 2, 4))
        require_choice("model.mamba.rope_fraction", self.rope_fraction, (0.5, 1.0))
        require(
            self.state_size % 2 == 0 and self.state_size >= 4,
            "model.mamba.state_size",
            self.state_size,
            "must be even and at least 4",
        )
        heads, spare = divmod(self.expand * width, self.head_dim)
        require(
            spare == 0,
            "model.mamba.head_dim",
            self.head_dim,
            f"must divide model.mamba.expand × model.width, which is {self.expand * width}",
        )
        require(heads % self.groups == 0, "model.mamba.groups", self.groups, f"must divide the {heads} heads")


@dataclass
class M2RNNConfig:
    heads: int = 64
    key_dim: int = 64
    value_dim: int = 16
    query_heads: int = 1
    key_heads: int = 1
    conv_width: int = 4
    bias: bool = False  # in the input projection and the convolution
    skip: bool = True  # add D ⊙ v to the recurrence's output
    clip: float | None = 1.0  # bounds the state's gradient, in units of summed token loss
    clip_rule: str = "carry"
    norm_eps: float = 1e-5

    def check(self, width: int) -> None:
        for name in ("heads", "key_dim", "value_dim", "query_heads", "key_heads", "conv_width", "norm_eps"):
            require_positive(f"model.m2rnn.{name}", getattr(self, name))
        for name in ("query_heads", "key_heads"):
            count, fix = getattr(self, name), f"must divide model.m2rnn.heads={self.heads}"
            require(self.heads % count == 0, f"model.m2rnn.{name}", count, fix)
        fix = "must be greater than 0, or null for no clipping"
        require(self.clip is None or self.clip > 0, "model.m2rnn.clip", self.clip, fix)
        require_choice("model.m2rnn.clip_rule", self.clip_rule, CLIP_RULES)


@dataclass
class AttentionConfig:
    heads: int = 6
    kv_heads: int = 2
    head_dim: int = 64
    rope: bool = True
    rope_base: float = 10_000.0
    window: int | None = None  # how many tokens a query sees, its own included
    qk_norm: bool = False  # an RMS norm without a gain on each query and key
    score_gain: float = 1.0  # multiplies the scores, beside 1/√head_dim
    value_embedding: bool = False  # add a learned vector for each token to v, through a gate for each head
    token_shift: bool = False  # each channel of k and v takes a learned share from the token before

    def check(self, width: int) -> None:
        for name in ("heads", "kv_heads", "rope_base", "score_gain"):
            require_positive(f"model.attention.{name}", getattr(self, name))
        if self.window is not None:
            require_positive("model.attention.window", self.window)
        fix = f"must divide model.attention.heads={self.heads}"
        require(self.heads % self.kv_heads == 0, "model.attention.kv_heads", self.kv_heads, fix)
        fits = self.head_dim % 16 == 0 and 16 <= self.head_dim <= 256
        require(fits, "model.attention.head_dim", self.head_dim, "must be a multiple of 16, from 16 to 256")


@dataclass
class MLPConfig:
    width: int = 768
    activation: str = "swiglu"
    token_shift: bool = False  # the input adds a learned share of the token before

    def check(self, width: int) -> None:
        require_positive("model.mlp.width", self.width)
        require_choice("model.mlp.activation", self.activation, ACTIVATIONS)


@dataclass
class MoEConfig:
    experts: int = 8
    width: int = 256
    top_k: int = 2
    shared_width: int = 256  # 0 for no shared expert
    weights: str = "mxfp4"
    scale_rule: str = "even"
    quantise_from_step: int = 0
    balance: str = "bias"
    bias_rate: float = 1e-3
    aux_weight: float = 1e-2
    gain: float = 1.0  # multiplies the routed experts' output
    shared_activation: str = "swiglu"

    def check(self, width: int) -> None:
        for name in ("experts", "width", "top_k", "gain"):
            require_positive(f"model.moe.{name}", getattr(self, name))
        for name in ("shared_width", "quantise_from_step", "bias_rate", "aux_weight"):
            require_non_negative(f"model.moe.{name}", getattr(self, name))
        fix = f"must be at most model.moe.experts={self.experts}"
        require(self.top_k <= self.experts, "model.moe.top_k", self.top_k, fix)
        require_choice("model.moe.balance", self.balance, ("bias", "aux_loss", "none"))
        require_choice("model.moe.shared_activation", self.shared_activation, ACTIVATIONS)
        check_bank(width, self.width, self.weights, self.scale_rule)


def check_bank(width: int, hidden: int, weights: str, scale_rule: str) -> None:
    require_choice("model.moe.weights", weights, WEIGHT_MODES)
    require_choice("model.moe.scale_rule", scale_rule, SCALE_RULES)
    for key, size in (("model.width", width), ("model.moe.width", hidden)):
        fix = f"must be a multiple of {MXFP4_BLOCK} for MXFP4 experts; or use model.moe.weights=bf16"
        require(weights == "bf16" or size % MXFP4_BLOCK == 0, key, size, fix)
