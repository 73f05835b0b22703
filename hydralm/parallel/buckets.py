"""Parameters that every rank keeps whole, while each updates only its share of them.

They and their gradients lie in flat buckets of one chunk per rank. Once per step a reduce-scatter gives each
rank the summed gradient of its chunk, and after the update an all-gather hands out the new weights.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from hydralm.kernels.gradients import accumulate_in_place
from hydralm.model.roles import LOOKUPS, Role
from hydralm.parallel import collectives
from hydralm.parallel.tensors import local

ALIGNMENT = 128  # elements, so that each parameter starts as an allocation of its own would


class Share(NamedTuple):
    """What one rank updates of a parameter."""

    values: Tensor  # a plain tensor, with its .grad
    whole: Tensor  # a DTensor if `values` is only a part
    copies: int  # the ranks that make this same update


class Bucket(NamedTuple):
    chunk: int  # the elements of each rank
    starts: dict[str, int]
    by_rows: bool  # it is one table, of which each rank has some rows


def plan_buckets(shapes: Mapping[str, torch.Size], roles: Mapping[str, Role], ranks: int) -> Iterator[Bucket]:
    """Tables are cut by rows. The rest stay whole, since Muon needs that, and are dealt out evenly."""
    tables = [name for name in shapes if roles[name].kind in (*LOOKUPS, "head") and len(shapes[name]) == 2]
    for name in tables:
        rows, columns = shapes[name]
        yield Bucket(math.ceil(rows / ranks) * columns, {name: 0}, by_rows=True)
    filled, places = [0] * ranks, {}
    for name in sorted(shapes, key=lambda name: -shapes[name].numel()):
        if name not in tables:
            rank = filled.index(min(filled))
            places[name] = rank, filled[rank]
            filled[rank] += math.ceil(shapes[name].numel() / ALIGNMENT) * ALIGNMENT
    if chunk := max(filled):
        yield Bucket(chunk, {name: rank * chunk + at for name, (rank, at) in places.items()}, by_rows=False)


class Buckets:
    """`mesh` is [replicas, owners]. The parameters move into the buckets, and get their gradients there."""

    def __init__(
        self, parameters: Mapping[str, nn.Parameter], roles: Mapping[str, Role], mesh: DeviceMesh
    ) -> None:
        self._replicas, self._owners = mesh.get_group(0), mesh.get_group(1)
        self._weights: list[Tensor] = []
        self.gradients: list[Tensor] = []
        self.shares: dict[str, Share] = {}
        shapes = {name: parameter.shape for name, parameter in parameters.items()}
        for bucket in plan_buckets(shapes, roles, self._owners.size()):
            device = parameters[next(iter(bucket.starts))].device
            weights, grads = (torch.zeros(self._owners.size() * bucket.chunk, device=device) for _ in "wg")
            self._weights.append(weights)
            self.gradients.append(grads)
            for name, start in bucket.starts.items():
                parameter = parameters[name]
                parameter.data = _alias(weights, start, parameter.shape).copy_(parameter.detach())
                parameter.grad = _alias(grads, start, parameter.shape)
                if bucket.by_rows:
                    self.shares[name] = _own_rows(parameter, mesh)
                elif start // bucket.chunk == self._owners.rank():
                    self.shares[name] = share_of(parameter, copies=self._replicas.size())
        accumulate_in_place(parameters.values())

    def reduce_gradients(self) -> None:
        for grads in self.gradients:
            collectives.sum_own_chunk_(grads, self._owners)
            collectives.sum_(collectives.own_chunk(grads, self._owners), self._replicas)

    def gather_weights(self) -> None:
        for weights in self._weights:
            collectives.gather_chunks_(weights, self._owners)


def share_of(parameter: Tensor, copies: int) -> Share:
    """All that this rank holds of a parameter which has its gradient."""
    assert parameter.grad is not None
    values = local(parameter)
    values.grad = local(parameter.grad)
    return Share(values, parameter, copies)


def _own_rows(table: Tensor, mesh: DeviceMesh) -> Share:
    assert table.grad is not None
    count, rank = math.ceil(len(table) / mesh.size(1)), mesh.get_local_rank(1)
    values, grad = (tensor.detach()[rank * count : (rank + 1) * count] for tensor in (table, table.grad))
    whole = DTensor.from_local(
        values, mesh, [Replicate(), Shard(0)], shape=table.shape, stride=table.stride()
    )
    values.grad = grad
    return Share(values, whole, copies=mesh.size(0))


def _alias(flat: Tensor, start: int, shape: torch.Size) -> Tensor:
    """Not a view: compiled code would check views of one tensor for overlaps, and compile for each offset."""
    return torch.from_dlpack(flat[start : start + shape.numel()]).view(shape).detach()
