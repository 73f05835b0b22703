"""What a rank holds for a model's weights, and what it sends to the other ranks in a step."""

from typing import NamedTuple

import torch
from torch import nn

from hydralm.config.schema import RunConfig
from hydralm.kernels.mxfp4 import BLOCK
from hydralm.model.expert_bank import ExpertBank
from hydralm.model.linear import Linear
from hydralm.parallel.layout import Layout

FP32 = 4
MXFP4 = 1 / 2 + 1 / BLOCK  # bytes a weight, with its block's scale


class Weights(NamedTuple):
    """How many there are of each kind, over all ranks."""

    dense: int
    matrices: int  # those of the dense ones that Muon takes
    experts: int
    masters: int  # those of the experts' that train
    packed_bytes: int  # the copy of the experts that the kernels read, if it is not the masters

    @classmethod
    def of(cls, part: nn.Module, dtype: torch.dtype) -> "Weights":
        banks = [module for module in part.modules() if isinstance(module, ExpertBank)]
        masters = sum(parameter.numel() for bank in banks for parameter in bank.parameters())
        cast = 0 if dtype == torch.float32 else dtype.itemsize
        return cls(
            dense=sum(parameter.numel() for parameter in part.parameters()) - masters,
            matrices=sum(module.weight.numel() for module in part.modules() if isinstance(module, Linear)),
            experts=sum(bank.weight_count for bank in banks),
            masters=masters,
            packed_bytes=sum(int(bank.weight_count * (MXFP4 if bank.quantised else cast)) for bank in banks),
        )

    def owned(self, layout: Layout) -> int:
        """The parameters that one rank updates."""
        return self.dense // layout.shard + self.masters // layout.expert_owners

    def owned_matrices(self, layout: Layout) -> int:
        return self.matrices // layout.shard + self.masters // layout.expert_owners


class State(NamedTuple):
    """Bytes that one rank holds for the whole run."""

    weights: int
    gradients: int
    optimizer: int


def state_of(weights: Weights, layout: Layout, optimizer: str) -> State:
    owned = weights.owned(layout)
    gathered = weights.packed_bytes // layout.ep if layout.expert_shard > 1 else 0
    moments = 2 * owned - (weights.owned_matrices(layout) if optimizer == "muon" else 0)
    packed = weights.packed_bytes // layout.expert_owners + gathered
    return State(weights=FP32 * owned + packed, gradients=FP32 * owned, optimizer=FP32 * moments)


class Traffic(NamedTuple):
    """Bytes that one rank sends in one optimizer step, with ring collectives and balanced routing."""

    dense_weights: int  # all-gather, in each forward and each backward pass
    dense_gradients: int  # reduce-scatter in each pass; all-reduce over the replicas once
    expert_weights: int  # all-gather of the packed bytes, once
    expert_gradients: int  # as for the dense ones
    tokens: int  # all-to-all, out and back, in each forward and each backward pass
    muon_updates: int  # all-gather of the dense matrices' updates, once


def traffic_of(weights: Weights, layout: Layout, config: RunConfig, passes: int, slot_bytes: int) -> Traffic:
    """`slot_bytes` is the size of the rows that one rank routes in a step, over all MoE layers."""

    def gathering(shard_bytes: int, ranks: int) -> int:
        """A reduce-scatter sends as much."""
        return (ranks - 1) * shard_bytes

    def reducing(shard_bytes: int, shards: int, owners: int) -> int:
        replicas = layout.ranks // owners
        return passes * gathering(shard_bytes, shards) + 2 * gathering(shard_bytes // replicas, replicas)

    shard, peers, owners = layout.shard, layout.expert_shard, layout.expert_owners
    dense, masters = FP32 * weights.dense // shard, FP32 * weights.masters // owners
    exchanges = 6 if "moe" in config.train.recompute else 4
    matrices = weights.matrices if config.optim.name == "muon" else 0
    return Traffic(
        dense_weights=2 * passes * gathering(dense, shard),
        dense_gradients=reducing(dense, shard, shard),
        expert_weights=gathering(weights.packed_bytes // owners, peers),
        expert_gradients=reducing(masters, peers, owners),
        tokens=exchanges * gathering(slot_bytes // layout.ep, layout.ep),
        muon_updates=gathering(FP32 * matrices // shard, shard),
    )
