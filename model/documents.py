"""Packed documents, described by int32 ids of shape [batch, seq]."""

import torch
from torch import Tensor

__all__ = ["document_starts", "ids_from_cu_seqlens"]


def document_starts(doc_ids: Tensor) -> Tensor:
    """For each token, the position in its row of its document's first token."""
    positions = torch.arange(doc_ids.shape[1], device=doc_ids.device, dtype=torch.int32)
    opens = doc_ids != doc_ids.roll(1, dims=1)
    return torch.where(opens, positions, 0).cummax(dim=1).values


def ids_from_cu_seqlens(cu_seqlens: Tensor, batch_size: int, seq_len: int) -> Tensor:
    """Document ids from running totals of tokens, counted through the rows in order."""
    positions = torch.arange(batch_size * seq_len, device=cu_seqlens.device, dtype=cu_seqlens.dtype)
    return torch.bucketize(positions, cu_seqlens[1:], right=True, out_int32=True).view(batch_size, seq_len)
