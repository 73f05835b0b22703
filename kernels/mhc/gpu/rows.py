"""Addressing the rows of strided [B,T,d] and [B,T,n,d] tensors by a flat token index."""

import triton
import triton.language as tl
from torch import Tensor


def strided(rows: Tensor) -> tuple[Tensor, tuple[int, int, int]]:
    """A kernel's two arguments for a tensor: itself, and its (gap, token, stream) strides.

    The gap is how much further the next sequence starts than the next token would. Unlike the batch
    stride it is 0 at every length when the tensor is dense, so Triton does not specialise anew.
    """
    if rows.stride(-1) != 1:
        rows = rows.contiguous()
    gap = rows.stride(0) - rows.shape[1] * rows.stride(1) if rows.shape[0] > 1 else 0
    return rows, (gap, rows.stride(1), rows.stride(2) if rows.dim() == 4 else 0)


@triton.jit
def row(
    start: tl.tensor, strides: tl.tuple, length: tl.tensor, token: tl.tensor, stream: tl.tensor = 0
) -> tl.tensor:
    """Where a token's stream begins."""
    sequence = (token // length).to(tl.int64)
    return (
        start
        + sequence * strides[0]
        + token.to(tl.int64) * strides[1]
        + tl.cast(stream, tl.int64) * strides[2]
    )


@triton.jit
def load_wide(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def load_shares(start: tl.tensor, N: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tensor:
    """One value for each stream, as a column. Loaded in two dimensions, each would be fetched 8 times."""
    stream = tl.arange(0, BLOCK_N)
    return load_wide(start + stream, stream < N)[:, None]
