"""FlexAttention over packed documents, with a block mask worked out from the documents' starts.

The varlen kernel would size its grid by the number of documents, which changes with every batch.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from hydralm.kernels.attention.reference import masked_attention
from hydralm.kernels.backend import Choice, choose

BLOCK = 128


def select_backend(requested: str, device: torch.device, dtype: torch.dtype, head_dim: int) -> Choice:
    on_gpu = device.type in ("cuda", "meta")
    return choose("attention", requested, device, {"triton": None if on_gpu else "needs a CUDA GPU"})


def document_attention(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, backend: str = "auto") -> Tensor:
    """Causal attention in which token t sees back to `starts[b, t]`. Shapes as in `masked_attention`."""
    if q.is_meta:  # a plan: FlexAttention refuses this device, and flash attention keeps the same tensors
        return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, is_causal=True)[0]
    if select_backend(backend, q.device, q.dtype, q.shape[-1]).backend == "torch":
        return masked_attention(q, k, v, starts, torch.arange(q.shape[2], device=q.device))
    # Outside compiled code, FlexAttention would write out every score.
    attend = _flex if torch.compiler.is_compiling() else _compiled_flex()
    return attend(q, k, v, starts)


@functools.cache
def _compiled_flex() -> Callable[..., Tensor]:
    return torch.compile(_flex, fullgraph=True)


def _flex(q: Tensor, k: Tensor, v: Tensor, starts: Tensor) -> Tensor:
    # The kernel that FlexAttention picks for short queries is meant for decoding.
    options = {"FORCE_USE_FLEX_ATTENTION": True}
    return flex_attention(q, k, v, block_mask=block_mask(starts), enable_gqa=True, kernel_options=options)  # type: ignore


def block_mask(starts: Tensor) -> BlockMask:
    padded_starts, *block_lists = _block_lists(starts)

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (padded_starts[batch, query] <= key) & (key <= query)

    names = [f"{kind}{axis}_{part}" for axis in ("kv", "q") for kind in ("", "full_") for part in _PARTS]
    lists = dict(zip(names, block_lists, strict=True))
    seq_len = starts.shape[1]
    return BlockMask(seq_lengths=(seq_len, seq_len), BLOCK_SIZE=(BLOCK, BLOCK), mask_mod=visible, **lists)  # type: ignore


_PARTS = ("num_blocks", "indices")


def _list_blocks(starts: Tensor) -> list[Tensor]:
    padded = torch.cat([starts, starts[:, -1:].expand(-1, -starts.shape[1] % BLOCK)], dim=1)
    key = torch.arange(0, padded.shape[1], BLOCK, device=starts.device)
    query = key[:, None]
    # Starts never decrease, so a block's first query sees the farthest back and its last the least far.
    touched = (key <= query) & (key + BLOCK > padded[:, None, ::BLOCK, None])
    full = (key < query) & (key >= padded[:, None, BLOCK - 1 :: BLOCK, None])
    partial = touched & ~full
    lists = [padded]
    for blocks in (partial, full, partial.mT, full.mT):
        order = blocks.to(torch.uint8).contiguous().argsort(dim=-1, descending=True, stable=True)
        lists += [blocks.sum(-1, dtype=torch.int32).contiguous(), order.int()]
    return lists


# An op, so that the compiler spends no time on these small sorts.
_block_lists = torch.library.custom_op("hydralm::attention_blocks", _list_blocks, mutates_args=())
_block_lists.register_fake(_list_blocks)
