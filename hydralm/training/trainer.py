"""One optimizer step, and the state that it changes."""

from collections import defaultdict
from collections.abc import Hashable, Iterable

import torch
from torch import Tensor

from hydralm.common.cuda_graphs import CUDAGraphRunner, Values
from hydralm.config.defaults import Plan
from hydralm.config.schema import RunConfig
from hydralm.data import Batch
from hydralm.model.forward_only import forward_only
from hydralm.model.regions import checkpoint_activations, compile_model
from hydralm.model.stack import HydraLM, derived_seed
from hydralm.model.streams import stream_health
from hydralm.parallel.data_parallel import DataParallel
from hydralm.parallel.layout import Layout
from hydralm.parallel.sharding import Weights, materialise
from hydralm.parallel.world import World
from hydralm.runs.checkpoint import Checkpoint
from hydralm.runs.source import MODEL_PREFIX
from hydralm.training.accumulation import GradientAccumulator
from hydralm.training.batches import MicroBatch, micro_batches
from hydralm.training.clock import Clock
from hydralm.training.optimizer import Optimizer
from hydralm.training.schedule import rates_at


class Trainer:
    """`config` has its defaults filled in. Several ranks need the `parallel` that `materialise` gave."""

    def __init__(
        self, model: HydraLM, config: RunConfig, world: World, parallel: DataParallel | None = None
    ) -> None:
        self.model = model
        self.config = config
        self.plan = Plan.of(config)
        self.world = world
        self.parallel = parallel or DataParallel(model, world)
        self.optimizer = Optimizer(model, config.optim, world, self.parallel.shares)
        self._others_moments = self.parallel.placeholders(self.optimizer.state())
        self._graphs = CUDAGraphRunner(enabled=config.compile.cuda_graphs and self.parallel.capturable)
        masked = config.task.name is not None or config.data.has_conversations
        self.accumulator = GradientAccumulator(model, world, self._graphs, masked)
        self.clock = Clock(model.device)
        self._mixers = model.mixers
        self._captured_for: list[Hashable] = []
        self.continue_from(0)

    def step(self, batch: Batch) -> dict[str, Tensor | float]:
        """Train on this rank's share of a batch. The tensors that come back may still be on their way."""
        self.steps_done += 1
        self._accumulate(micro_batches(batch, self.plan.micro_batch_size, self.model.device))
        self.clock.lap("time/passes")

        self._drop_stale_graphs()
        rates = rates_at(self.steps_done, self.config.optim, self.plan)
        self.optimizer.set_rates(rates)
        values = self._graphs.run(self._update) if self.world.capturable else self._update()
        self.clock.lap("time/optimizer")
        return {**values, "lr": rates.lr}

    def health(self, batch: Batch) -> Values:
        """The metrics that are too costly for every step. Those of the streams take a forward pass."""
        if self.model.config.streams.kind == "none":  # then there may be no kernel at all to capture
            return _over_layers(mixer.health() for mixer in self._mixers)
        part = micro_batches(batch, self.plan.micro_batch_size, self.model.device)[0]
        if self.parallel.capacities.sizes:  # outside a step, expert parallelism waits for the host
            return self.measure_health(part.tokens, part.doc_ids)
        return self._graphs.run(self.measure_health, part.tokens, part.doc_ids)

    def measure_health(self, tokens: Tensor, doc_ids: Tensor) -> Values:
        values = _over_layers(mixer.health() for mixer in self._mixers)
        with forward_only():
            trunk = self.model.trunk(tokens, doc_ids)
        streams = stream_health(trunk.streams.detach(), trunk.maps)
        return {"streams/gain": streams.gain, "streams/similarity": streams.similarity, **values}

    def state(self) -> dict[str, Tensor]:
        """All that a checkpoint holds. The schedule, random state and data position follow from its step."""
        weights = {MODEL_PREFIX + name: tensor for name, tensor in self.model.state_dict().items()}
        moments = self.optimizer.state() | self._others_moments
        return weights | {f"optimizer.{name}": tensor for name, tensor in moments.items()}

    def restore(self, checkpoint: Checkpoint) -> None:
        checkpoint.load_into(self.state())
        self.continue_from(checkpoint.step)

    def continue_from(self, step: int) -> None:
        """Call it once `state()` holds what it did after that step."""
        self.steps_done = step
        self._refresh_mixers()
        self._drop_stale_graphs()

    def _accumulate(self, parts: list[MicroBatch]) -> None:
        """It takes another try if expert parallelism had too little room for the tokens."""
        capacities, complete = self.parallel.capacities, False
        while not complete:
            self._seed_the_step()
            self.parallel.zero_grad()
            with capacities.checked_later():
                self.accumulator.run(parts)
            sizes, complete = capacities.sizes, capacities.sufficed()
            if capacities.sizes != sizes:
                self._graphs.forget()

    def _seed_the_step(self) -> None:
        """No layer of ours draws random numbers, but one that does repeats them after a resume."""
        seed = derived_seed(self.config.seed, f"step {self.steps_done} on rank {self.world.rank}")
        # torch.manual_seed takes a millisecond: it formats a traceback for each kind of device not in use.
        torch.default_generator.manual_seed(seed)
        if self.world.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _update(self) -> Values:
        totals = self.accumulator
        tokens = totals.tokens.clamp(min=1)
        self.parallel.reduce_gradients()
        grad_norm, applied = self.optimizer.step(totals.loss, tokens)
        self.parallel.gather_weights()
        with torch.no_grad():
            metrics = [mixer.after_step(totals.stats.get(mixer), tokens, applied) for mixer in self._mixers]
        self._refresh_mixers()
        return {
            "loss": totals.loss / tokens,
            "grad_norm": grad_norm,
            "skipped": ~applied,
            **_over_layers(metrics),
        }

    @torch.no_grad()
    def _refresh_mixers(self) -> None:
        for mixer in self._mixers:
            mixer.refresh(self.steps_done)

    def _drop_stale_graphs(self) -> None:
        if (keys := [mixer.graph_key(self.steps_done) for mixer in self._mixers]) != self._captured_for:
            self._graphs.forget()
            self._captured_for = keys


def _over_layers(metrics: Iterable[Values]) -> Values:
    by_name = defaultdict(list)
    for layer in metrics:
        for name, value in layer.items():
            by_name[name].append(value)
    combined = {}
    for name, values in by_name.items():
        reduce = torch.sum if name.endswith("_loss") else torch.max if "/max_" in name else torch.mean
        combined[name] = reduce(torch.stack(values))
    return combined


def build_trainer(
    model: HydraLM, config: RunConfig, layout: Layout, world: World, weights: Weights | None = None
) -> Trainer:
    """Give a meta model its weights, and apply sharding, compilation and activation checkpointing to it."""
    if world.device.type == "cuda":
        total_gib = torch.cuda.get_device_properties(world.device).total_memory / 2**30
        cap_gib = min(total_gib, config.train.memory_cap_gib or total_gib)
        torch.cuda.set_per_process_memory_fraction(cap_gib / total_gib)
        torch.cuda.reset_peak_memory_stats()
    parallel = materialise(model, world, layout, config.seed, weights)
    compile_model(model, config.compile.mode)
    checkpoint_activations(model, config.train.recompute)
    return Trainer(model, config, world, parallel)
