"""The letters of `model.pattern`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from hydralm.model.mixers.attention import Attention
from hydralm.model.mixers.m2rnn import M2RNN
from hydralm.model.mixers.mamba3 import Mamba3
from hydralm.model.mixers.mlp import MLP
from hydralm.model.mixers.moe import MoE

__all__ = ["MIXERS", "MixerKind"]


class MixerKind(NamedTuple):
    name: str  # its entry in ModelConfig, and the name of its region
    module: Callable[..., nn.Module]
    op: str | None = None  # its entry in KernelConfig, if it takes a backend
    # Forward FLOPs a token that no weight matrix accounts for, from its config, the width and the length.
    mixing_flops: Callable[[Any, int, int], int] = lambda config, width, seq_len: 0


MIXERS = {
    "M": MixerKind(
        "mamba", Mamba3, "mamba3", lambda c, width, _: 4 * c.rank * c.expand * width * c.state_size
    ),
    "R": MixerKind(
        "m2rnn", M2RNN, "m2rnn", lambda c, *_: 2 * c.heads * c.key_dim * c.value_dim * (c.value_dim + 2)
    ),
    "*": MixerKind("attention", Attention, None, lambda c, _, seq_len: 2 * c.heads * c.head_dim * seq_len),
    "E": MixerKind("moe", MoE, "experts"),
    "-": MixerKind("mlp", MLP),
}
