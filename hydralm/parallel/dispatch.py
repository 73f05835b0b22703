"""Expert parallelism: tokens travel to their experts' ranks by all-to-all, and the results travel back."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Experts = Callable[[Tensor, Tensor, Tensor], Tensor]


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup
    ) -> Tensor:
        ctx.way_back = (received, sent, group)
        arrived = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=group)
        return arrived

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _AllToAll.apply(grad, *ctx.way_back), None, None, None


def exchange_counts(counts: Tensor, group: dist.ProcessGroup) -> Tensor:
    arriving = torch.empty_like(counts)
    dist.all_to_all_single(arriving, counts, group=group)
    return arriving


def dispatch(
    x: Tensor, places: Tensor, gates: Tensor, experts: Experts, per_rank: int, group: dist.ProcessGroup
) -> Tensor:
    """`places` [tokens, k] numbers each choice as rank · per_rank + the expert's index on that rank."""
    sorted_places, order = places.flatten().sort(stable=True)
    edges = torch.arange(group.size() * per_rank + 1, device=x.device)
    leaving = torch.searchsorted(sorted_places, edges).diff()
    arriving = exchange_counts(leaving, group)
    # The layer's one wait for the host: all-to-all takes its sizes as Python integers.
    sent, received = torch.stack([leaving, arriving]).view(2, -1, per_rank).sum(-1).tolist()

    rows = _AllToAll.apply(x.index_select(0, order // places.shape[1]), sent, received, group)
    expert_ids = (edges[:-1] % per_rank).repeat_interleave(arriving, output_size=len(rows))[:, None]
    if len(rows) == 0:
        # One row of zeros, so that this rank's experts still get a gradient and join its reduction.
        rows, expert_ids = torch.cat([rows, x.new_zeros(1, x.shape[1])]), edges[:1, None]
    results = experts(rows, expert_ids, gates.new_ones(expert_ids.shape))[: sum(received)]

    returned = _AllToAll.apply(results, received, sent, group)
    slots = returned.index_select(0, order.argsort()).view(*places.shape, -1)
    return torch.bmm(gates.to(x.dtype)[:, None], slots)[:, 0]
