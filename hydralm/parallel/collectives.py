"""Collectives between a tensor and its equal chunks, of which each rank of a group has one."""

import torch.distributed as dist
from torch import Tensor

# PyTorch 2.13 renamed these.
all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def own_chunk(whole: Tensor, group: dist.ProcessGroup) -> Tensor:
    length = len(whole) // group.size()
    return whole.narrow(0, group.rank() * length, length)


def sum_own_chunk_(whole: Tensor, group: dist.ProcessGroup) -> None:
    """This rank's chunk becomes the sum over the group."""
    if group.size() > 1:
        reduce_scatter(own_chunk(whole, group), whole, group=group)


def gather_chunks_(whole: Tensor, group: dist.ProcessGroup) -> None:
    """Every other chunk is overwritten by that of the rank which has it."""
    if group.size() > 1:
        all_gather(whole, own_chunk(whole, group), group=group)


def sum_(tensor: Tensor, group: dist.ProcessGroup) -> None:
    if group.size() > 1:
        dist.all_reduce(tensor, group=group)
