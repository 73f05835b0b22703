"""A model's size, and the FLOPs that MFU counts."""

from torch import nn

from hydralm.model.mixer import Size
from hydralm.model.stack import HydraLM

__all__ = ["Size", "flops_per_token", "size_of"]


def size_of(model: HydraLM, part: nn.Module | None = None) -> Size:
    """The size of the model, or of one part of it."""
    return Size.of(model if part is None else part)


def flops_per_token(model: HydraLM, seq_len: int) -> int:
    """Forward and backward, without activation checkpointing or the extra work of chunked forms."""
    mixing = sum(mixer.flops_per_token(seq_len) for mixer in model.mixers)
    return 3 * (2 * size_of(model).active_parameters + mixing)
