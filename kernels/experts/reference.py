"""Routed experts in plain PyTorch.

A slot is one of a token's k choices. Sorting the slots by expert gives each expert one segment of
rows, whose length is known only on the device. The two products over segments are custom ops, so
that a compiled graph does not depend on those lengths.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from hydralm.kernels.experts.weights import ExpertWeights


def routed_experts(
    x: Tensor, expert_ids: Tensor, gates: Tensor, gate_up: ExpertWeights, down: ExpertWeights
) -> Tensor:
    order, ends, known = _sort_slots(expert_ids, gate_up.shape[0])
    tokens = order // expert_ids.shape[1]
    exact = torch.promote_types(x.dtype, torch.float32)
    slot_gates = torch.where(known, gates, torch.nan).flatten().index_select(0, order)

    both = segment_linear(x.index_select(0, tokens), gate_up.dense(x.dtype), gate_up.master, ends)
    gate, up = both.to(exact).unflatten(1, (-1, 2)).unbind(2)
    # A CPU vectorises silu only over contiguous values.
    hidden = (F.silu(gate.contiguous()) * up * slot_gates[:, None]).to(x.dtype)
    rows = segment_linear(hidden, down.dense(x.dtype), down.master, ends)
    return _unsort(rows, order, expert_ids).sum(1)


def expert_linear(x: Tensor, expert_ids: Tensor, weights: ExpertWeights) -> Tensor:
    order, ends, known = _sort_slots(expert_ids, weights.shape[0])
    sources = order if x.ndim == 3 else order // expert_ids.shape[1]
    rows = segment_linear(x.flatten(0, -2).index_select(0, sources), weights.dense(x.dtype), None, ends)
    return torch.where(known[..., None], _unsort(rows, order, expert_ids), torch.nan)


def _sort_slots(expert_ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """The slots in order of expert, where each expert's segment ends, and which ids are in range."""
    clamped = expert_ids.clamp(0, experts - 1)
    sorted_ids, order = clamped.flatten().sort(stable=True)
    every_expert = torch.arange(experts, dtype=sorted_ids.dtype, device=sorted_ids.device)
    return order, torch.searchsorted(sorted_ids, every_expert, right=True), clamped == expert_ids


def _unsort(rows: Tensor, order: Tensor, expert_ids: Tensor) -> Tensor:
    return torch.empty_like(rows).index_copy_(0, order, rows).unflatten(0, expert_ids.shape)


def _segments(ends: Tensor) -> list[slice]:
    bounds = ends.tolist()
    return [slice(start, end) for start, end in zip([0, *bounds], bounds, strict=False)]


class PaddedSegments:
    """Segments padded to whole pages of equal length: static shapes, so a GPU never waits for the host."""

    def __init__(self, ends: Tensor, rows: int) -> None:
        experts = len(ends)
        self.length = rows // (32 * experts) * 16 + 16
        self.pages = rows // self.length + experts
        counts = ends.diff(prepend=ends.new_zeros(1))
        padding = -counts % self.length
        row, page = (torch.arange(n, device=ends.device) for n in (rows, self.pages))
        self.places = row + (padding.cumsum(0) - padding)[torch.searchsorted(ends, row, right=True)]
        padded_ends = ends + padding.cumsum(0)
        self.owners = torch.searchsorted(padded_ends, page * self.length, right=True).clamp(max=experts - 1)

    def pad(self, rows: Tensor) -> Tensor:
        padded = rows.new_zeros(self.pages * self.length, rows.shape[1]).index_copy_(0, self.places, rows)
        return padded.unflatten(0, (self.pages, self.length))

    def linear(self, rows: Tensor, weight: Tensor) -> Tensor:
        return (self.pad(rows) @ weight[self.owners].mT).flatten(0, 1)[self.places]

    def add_outer(self, left: Tensor, right: Tensor, total: Tensor) -> Tensor:
        products = self.pad(left).mT @ self.pad(right)
        return total.index_put_((self.owners,), products.to(total.dtype), accumulate=True)


@torch.library.custom_op("hydralm::segment_linear", mutates_args=())
def segment_linear(rows: Tensor, weight: Tensor, master: Tensor | None, ends: Tensor) -> Tensor:
    """rows · weight[e]ᵀ in each segment e. The weight's gradient goes to `master`."""
    if rows.device.type != "cpu":
        return PaddedSegments(ends, len(rows)).linear(rows, weight)
    out = rows.new_empty(len(rows), weight.shape[1])
    for matrix, segment in zip(weight, _segments(ends), strict=True):
        torch.mm(rows[segment], matrix.T, out=out[segment])
    return out


@torch.library.custom_op("hydralm::segment_outer", mutates_args=())
def segment_outer(left: Tensor, right: Tensor, ends: Tensor, dtype: torch.dtype) -> Tensor:
    """leftᵀ · right in each segment, stacked."""
    if left.device.type != "cpu":
        total = left.new_zeros(len(ends), left.shape[1], right.shape[1], dtype=dtype)
        return PaddedSegments(ends, len(left)).add_outer(left, right, total)
    return torch.stack([left[segment].T @ right[segment] for segment in _segments(ends)]).to(dtype)


@segment_linear.register_fake
def _(rows: Tensor, weight: Tensor, master: Tensor | None, ends: Tensor) -> Tensor:
    return rows.new_empty(rows.shape[0], weight.shape[1])


@segment_outer.register_fake
def _(left: Tensor, right: Tensor, ends: Tensor, dtype: torch.dtype) -> Tensor:
    return left.new_empty(ends.shape[0], left.shape[1], right.shape[1], dtype=dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, weight, master, ends = inputs
    ctx.master_dtype = master.dtype if master is not None and master.requires_grad else None
    ctx.save_for_backward(rows if ctx.master_dtype else None, weight, ends)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    rows, weight, ends = ctx.saved_tensors
    grad_master = segment_outer(grad, rows, ends, ctx.master_dtype) if ctx.master_dtype else None
    return segment_linear(grad, weight.mT, None, ends), None, grad_master, None


segment_linear.register_autograd(_differentiate, setup_context=_save)


@register_flop_formula(torch.ops.hydralm.segment_linear)
def _(rows: torch.Size, weight: torch.Size, *args: Any, **kwargs: Any) -> int:
    return 2 * rows[0] * weight[1] * weight[2]


@register_flop_formula(torch.ops.hydralm.segment_outer)
def _(left: torch.Size, right: torch.Size, *args: Any, **kwargs: Any) -> int:
    return 2 * left[0] * left[1] * right[1]
