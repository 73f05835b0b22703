"""What a rank holds for a model's weights."""

from collections import Counter
from typing import NamedTuple

import torch
from torch import nn

from hydralm.config.optim import OptimConfig
from hydralm.kernels.mxfp4 import BLOCK
from hydralm.model.expert_bank import ExpertBank
from hydralm.model.mixer import Mixer
from hydralm.model.roles import Role, roles_of
from hydralm.model.stack import HydraLM
from hydralm.parallel.buckets import plan_buckets
from hydralm.parallel.layout import Layout
from hydralm.parallel.sharding import gathered_by_fsdp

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

    shapes: dict[str, torch.Size]  # of the dense parameters
    roles: dict[str, Role]
    gathered: dict[str, torch.dtype]  # those of them that FSDP would shard, and the dtypes they travel in
    masters: int  # the experts' that train
    packed_bytes: int  # the copy of the experts that the kernels read, if it is not the masters
    # How many matrices of each shape, (rows, columns), Muon orthogonalises.
    dense_matrices: Counter[tuple[int, int]]
    expert_matrices: Counter[tuple[int, int]]
    tables: list[torch.Size]  # those that RMSprop updates

    @classmethod
    def of(cls, model: HydraLM, part: nn.Module, optim: OptimConfig) -> "Weights":
        """`part` is the model, or its embedding, a layer or its head."""
        banks, roles = expert_banks(part), roles_of(part)
        masters = {parameter for bank in banks for parameter in bank.parameters()}
        units = [model.embedding, *model.layers, model.head] if part is model else [part]
        by_unit = (gathered_by_fsdp(model, unit, masters) for unit in units)
        dtypes = {parameter: dtype for parameters, dtype in by_unit for parameter in parameters}
        cast = 0 if model.dtype == torch.float32 else model.dtype.itemsize
        weights = cls(
            shapes={name: each.shape for name, each in part.named_parameters() if each not in masters},
            roles=roles,
            gathered={name: dtypes[each] for name, each in part.named_parameters() if each in dtypes},
            masters=sum(master.numel() for master in masters),
            packed_bytes=sum(int(bank.weight_count * (MXFP4 if bank.quantised else cast)) for bank in banks),
            dense_matrices=Counter(),
            expert_matrices=Counter(),
            tables=[
                p.shape for name, p in part.named_parameters() if optim.by_rmsprop(roles[name].kind, p.dim())
            ],
        )
        for name, parameter in part.named_parameters():
            if optim.name == "muon" and roles[name].kind == "matrix":
                counts = weights.expert_matrices if parameter in masters else weights.dense_matrices
                rows, columns = parameter.shape[-2:]
                for section in roles[name].parts if optim.muon.split else (slice(None),):
                    counts[len(range(rows)[section]), columns] += parameter.shape[:-2].numel()
        return weights

    @property
    def dense(self) -> int:
        return sum(shape.numel() for shape in self.shapes.values())

    @property
    def gathered_bytes(self) -> int:
        return sum(self.shapes[name].numel() * dtype.itemsize for name, dtype in self.gathered.items())

    def sharded(self, layout: Layout) -> int:
        """The dense parameters that FSDP shards. Every rank keeps the others whole."""
        return 0 if layout.whole else sum(self.shapes[name].numel() for name in self.gathered)

    def bucket_share(self, layout: Layout) -> int:
        """One rank's chunks of the whole parameters, with their padding."""
        whole = {
            name: shape for name, shape in self.shapes.items() if layout.whole or name not in self.gathered
        }
        return sum(bucket.chunk for bucket in plan_buckets(whole, self.roles, layout.shard))

    def owned(self, layout: Layout) -> int:
        """The parameters that one rank updates."""
        return self.dense // layout.shard + self.masters // layout.expert_owners

    def owned_by_muon(self, layout: Layout) -> int:
        return (
            size_of_matrices(self.dense_matrices) // layout.shard
            + size_of_matrices(self.expert_matrices) // layout.expert_owners
        )

    def owned_by_rmsprop(self, layout: Layout) -> int:
        return sum(shape.numel() for shape in self.tables) // layout.shard

    def muon_rows(self, layout: Layout) -> int:
        dense, experts = (
            sum(count * rows for (rows, _), count in matrices.items())
            for matrices in (self.dense_matrices, self.expert_matrices)
        )
        return dense // layout.shard + experts // layout.expert_owners


def size_of_matrices(matrices: Counter[tuple[int, int]]) -> int:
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
        - 2 * weights.owned_by_rmsprop(layout)
        + sum(rows for rows, _ in weights.tables) // layout.shard
    )
    packed = weights.packed_bytes // layout.expert_owners + gathered
    sharded = weights.sharded(layout)
    dense = weights.dense - sharded + sharded // layout.shard
    masters = weights.masters // layout.expert_owners
    expert_gradients = weights.masters // layout.ep if layout.whole else masters
    return State(FP32 * (dense + masters) + packed, FP32 * (dense + expert_gradients), FP32 * moments)
