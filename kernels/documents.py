"""Packed documents, described by int32 ids of shape [batch, seq]."""

import torch
import torch.nn.functional as F
from torch import Tensor

__all__ = ["PADDING_ID", "check_doc_ids", "document_starts", "ids_from_cu_seqlens"]

PADDING_ID = torch.iinfo(torch.int32).min  # a document like any other, but routers do not count its tokens


def check_doc_ids(doc_ids: Tensor | None, like: Tensor) -> None:
    """Ids of another shape could broadcast, and would then mark the wrong boundaries."""
    if doc_ids is not None and doc_ids.shape != like.shape[:2]:
        raise ValueError(f"doc_ids must be [batch, seq] = {list(like.shape[:2])}, not {list(doc_ids.shape)}")


def document_starts(doc_ids: Tensor | None, like: Tensor) -> Tensor:
    """For each token of `like` [batch, seq, ...], the position in its row of its document's first token.

    An id may come back later in a row, for a new document. Without ids, each row is one.
    """
    check_doc_ids(doc_ids, like)
    if doc_ids is None:
        return like.new_zeros(like.shape[:2], dtype=torch.int32)
    numbers = F.pad(doc_ids[:, 1:] != doc_ids[:, :-1], (1, 0)).cumsum(1).contiguous()
    return torch.searchsorted(numbers, numbers, out_int32=True)


def ids_from_cu_seqlens(cu_seqlens: Tensor, batch_size: int, seq_len: int) -> Tensor:
    """Document ids from running totals of tokens, counted through the rows in order."""
    positions = torch.arange(batch_size * seq_len, device=cu_seqlens.device, dtype=cu_seqlens.dtype)
    return torch.bucketize(positions, cu_seqlens[1:], right=True, out_int32=True).view(batch_size, seq_len)
