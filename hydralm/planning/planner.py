"""A run's memory, speed and traffic at any micro-batch, from one trace of each region."""

import bisect
import functools
import itertools
import math
from typing import NamedTuple

import torch

from hydralm.common.cards import Card
from hydralm.config.schema import RunConfig, with_changes
from hydralm.model.config import KernelConfig
from hydralm.model.regions import find_regions
from hydralm.model.stack import HydraLM
from hydralm.parallel.layout import Layout, plan_layout
from hydralm.planning import speed
from hydralm.planning.activations import Activations, activations_of, checkpointed, with_expert_parallelism
from hydralm.planning.tracing import Cost, scalable_rows, trace
from hydralm.planning.traffic import Links, Transfer, traffic_of
from hydralm.planning.weights import FP32, Weights, expert_banks, state_of
from hydralm.training.muon import BATCH_ELEMENTS

# Fitted to an H100: cuBLAS's workspaces and the allocator's small blocks, and what it reserves for a
# forward pass over what it holds at once.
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
        self._wants_graphs = on_gpu and config.compile.cuda_graphs
        with torch.device("meta"):
            self.model = model = HydraLM(config.model, kernels, dtype)
        self.regions = find_regions(model)
        self.weights = Weights.of(model, model, config.optim)
        self.member_weights = {
            name: Weights.of(model, members[0], config.optim) for name, members in self.regions.items()
        }
        self._quantised = [
            master for bank in expert_banks(model) if bank.quantised for master in bank.parameters()
        ]
        specs = config.model.specs().values()
        self.checkpointed = {spec.region for spec in specs if spec.is_among(config.train.recompute)}
        model.may_defer_writes = not self.checkpointed
        names = {member: name for name, members in self.regions.items() for member in members}
        self.order = [names[unit] for unit in (model.embedding, *model.layers, model.head)]
        rows, compiled = scalable_rows(model, self.seq_len), config.compile.mode != "none"
        self._cost_at = {
            name: functools.cache(
                trace(model, members[0], rows, self.seq_len, compiled=compiled, ep=layout.ep).cost
            )
            for name, members in self.regions.items()
        }

    @property
    def graphed(self) -> bool:
        return self._wants_graphs and (self.layout.whole or self.layout.ranks == 1)

    def shard_unless_it_fits(self, rows: int, capacity: float) -> None:
        """For `parallel.shard=auto`: trade whole weights for FSDP over all ranks. The traces suit both."""
        if self.layout.ranks > 1 and sum(self.memory(rows)) > USABLE_SHARE * capacity:
            self.layout = plan_layout(with_changes(self.config, {"parallel.shard": "all"}), self.layout.ranks)

    def costs(self, rows: int) -> dict[str, Cost]:
        """Of one member of each region."""
        costs = {name: cost_at(rows) for name, cost_at in self._cost_at.items()}
        if self.layout.ep > 1:
            costs |= {
                name: with_expert_parallelism(cost, self.layout.ep)
                for name, cost in costs.items()
                if cost.routed
            }
        return costs | {name: checkpointed(costs[name]) for name in self.checkpointed}

    def activations(self, rows: int) -> Activations:
        costs = self.costs(rows)
        return activations_of([costs[name] for name in self.order], self.config.model.streams.recompute)

    def memory(self, rows: int) -> Memory:
        live = self.activations(rows)
        activations, between = sum(live.kept), self._between_steps(rows)
        # The allocator's blocks that held activations are mostly the wrong sizes for the temporaries.
        reserved = max(live.peak, activations + live.working)
        # A CUDA graph's memory is its own. Without one, validation and the rest reuse the step's.
        validation = int(FORWARD_OVERHEAD * live.forward_peak)
        reserved = reserved + validation + between if self.graphed else max(reserved, between)
        reserved += self._sharding_buffers(rows) + WORKSPACE_BYTES
        state = state_of(self.weights, self.layout, self.config.optim)
        return Memory(*state, activations, reserved - activations)

    def largest_micro_batch(self, capacity: float) -> int:
        """0 if not even one row fits in `capacity` bytes."""

        def too_large(rows: int) -> bool:
            return sum(self.memory(rows)) > USABLE_SHARE * capacity

        bound = next(2**power for power in itertools.count() if too_large(2**power))
        return bisect.bisect_left(range(1, bound), True, lo=bound // 2, key=too_large)

    def automatic_micro_batch(self, capacity: float) -> int:
        """The largest that fits and divides a rank's share, since a shorter last one would compile again."""
        fitting = range(min(self.largest_micro_batch(capacity), self.share), 0, -1)
        return next((rows for rows in fitting if self.share % rows == 0), 0)

    def traffic(self, rows: int) -> list[Transfer]:
        # Routed rows go out and come back in the forward pass, in the backward pass, and in any rerun.
        costs = self.costs(self.share)
        exchanged = sum((6 if name in self.checkpointed else 4) * costs[name].routed for name in self.order)
        return traffic_of(self.weights, self.layout, math.ceil(self.share / rows), exchanged)

    def region_seconds(self, rows: int, card: Card) -> dict[str, float]:
        """The GPU's time for one micro-batch, over all the members of each region."""
        seconds = {}
        for name, cost in self.costs(rows).items():
            adding = speed.accumulation(self.member_weights[name], self.layout)
            seconds[name] = len(self.regions[name]) * speed.kernel_seconds([*cost.kernels, adding], card)
        return seconds

    def computing_seconds(self, rows: int, card: Card) -> float:
        """A step of one rank, if its collectives took no time."""
        whole, rest = divmod(self.share, rows)
        computing = whole * self._micro_batch_seconds(rows, card)
        computing += self._micro_batch_seconds(rest, card) if rest else 0
        return computing + speed.kernel_seconds(speed.update(self.weights, self.layout), card)

    def sending_seconds(self, rows: int, links: Links) -> float:
        return sum(transfer.seconds(links) for transfer in self.traffic(rows))

    def _micro_batch_seconds(self, rows: int, card: Card) -> float:
        costs = self.costs(rows)
        launches = 0 if self.graphed else sum(len(costs[name].kernels) for name in self.order)
        return max(sum(self.region_seconds(rows, card).values()), launches * speed.HOST_SECONDS)

    def _between_steps(self, rows: int) -> int:
        """The temporaries of Muon, and of the health metrics of the streams and the quantiser."""
        config = self.config
        needs = [5 * FP32 * min(self.weights.owned_by_muon(self.layout), BATCH_ELEMENTS)]
        if config.logger.health_every and config.model.streams.count > 1:
            values = rows * self.seq_len * config.model.streams.count * config.model.width
            needs.append(values * (self.model.dtype.itemsize + 2 * FP32))
        if config.logger.health_every:
            needs += [3 * master.nbytes // self.layout.expert_owners for master in self._quantised]
        return max(needs)

    def _sharding_buffers(self, rows: int) -> int:
        """The buckets' padding, and what FSDP holds while it works on a unit."""
        layout, weights, members = self.layout, self.weights, self.member_weights.values()
        if layout.ranks == 1:
            return 0
        sharded = weights.sharded(layout)
        padding = 2 * FP32 * (layout.shard * weights.bucket_share(layout) - (weights.dense - sharded))
        if layout.whole:
            return padding
        # Its weights, the next one's and a copy of its gradients, beside experts' gradients on their way.
        unit = max(2 * each.gathered_bytes + FP32 * each.sharded(layout) for each in members)
        travelling = FP32 * max(each.masters for each in members) // layout.ep * (layout.expert_shard > 1)
        waiting = layout.shard < layout.ranks and rows < self.share  # sums that the replicas get at the end
        return padding + unit + travelling + waiting * FP32 * sharded // layout.shard
