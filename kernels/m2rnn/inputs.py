"""The op's arguments, checked and brought to the one form that both backends take."""

from typing import NamedTuple

import torch
from torch import Tensor


class Sizes(NamedTuple):
    batch: int
    length: int
    heads: int
    key_dim: int
    value_dim: int


class Inputs(NamedTuple):
    """Only q and k may still have shared heads. q, k and v have one dtype, the other floats fp32 or wider."""

    q: Tensor  # [batch, length, q heads, K]
    k: Tensor  # [batch, length, k heads, K]
    v: Tensor  # [batch, length, heads, V]
    f: Tensor  # [batch, length, heads]
    weight: Tensor  # [heads, V, V]
    initial_state: Tensor  # [batch, heads, K, V]
    doc_ids: Tensor | None  # [batch, length], int32

    @property
    def sizes(self) -> Sizes:
        batch, length, heads, value_dim = self.v.shape
        return Sizes(batch, length, heads, self.k.shape[-1], value_dim)


def prepare(given: tuple[Tensor, ...], initial_state: Tensor | None, doc_ids: Tensor | None) -> Inputs:
    """`given` is q, k, v, f and the weight."""
    q, k, v, f, weight = given
    batch, _, heads, key_dim, value_dim = _check(given, initial_state, doc_ids)
    wide = torch.promote_types(v.dtype, torch.float32)
    if initial_state is None:
        initial_state = v.new_zeros(batch, heads, key_dim, value_dim, dtype=wide)
    v, f, weight = _unshare(v, 2, heads), _unshare(f.to(wide), 2, heads), _unshare(weight.to(wide), 0, heads)
    return Inputs(q, k, v, f, weight, initial_state.to(wide), doc_ids)


def check_doc_ids(doc_ids: Tensor | None) -> None:
    if doc_ids is not None and doc_ids.dtype != torch.int32:
        raise ValueError(f"m2rnn: doc_ids must be int32, not {doc_ids.dtype}")


def _unshare(x: Tensor, dim: int, heads: int) -> Tensor:
    return x if x.shape[dim] == heads else x.repeat_interleave(heads // x.shape[dim], dim)


def _check(given: tuple[Tensor, ...], initial_state: Tensor | None, doc_ids: Tensor | None) -> Sizes:
    q, k, v, f, weight = given
    for name, x, dims in [("q", q, 4), ("k", k, 4), ("v", v, 4), ("f", f, 3), ("weight", weight, 3)]:
        if x.dim() != dims or x.numel() == 0:
            raise ValueError(f"m2rnn: {name} must have {dims} axes, none empty, not shape {tuple(x.shape)}")
    if not (q.dtype == k.dtype == v.dtype and v.is_floating_point()):
        raise ValueError(f"m2rnn: q, k and v must have one float dtype, not {q.dtype}, {k.dtype}, {v.dtype}")
    check_doc_ids(doc_ids)
    counts = (q.shape[2], k.shape[2], v.shape[2], f.shape[2], weight.shape[0])
    heads = max(counts)
    if any(heads % count for count in counts):
        raise ValueError(f"m2rnn: the heads of q, k, v, f and weight, {counts}, must each divide the largest")

    batch, length, _, key_dim = q.shape
    value_dim = v.shape[-1]
    for name, tensor, shape in [
        ("k", k, (batch, length, counts[1], key_dim)),
        ("v", v, (batch, length, counts[2], value_dim)),
        ("f", f, (batch, length, counts[3])),
        ("weight", weight, (counts[4], value_dim, value_dim)),
        ("initial_state", initial_state, (batch, heads, key_dim, value_dim)),
        ("doc_ids", doc_ids, (batch, length)),
    ]:
        if tensor is not None and tensor.shape != shape:
            raise ValueError(f"m2rnn: {name} must have shape {shape}, not {tuple(tensor.shape)}")
        if tensor is not None and tensor.device != q.device:
            raise ValueError(f"m2rnn: {name} is on {tensor.device}, and q on {q.device}")
    return Sizes(batch, length, heads, key_dim, value_dim)
