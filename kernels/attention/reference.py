"""Attention under a dense mask: the CPU path, and the path that reads a key/value cache."""

import torch
import torch.nn.functional as F
from torch import Tensor


def masked_attention(q: Tensor, k: Tensor, v: Tensor, first: Tensor, last: Tensor) -> Tensor:
    """Query t sees the keys from `first[b, t]` to `last[t]`, both included.

    q is [batch, heads, queries, dim]; k and v are [batch, kv_heads, keys, dim].
    """
    keys = torch.arange(k.shape[2], device=k.device)
    visible = (first[:, None, :, None] <= keys) & (keys <= last[:, None])
    return F.scaled_dot_product_attention(q, k, v, attn_mask=visible, enable_gqa=True)
