"""Grouped-query attention, with or without rotary positions."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hydralm.common.settings import require, require_positive
from hydralm.kernels.attention import document_attention, masked_attention
from hydralm.kernels.documents import document_starts
from hydralm.model.linear import Linear

__all__ = ["Attention", "AttentionConfig", "AttentionState"]


@dataclass
class AttentionConfig:
    heads: int = 6
    kv_heads: int = 2
    head_dim: int = 64
    rope: bool = True
    rope_base: float = 10_000.0

    def check(self, width: int) -> None:
        for name in ("heads", "kv_heads", "rope_base"):
            require_positive(f"model.attention.{name}", getattr(self, name))
        fix = f"must divide model.attention.heads={self.heads}"
        require(self.heads % self.kv_heads == 0, "model.attention.kv_heads", self.kv_heads, fix)
        fits = self.head_dim % 16 == 0 and 16 <= self.head_dim <= 256
        require(fits, "model.attention.head_dim", self.head_dim, "must be a multiple of 16, from 16 to 256")


class AttentionState(NamedTuple):
    keys: Tensor  # [batch, kv_heads, max_len, head_dim]
    values: Tensor
    filled: Tensor  # how many slots are in use; a tensor, so that a CUDA graph can advance it
    start: Tensor  # [batch], the slot where the current document began


class Attention(nn.Module):
    def __init__(self, width: int, config: AttentionConfig, *, residual_branches: int = 1) -> None:
        super().__init__()
        config.check(width)
        self.head_counts = (config.heads, config.kv_heads, config.kv_heads)
        self.head_dim = config.head_dim
        self.rope_base = config.rope_base if config.rope else None
        self.residual_branches = residual_branches
        self.qkv_proj = Linear(width, sum(self.head_counts) * config.head_dim)
        self.out_proj = Linear(config.heads * config.head_dim, width)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.qkv_proj.reset_parameters()
        self.out_proj.reset_as_output(self.residual_branches)

    def new_state(
        self, batch_size: int, max_len: int, device: torch.device, dtype: torch.dtype
    ) -> AttentionState:
        cache = torch.zeros(
            batch_size, self.head_counts[1], max_len, self.head_dim, device=device, dtype=dtype
        )
        start = torch.zeros(batch_size, device=device, dtype=torch.int64)
        return AttentionState(cache, cache.clone(), start.new_zeros(()), start)

    def forward(
        self, x: Tensor, doc_ids: Tensor | None = None, state: AttentionState | None = None
    ) -> Tensor:
        heads = self.qkv_proj(x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
        q, k, v = heads.split(self.head_counts, dim=1)
        slots = torch.arange(x.shape[1], device=x.device)
        starts = document_starts(doc_ids, x)
        if state is not None:
            slots = slots + state.filled
            starts = torch.where(starts == 0, state.start[:, None], starts + state.filled)
        if self.rope_base is not None:
            q, k = (_rotate(part, slots - starts, self.rope_base) for part in (q, k))

        if state is None:
            y = document_attention(q, k, v, starts)
        else:
            state.keys.index_copy_(2, slots, k)
            state.values.index_copy_(2, slots, v)
            state.filled.add_(x.shape[1])
            state.start.copy_(starts[:, -1])
            y = masked_attention(q, state.keys, state.values, starts, slots)
        return self.out_proj(y.transpose(1, 2).flatten(2))


def _rotate(x: Tensor, positions: Tensor, base: float) -> Tensor:
    """Turn coordinates (i, i + dim/2) of x [batch, heads, seq, dim] by position · base^(−2i/dim)."""
    wide = torch.promote_types(x.dtype, torch.float32)
    pairs = x.shape[-1] // 2
    angles = positions[:, None, :, None] * base ** (torch.arange(pairs, device=x.device, dtype=wide) / -pairs)
    first, second = x.to(wide).chunk(2, dim=-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1).to(x.dtype)
