"""What a rank holds for a model's weights, and what it sends to the other ranks per step."""

from collections import Counter
from typing import NamedTuple

import torch
from torch import nn

from hydralm.config.optim import OptimConfig
from hydralm.kernels.mxfp4 import BLOCK
from hydralm.model.expert_bank import ExpertBank
from hydralm.model.mixer import Mixer
from hydralm.model.roles import roles_of
from hydralm.parallel.layout import Layout

FP32 = 4
MXFP4 = 1 / 2 + 1 / BLOCK  # bytes a weight, with its block's scale


def expert_banks(part: nn.Module) -> list[ExpertBank]:
    """What the mixers in `part` offer for expert parallelism."""
    banks: dict[ExpertBank, ExpertBank] = {}
    for mixer in part.modules():
        if isinstance(mixer, Mixer):
            mixer.shard(lambda bank: banks.setdefault(bank, bank))
    return list(banks)


class Weights(NamedTuple):
    """How many there are of each kind, over all ranks."""

    dense: int
    masters: int  # the experts' that train
    packed_bytes: int  # the copy of the experts that the kernels read, if it is not the masters
    # How many matrices of each shape, (rows, columns), Muon orthogonalises.
    dense_matrices: Counter[tuple[int, int]]
    expert_matrices: Counter[tuple[int, int]]

    @classmethod
    def of(cls, part: nn.Module, dtype: torch.dtype, optim: OptimConfig) -> "Weights":
        banks, roles = expert_banks(part), roles_of(part)
        masters = {parameter for bank in banks for parameter in bank.parameters()}
        cast = 0 if dtype == torch.float32 else dtype.itemsize
        weights = cls(
            dense=sum(parameter.numel() for parameter in part.parameters() if parameter not in masters),
            masters=sum(master.numel() for master in masters),
            packed_bytes=sum(int(bank.weight_count * (MXFP4 if bank.quantised else cast)) for bank in banks),
            dense_matrices=Counter(),
            expert_matrices=Counter(),
        )
        for name, parameter in part.named_parameters():
            if optim.name == "muon" and roles[name].kind == "matrix":
                counts = weights.expert_matrices if parameter in masters else weights.dense_matrices
                rows, columns = parameter.shape[-2:]
                for section in roles[name].parts if optim.muon.split else (slice(None),):
                    counts[len(range(rows)[section]), columns] += parameter.shape[:-2].numel()
        return weights

    def owned(self, layout: Layout) -> int:
        """The parameters that one rank updates."""
        return self.dense // layout.shard + self.masters // layout.expert_owners

    def owned_by_muon(self, layout: Layout) -> int:
        return (
            _size(self.dense_matrices) // layout.shard + _size(self.expert_matrices) // layout.expert_owners
        )

    def muon_rows(self, layout: Layout) -> int:
        dense, experts = (
            sum(count * rows for (rows, _), count in matrices.items())
            for matrices in (self.dense_matrices, self.expert_matrices)
        )
        return dense // layout.shard + experts // layout.expert_owners


def _size(matrices: Counter[tuple[int, int]]) -> int:
    return sum(count * rows * columns for (rows, columns), count in matrices.items())


class State(NamedTuple):
    """Bytes that one rank holds for the whole run."""

    weights: int
    gradients: int
    optimizer: int


def state_of(weights: Weights, layout: Layout, optim: OptimConfig) -> State:
    owned = weights.owned(layout)
    gathered = weights.packed_bytes // layout.ep if layout.expert_shard > 1 else 0
    moments = (
        2 * owned
        - weights.owned_by_muon(layout)
        + (0 if optim.muon.beta2 is None else weights.muon_rows(layout))
    )
    packed = weights.packed_bytes // layout.expert_owners + gathered
    return State(weights=FP32 * owned + packed, gradients=FP32 * owned, optimizer=FP32 * moments)


class Traffic(NamedTuple):
    """Bytes that one rank sends in one optimizer step, with ring collectives and balanced routing."""

    dense_weights: int  # all-gather, in each forward and each backward pass
    dense_gradients: int  # reduce-scatter for each micro-batch; all-reduce over the replicas once
    expert_weights: int  # all-gather of the packed bytes, once
    expert_gradients: int  # as for the dense ones
    tokens: int  # all-to-all, out and back, in each forward and each backward pass
    muon_updates: int  # all-gather of the dense matrices' updates, once


def traffic_of(weights: Weights, layout: Layout, micro_batches: int, exchanged: int) -> Traffic:
    """`exchanged` is the size of all that one rank gives to all-to-alls in a step."""

    def gathering(shard_bytes: int, ranks: int) -> int:
        """A reduce-scatter sends as much."""
        return (ranks - 1) * shard_bytes

    def reducing(shard_bytes: int, shards: int, owners: int) -> int:
        replicas = layout.ranks // owners
        return micro_batches * gathering(shard_bytes, shards) + 2 * gathering(
            shard_bytes // replicas, replicas
        )

    shard, peers, owners = layout.shard, layout.expert_shard, layout.expert_owners
    dense, masters = FP32 * weights.dense // shard, FP32 * weights.masters // owners
    return Traffic(
        dense_weights=2 * micro_batches * gathering(dense, shard),
        dense_gradients=reducing(dense, shard, shard),
        expert_weights=gathering(weights.packed_bytes // owners, peers),
        expert_gradients=reducing(masters, peers, owners),
        tokens=gathering(exchanged // layout.ep, layout.ep),
        muon_updates=gathering(FP32 * _size(weights.dense_matrices) // shard, shard),
    )
