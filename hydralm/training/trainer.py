"""One optimizer step, and the state that it changes."""

import torch
from torch import Tensor

from hydralm.config.defaults import Plan
from hydralm.config.schema import RunConfig
from hydralm.data import Batch
from hydralm.model.expert_bank import ExpertBank
from hydralm.model.regions import compile_model, recompute_regions
from hydralm.model.router import Router
from hydralm.model.stack import HydraLM, derived_seed
from hydralm.parallel.layout import Layout
from hydralm.parallel.sharding import Weights, materialise
from hydralm.parallel.world import World
from hydralm.runs.checkpoint import Checkpoint
from hydralm.runs.source import MODEL_PREFIX
from hydralm.training.accumulation import GradientAccumulator, micro_batches
from hydralm.training.clock import Clock
from hydralm.training.health import Health
from hydralm.training.optimizer import Optimizer
from hydralm.training.replayer import Replayer, Values


class Trainer:
    def __init__(self, model: HydraLM, config: RunConfig, plan: Plan, world: World) -> None:
        self.model = model
        self.plan = plan
        self.world = world
        self.steps_done = 0
        self.optimizer = Optimizer(model, config.optim, plan, world)
        self._replayer = Replayer(world, config.compile.cuda_graphs)
        self.accumulator = GradientAccumulator(model, world, self._replayer)
        self._health = Health(model, self._replayer)
        self.clock = Clock(model.device)
        self._seed = config.seed
        self._routers = model.modules_of(Router)
        self._banks = model.modules_of(ExpertBank)
        self._refresh_experts()
        self._buffers = self._expert_buffers()

    def step(self, batch: Batch) -> dict[str, Tensor | float]:
        """Train on this rank's share of a batch. The tensors that come back may still be on their way."""
        self.steps_done += 1
        self._seed_the_step()
        self.optimizer.zero_grad()
        self.accumulator.run(micro_batches(batch, self.plan.micro_batch_size, self.model.device))
        self.clock.lap("time/passes")

        if (buffers := self._expert_buffers()) != self._buffers:
            self._replayer.forget()  # its graphs read and refresh other ones
            self._buffers = buffers
        lr = self.optimizer.schedule(self.steps_done)
        values = self._replayer.run(self._update)
        self.clock.lap("time/optimizer")
        return {**values, "lr": lr}

    def health(self, batch: Batch) -> Values:
        return self._health.read(micro_batches(batch, self.plan.micro_batch_size, self.model.device)[0])

    def state(self) -> dict[str, Tensor]:
        """All that a checkpoint holds. The schedule, random state and data position follow from its step."""
        weights = {MODEL_PREFIX + name: tensor for name, tensor in self.model.state_dict().items()}
        moments = {f"optimizer.{name}": tensor for name, tensor in self.optimizer.state().items()}
        return weights | moments

    def restore(self, checkpoint: Checkpoint) -> None:
        checkpoint.load_into(self.state())
        self.steps_done = checkpoint.step
        self._refresh_experts()

    def _seed_the_step(self) -> None:
        """No layer of ours draws random numbers, but one that does repeats them after a resume."""
        seed = derived_seed(self._seed, f"step {self.steps_done} on rank {self.world.rank}")
        # torch.manual_seed takes a millisecond: it formats a traceback for each kind of device not in use.
        torch.default_generator.manual_seed(seed)
        if self.world.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _update(self) -> Values:
        totals = self.accumulator
        tokens = totals.tokens.clamp(min=1)
        grad_norm, healthy = self.optimizer.step(totals.loss, tokens)
        for router, load in zip(self._routers, totals.load * healthy, strict=True):
            router.rebalance(load)
        self._refresh_experts()

        values = {"loss": totals.loss / tokens, "grad_norm": grad_norm, "skipped": ~healthy}
        if self._routers:
            values["moe/aux_loss"] = totals.aux_loss / tokens
            values["moe/max_load"] = totals.load.max() / totals.load.mean()
            values["moe/idle_experts"] = (totals.load == 0).float().mean()
            values["moe/router_entropy"] = totals.entropy / self.plan.tokens_per_step
        return values

    @property
    def _quantising(self) -> bool:
        return self.steps_done >= self.model.config.moe.quantise_from_step

    def _expert_buffers(self) -> list[bool]:
        """Which copies the next update refreshes. Inference between steps may have added a prepacked one."""
        return [self._quantising, *(bank.prepacked for bank in self._banks)]

    def _refresh_experts(self) -> None:
        for bank in self._banks:
            bank.repack(self._quantising)


def build_trainer(
    model: HydraLM,
    config: RunConfig,
    plan: Plan,
    layout: Layout,
    world: World,
    weights: Weights | None = None,
) -> Trainer:
    """Give a meta model its weights, and apply sharding, compilation and recomputation from outside."""
    if world.device.type == "cuda":
        total_gib = torch.cuda.get_device_properties(world.device).total_memory / 2**30
        cap_gib = min(total_gib, config.train.memory_cap_gib or total_gib)
        torch.cuda.set_per_process_memory_fraction(cap_gib / total_gib)
        torch.cuda.reset_peak_memory_stats()
    materialise(model, world, layout, config.seed, weights)
    compile_model(model, config.compile.mode, may_break=["moe"] if layout.ep > 1 else [])
    recompute_regions(model, config.train.recompute)
    return Trainer(model, config, plan, world)
