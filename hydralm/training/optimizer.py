"""The optimizer step: scaling, clipping, the schedule and the update, none of which waits for the GPU."""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import torch
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from torch import Tensor

from hydralm.config.defaults import Plan
from hydralm.config.schema import OptimConfig
from hydralm.model.expert_bank import ExpertBank
from hydralm.model.linear import Linear
from hydralm.model.stack import HydraLM
from hydralm.parallel.tensors import local, shard_count, sharded_like
from hydralm.parallel.world import World
from hydralm.training.muon import Matrix, Muon


class Optimizer:
    """AdamW for everything, or Muon for the mixers' matrices and AdamW for the rest.

    They are given this rank's plain shards, since one fused kernel cannot mix DTensors of several meshes.
    """

    def __init__(self, model: HydraLM, config: OptimConfig, plan: Plan, world: World) -> None:
        self.clip_norm = config.clip_norm
        self._world = world
        self._parameters = dict(model.named_parameters())
        self._shards: dict[Tensor, Tensor] = {}
        self._grads = []
        for parameter in self._parameters.values():
            parameter.grad = torch.zeros_like(parameter)  # CUDA graphs accumulate into these addresses
            self._shards[parameter] = local(parameter)
            self._shards[parameter].grad = grad = local(parameter.grad)
            self._grads.append(grad)
        # Each copy of a gradient counts for its share of the norm.
        shares = [shard_count(parameter) / world.size for parameter in self._shards]
        self._norm_shares = torch.tensor(shares, device=world.device)

        self._schedule = _schedule(config, plan)
        self._lr = torch.zeros((), device=world.device)  # a number would be frozen into a CUDA graph
        matrices, undecayed = _matrices(model) if config.name == "muon" else set(), _undecayed(model)
        rest = self._groups(self._shards.keys() - matrices, undecayed, config.weight_decay)
        self.parts: list[Any] = [_adamw(rest, config, world.device)]
        if matrices:
            by_muon = [
                Matrix(shard, parameter, weight_decay=config.weight_decay * (parameter not in undecayed))
                for parameter, shard in self._shards.items()
                if parameter in matrices
            ]
            self.parts.append(Muon(by_muon))
        self._momentum = torch.full((), config.momentum, device=world.device)
        self._decay_scale = torch.ones((), device=world.device)

    def schedule(self, step: int) -> float:
        """Set the learning rate for this step, and return it."""
        self._schedule.step(step - self._schedule.num_steps)
        lr = self._schedule.get_lr({})
        self._lr.fill_(torch.tensor(lr).item())  # rounded first: fill_ raises on what overflows fp32
        return lr

    def zero_grad(self) -> None:
        torch._foreach_zero_(self._grads)

    def step(self, loss: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Apply gradients that were summed over `tokens`, unless they or the loss are not finite.

        Returns the norm of their mean before clipping, and whether the update was made.
        """
        squares = torch.stack(torch._foreach_norm(self._grads)).square()
        norm = self._world.sum_((squares * self._norm_shares).sum()).sqrt() / tokens
        healthy = (norm + loss).isfinite()
        clipping = (norm / self.clip_norm).clamp(min=1.0) if self.clip_norm else torch.ones_like(norm)
        adamw, *muons = self.parts
        # The protocol of torch.amp.GradScaler: the update's own kernel does the division and the skip.
        adamw.grad_scale, adamw.found_inf = clipping * tokens, (~healthy).float()
        adamw.step()
        for muon in muons:
            muon.step(self._lr, self._momentum, self._decay_scale, adamw.grad_scale, adamw.found_inf)
        return norm, healthy

    def state(self) -> dict[str, Tensor]:
        """The live tensors, by parameter name and sharded as it is. The schedule follows from the step."""
        return {
            f"{name}.{key}": tensor if key == "step" else sharded_like(parameter, tensor)
            for part in self.parts
            for name, parameter in self._parameters.items()
            for key, tensor in part.state.get(self._shards[parameter], {}).items()
        }

    def _groups(self, chosen: set[Tensor], undecayed: set[Tensor], decay: float) -> list[dict[str, Any]]:
        groups: dict[bool, list[Tensor]] = {}
        for parameter, shard in self._shards.items():
            if parameter in chosen:
                groups.setdefault(parameter not in undecayed, []).append(shard)
        return [
            {"params": shards, "lr": self._lr, "weight_decay": decay * decays}
            for decays, shards in groups.items()
        ]


def _matrices(model: HydraLM) -> set[Tensor]:
    banks = {parameter for bank in model.modules_of(ExpertBank) for parameter in bank.parameters()}
    return banks | {linear.weight for linear in model.modules_of(Linear)}


def _undecayed(model: HydraLM) -> set[Tensor]:
    named = {
        parameter
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if name in getattr(module, "no_weight_decay", ())
    }
    return named | {parameter for parameter in model.parameters() if parameter.dim() < 2}


def _adamw(groups: Iterable[dict[str, Any]], config: OptimConfig, device: torch.device) -> torch.optim.AdamW:
    betas, on_gpu = (config.beta1, config.beta2), device.type == "cuda"
    adamw = torch.optim.AdamW(groups, betas=betas, eps=config.eps, fused=True, capturable=on_gpu)
    # Made now and not at the first step, so that a checkpoint has somewhere to load.
    for group in adamw.param_groups:
        for parameter in group["params"]:
            adamw.state[parameter] = {
                "step": torch.zeros((), device=parameter.device),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }
    return adamw


def _schedule(config: OptimConfig, plan: Plan) -> OptimizerParamScheduler:
    """It gets no real optimizer, whose learning rate it would replace with a number."""
    return OptimizerParamScheduler(
        SimpleNamespace(param_groups=[]),
        init_lr=0.0,
        max_lr=plan.lr,
        min_lr=plan.lr * config.final_lr_fraction,
        lr_warmup_steps=plan.warmup_steps,
        lr_decay_steps=plan.steps,
        lr_decay_style={"cosine": "cosine", "wsd": "WSD"}[config.schedule],
        wsd_decay_steps=min(round(plan.steps * config.decay_fraction), plan.steps - plan.warmup_steps),
        lr_wsd_decay_style="linear",
        start_wd=config.weight_decay,
        end_wd=config.weight_decay,
        wd_incr_steps=plan.steps,
        wd_incr_style="constant",
    )
