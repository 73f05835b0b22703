"""A model's size, and the FLOPs that MFU counts."""

from typing import NamedTuple

from torch import nn

from hydralm.model.expert_bank import ExpertBank
from hydralm.model.registry import MIXERS
from hydralm.model.stack import HydraLM

__all__ = ["Size", "flops_per_token", "size_of"]


class Size(NamedTuple):
    parameters: int  # frozen experts included
    active_parameters: int  # those that one token uses, without the embedding table


def size_of(model: HydraLM, part: nn.Module | None = None) -> Size:
    """The size of the model, or of one part of it."""
    total = active = 0
    for module in (part or model).modules():
        if isinstance(module, ExpertBank):
            total += module.weight_count
            active += module.weight_count * model.config.moe.top_k // model.config.moe.experts
        else:
            count = sum(parameter.numel() for parameter in module.parameters(recurse=False))
            total += count
            active += 0 if module is model.embedding else count
    return Size(total, active)


def flops_per_token(model: HydraLM, seq_len: int) -> int:
    """Forward and backward, without recomputation or the extra work of chunked forms."""
    config = model.config
    kinds = (MIXERS[letter] for letter in config.pattern)
    mixing = sum(kind.mixing_flops(getattr(config, kind.name), config.width, seq_len) for kind in kinds)
    return 3 * (2 * size_of(model).active_parameters + mixing)
