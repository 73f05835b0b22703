"""A run's memory, speed and traffic at any micro-batch, from one trace of each region."""

import bisect
import functools
import itertools
import math
from typing import NamedTuple

import torch
from torch import nn

from hydralm.common.cards import Card
from hydralm.config.schema import RunConfig
from hydralm.model.config import KernelConfig
from hydralm.model.expert_bank import ExpertBank
from hydralm.model.regions import find_regions
from hydralm.model.stack import HydraLM
from hydralm.parallel.layout import Layout
from hydralm.planning import speed
from hydralm.planning.replay import Pass, dispatched, recomputed, replay
from hydralm.planning.tracing import Cost, scalable_rows, trace
from hydralm.planning.weights import FP32, Traffic, Weights, state_of, traffic_of
from hydralm.training.muon import BATCH_ELEMENTS

# Fitted to an H100: cuBLAS's workspaces and the allocator's small blocks, and what it reserves for a
# forward pass over what that pass holds at once.
WORKSPACE_BYTES = 192 * 2**20
FORWARD_OVERHEAD = 1.5
# The rest is left for CUDA's context and for the estimate's error.
USABLE_SHARE = 0.9


class Memory(NamedTuple):
    """The bytes that PyTorch reserves on one rank at its peak."""

    weights: int
    gradients: int
    optimizer: int
    activations: int  # kept for the backward pass
    working: int  # temporaries, gathered weights, workspaces and the allocator's waste


class Planner:
    """`config` has its defaults filled in. `kernels` and `dtype` are those of the device to plan for."""

    def __init__(
        self,
        config: RunConfig,
        layout: Layout,
        kernels: KernelConfig,
        dtype: torch.dtype = torch.bfloat16,
        on_gpu: bool = True,
    ) -> None:
        assert config.train.seq_len and config.train.batch_size
        self.config, self.layout = config, layout
        self.seq_len, self.share = config.train.seq_len, config.train.batch_size // layout.ranks
        self.graphed = on_gpu and config.compile.cuda_graphs and layout.ranks == 1
        with torch.device("meta"):
            self.model = model = HydraLM(config.model, kernels, dtype)
        self.weights = Weights.of(model, dtype)
        self.regions: dict[str, list[nn.Module]] = find_regions(model)
        names = {member: name for name, members in self.regions.items() for member in members}
        self.order = [names[unit] for unit in (model.embedding, *model.layers, model.head)]
        rows, compiled = scalable_rows(model, self.seq_len), config.compile.mode != "none"
        self._cost_at = {
            name: functools.cache(
                trace(model, members[0], rows, self.seq_len, compiled=compiled, ep=layout.ep).cost
            )
            for name, members in self.regions.items()
        }

    def costs(self, rows: int) -> dict[str, Cost]:
        """Of one member of each region."""
        costs = {name: cost_at(rows) for name, cost_at in self._cost_at.items()}
        if self.layout.ep > 1:
            costs["moe"] = dispatched(costs["moe"], self._slot_bytes(rows))
        again = self.config.train.recompute
        return {name: recomputed(cost) if name in again else cost for name, cost in costs.items()}

    def one_pass(self, rows: int) -> Pass:
        costs = self.costs(rows)
        return replay([costs[name] for name in self.order], self.config.model.streams.recompute)

    def memory(self, rows: int) -> Memory:
        one_pass = self.one_pass(rows)
        activations, between = sum(one_pass.kept), self._between_passes(rows)
        # The allocator's blocks that held activations are mostly the wrong sizes for the temporaries.
        reserved = max(one_pass.peak, activations + one_pass.working)
        # A CUDA graph's memory is its own. Without one, validation and the rest reuse that of the passes.
        validation = int(FORWARD_OVERHEAD * one_pass.forward_peak)
        reserved = reserved + validation + between if self.graphed else max(reserved, between)
        reserved += self._sharding_buffers(rows) + WORKSPACE_BYTES
        state = state_of(self.weights, self.layout, self.config.optim.name)
        return Memory(*state, activations, reserved - activations)

    def largest_micro_batch(self, capacity: float) -> int:
        """0 if not even one row fits in `capacity` bytes."""

        def too_large(rows: int) -> bool:
            return sum(self.memory(rows)) > USABLE_SHARE * capacity

        bound = next(2**power for power in itertools.count() if too_large(2**power))
        return bisect.bisect_left(range(1, bound), True, lo=bound // 2, key=too_large)

    def automatic_micro_batch(self, capacity: float) -> int:
        """The largest that fits and divides a rank's share, since a shorter last pass would compile again."""
        fitting = range(min(self.largest_micro_batch(capacity), self.share), 0, -1)
        return next((rows for rows in fitting if self.share % rows == 0), 0)

    def traffic(self, rows: int) -> Traffic:
        slot_bytes = self.order.count("moe") * self._slot_bytes(self.share)
        return traffic_of(self.weights, self.layout, self.config, math.ceil(self.share / rows), slot_bytes)

    def region_seconds(self, rows: int, card: Card) -> dict[str, float]:
        """The GPU's time in one pass, for all the members of each region."""
        seconds = {}
        for name, cost in self.costs(rows).items():
            members = self.regions[name]
            adding = speed.accumulation(Weights.of(members[0], self.model.dtype), self.layout)
            seconds[name] = len(members) * speed.kernel_seconds([*cost.kernels, adding], card)
        return seconds

    def step_seconds(self, rows: int, card: Card) -> float:
        """Communication is added in full, as if none of it overlapped the computation."""
        whole_passes, rest = divmod(self.share, rows)
        passes = whole_passes * self._pass_seconds(rows, card) + (
            self._pass_seconds(rest, card) if rest else 0
        )
        update = speed.update(self.model, self.layout, self.config.optim.name)
        sending = speed.link_seconds(sum(self.traffic(rows)), card.link_gb_per_s)
        return passes + speed.kernel_seconds(update, card) + sending

    def _pass_seconds(self, rows: int, card: Card) -> float:
        costs = self.costs(rows)
        launches = 0 if self.graphed else sum(len(costs[name].kernels) for name in self.order)
        return max(sum(self.region_seconds(rows, card).values()), launches * speed.HOST_SECONDS)

    def _slot_bytes(self, rows: int) -> int:
        config = self.config.model
        return rows * self.seq_len * config.moe.top_k * config.width * self.model.dtype.itemsize

    def _between_passes(self, rows: int) -> int:
        """The temporaries of Muon, and of the readings of the streams and the quantiser."""
        config, needs = self.config, [0]
        if config.optim.name == "muon":
            needs.append(5 * FP32 * min(self.weights.owned_matrices(self.layout), BATCH_ELEMENTS))
        if config.logger.health_every and config.model.streams.count > 1:
            values = rows * self.seq_len * config.model.streams.count * config.model.width
            needs.append(values * (self.model.dtype.itemsize + 2 * FP32))
        if config.logger.health_every and config.model.moe.weights == "mxfp4":
            masters = (master for bank in self.model.modules_of(ExpertBank) for master in bank.parameters())
            needs += [3 * master.nbytes // self.layout.expert_owners for master in masters]
        return max(needs)

    def _sharding_buffers(self, rows: int) -> int:
        """FSDP holds a unit's weights, the next one's and a copy of its gradients, and sums that wait."""
        if self.layout.ranks == 1:
            return 0
        largest = max(Weights.of(members[0], self.model.dtype).dense for members in self.regions.values())
        waiting = self.layout.shard < self.layout.ranks and rows < self.share
        return FP32 * (3 * largest + waiting * self.weights.dense // self.layout.shard)
