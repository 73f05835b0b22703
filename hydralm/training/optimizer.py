"""The optimizer step: scaling, clipping and the update by role, none of which waits for the GPU."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hydralm.common.torch_internals import foreach_norm
from hydralm.config.optim import OptimConfig
from hydralm.model.roles import roles_of
from hydralm.model.stack import HydraLM
from hydralm.parallel.buckets import Share
from hydralm.parallel.tensors import sharded_like
from hydralm.parallel.world import World
from hydralm.training.muon import Matrix, Muon
from hydralm.training.rmsprop import RowRMSprop
from hydralm.training.schedule import Rates


class Optimizer:
    """AdamW, except where the settings give the mixers' matrices to Muon or the tables to RMSprop.

    They are given this rank's plain shards, since one fused kernel cannot mix DTensors of several meshes.
    """

    def __init__(
        self, model: HydraLM, config: OptimConfig, world: World, shares: Mapping[str, Share]
    ) -> None:
        self.clip_norm = config.clip_norm
        self._world = world
        self._shares = shares
        # Each copy of a gradient counts for its part of the norm.
        self._norm_weights = torch.tensor(
            [1 / share.copies for share in shares.values()], device=world.device
        )

        roles, matrices, groups = roles_of(model), [], defaultdict(list)
        tables: dict[Tensor, float] = {}
        for name, (shard, whole, _) in shares.items():
            role, multiples = roles[name], config.roles.of(roles[name].kind)
            decay = (config.weight_decay or 0.0) * multiples.weight_decay * role.decays
            if role.kind == "matrix" and config.name == "muon":
                parts = role.parts if config.muon.split else (slice(None),)
                matrices.append(Matrix(shard, whole, parts, decay))
            elif config.by_rmsprop(role.kind, shard.dim()):
                tables[shard] = decay
            else:
                groups[multiples.lr or 0.0, decay].append(shard)
        # Tensors, since numbers would be frozen into a CUDA graph: Muon's rates, RMSprop's, each group's.
        self._lr_multiples = [config.roles.table.lr or 0.0, *(multiple for multiple, _ in groups)]
        self._rates = torch.zeros(len(Rates._fields) + 1 + len(groups), device=world.device)
        self._muon_rates, (self._table_lr,), lrs = self._rates.split([len(Rates._fields), 1, len(groups)])
        by_group = zip(groups.items(), lrs, strict=True)
        self.adamw = _adamw(
            [{"params": shards, "lr": lr, "weight_decay": decay} for ((_, decay), shards), lr in by_group],
            config,
        )
        muon = config.muon
        options: dict[str, Any] = {
            "polynomial": muon.polynomial,
            "beta2": muon.beta2,
            "cautious": muon.cautious,
        }
        self.muon = Muon(matrices, **options, backend=model.kernels.muon) if matrices else None
        self.rmsprop = RowRMSprop(tables, config.beta2, config.eps, model.kernels.rmsprop) if tables else None
        # The norm of its rows' norms is a table's own, and saves a pass over it.
        row_norms = self.rmsprop.row_norms if self.rmsprop else {}
        self._grads: list[Any] = [row_norms.get(share.values, share.values.grad) for share in shares.values()]

    def set_rates(self, rates: Rates) -> None:
        values = [*rates, *(rates.lr * multiple for multiple in self._lr_multiples)]
        self._rates.copy_(torch.tensor(values, pin_memory=self._rates.is_cuda), non_blocking=True)

    def step(self, loss: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Apply gradients that were summed over `tokens`, unless they or the loss are not finite.

        Returns the norm of their mean before clipping, and whether the update was applied.
        """
        if self.rmsprop is not None:
            self.rmsprop.measure()
        squares = torch.stack(foreach_norm(self._grads)).square()
        norm = self._world.sum_((squares * self._norm_weights).sum()).sqrt() / tokens
        healthy = (norm + loss).isfinite()
        clipping = (norm / self.clip_norm).clamp(min=1.0) if self.clip_norm else torch.ones_like(norm)
        # The protocol of torch.amp.GradScaler: the update's own kernel does the division and the skip.
        self.adamw.grad_scale, self.adamw.found_inf = clipping * tokens, (~healthy).float()
        self.adamw.step()
        if self.muon is not None:
            lr, momentum, decay_scale = self._muon_rates
            self.muon.step(lr, momentum, decay_scale, self.adamw.grad_scale, self.adamw.found_inf)
        if self.rmsprop is not None:
            self.rmsprop.step(self._table_lr, self.adamw.grad_scale, self.adamw.found_inf)
        return norm, healthy

    def state(self) -> dict[str, Tensor]:
        """The live tensors, by parameter name. Each rank has only those of its own shares."""
        optimizers = filter(None, (self.adamw, self.muon, self.rmsprop))
        states = {shard: state for optimizer in optimizers for shard, state in optimizer.state.items()}
        return {
            f"{name}.{key}": tensor if key == "step" else sharded_like(share.whole, tensor)
            for name, share in self._shares.items()
            for key, tensor in states[share.values].items()
        }


def _adamw(groups: list[dict[str, Any]], config: OptimConfig) -> Any:
    betas, on_gpu = (config.beta1, config.beta2), groups[0]["lr"].is_cuda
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
