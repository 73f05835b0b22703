"""How a strided [B,T,d] or [B,T,n,d] tensor is described to a kernel."""

from torch import Tensor


def strided(rows: Tensor) -> tuple[Tensor, tuple[int, int, int]]:
    """The tensor, with adjacent columns, and its (gap, token, stream) strides.

    The gap is how much further the next sequence starts than the next token would. Unlike the batch
    stride it is 0 at every length when the tensor is dense, so Triton does not specialise anew.
    """
    if rows.stride(-1) != 1:
        rows = rows.contiguous()
    gap = rows.stride(0) - rows.shape[1] * rows.stride(1) if rows.shape[0] > 1 else 0
    return rows, (gap, rows.stride(1), rows.stride(2) if rows.dim() == 4 else 0)
