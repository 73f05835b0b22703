"""The mixture-of-experts layer: a router, a bank of SwiGLU experts and a shared expert."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from hydralm.model.expert_bank import ExpertBank
from hydralm.model.inputs import check_sequences, own_precision
from hydralm.model.mixer import Mixer, Size
from hydralm.model.mixers.config import MLPConfig, MoEConfig
from hydralm.model.mixers.mlp import MLP
from hydralm.model.registry import register_mixer
from hydralm.model.router import Router, Routing

__all__ = ["MoE", "MoEConfig"]


@register_mixer("moe")
class MoE(Mixer):
    Config = MoEConfig
    op = "experts"
    autocast = False

    def __init__(
        self, width: int, config: MoEConfig, *, backend: str = "auto", residual_branches: int = 1
    ) -> None:
        super().__init__()
        config.check(width)
        self.config = config
        self.router = Router(
            width,
            config.experts,
            config.top_k,
            aux_weight=config.aux_weight if config.balance == "aux_loss" else 0.0,
            bias_rate=config.bias_rate if config.balance == "bias" else 0.0,
        )
        self.experts = ExpertBank(
            config.experts,
            width,
            config.width,
            weights=config.weights,
            scale_rule=config.scale_rule,
            backend=backend,
            residual_branches=residual_branches,
        )
        shared = MLPConfig(config.shared_width, config.shared_activation)
        shared_backend = "torch" if backend == "torch" else "auto"  # the experts' backends are not the MLP's
        self.shared = (
            MLP(width, shared, backend=shared_backend, residual_branches=residual_branches)
            if shared.width
            else None
        )

    def reset_parameters(self) -> None:
        for part in (self.router, self.experts, self.shared):
            if part is not None:
                part.reset_parameters()

    @own_precision()
    def forward(self, x: Tensor, doc_ids: Tensor | None = None) -> tuple[Tensor, Routing | None]:
        check_sequences(self, x, doc_ids)
        expert_ids, gates, routing = self.router(x, doc_ids)
        if self.config.gain != 1:  # in decoding every launch counts
            gates = self.config.gain * gates
        y = self.experts(x.flatten(0, 1), expert_ids.flatten(0, 1), gates.flatten(0, 1)).view(x.shape)
        return (y if self.shared is None else y + self.shared(x)), routing

    def new_state(self, batch_size: int, max_len: int, device: torch.device, dtype: torch.dtype) -> None:
        self.experts.prepare_inference(dtype, batch_size * self.config.top_k)

    def size(self) -> Size:
        dense = [Size.of(part).parameters for part in (self.router, self.shared) if part is not None]
        routed = self.experts.weight_count
        return Size(sum(dense) + routed, sum(dense) + routed * self.config.top_k // self.config.experts)

    def op_shape(self) -> dict[str, Any]:
        experts, width, hidden = self.experts.shapes["down_proj"]
        settings = {name: getattr(self.config, name) for name in ("top_k", "weights", "scale_rule")}
        return {"experts": experts, "width": width, "hidden": hidden, **settings}

    def new_stats(self) -> Routing:
        return Routing(
            aux_loss=torch.zeros(()), load=torch.zeros(self.config.experts), entropy=torch.zeros(())
        )

    def after_step(self, stats: Routing, tokens: Tensor, applied: Tensor) -> dict[str, Tensor]:
        self.router.rebalance(stats.load * applied)
        return {
            "moe/aux_loss": stats.aux_loss / tokens,
            "moe/max_load": stats.load.max() / stats.load.mean(),
            "moe/idle_experts": (stats.load == 0).float().mean(),
            "moe/router_entropy": stats.entropy * self.config.top_k / stats.load.sum(),
        }

    def refresh(self, step: int | None = None) -> None:
        if step is not None:  # a trainer, which calls this after every step
            self.experts.auto_repack = False
        self.experts.repack(
            self.experts.quantised if step is None else step >= self.config.quantise_from_step
        )

    def graph_key(self, step: int) -> Hashable:
        """Which copies of the experts are in use. Inference between steps may have added a prepacked one."""
        return step >= self.config.quantise_from_step, self.experts.prepacked

    def health(self) -> dict[str, Tensor]:
        if self.experts.frozen or not self.experts.quantised:
            return {}
        error, clipped = self.experts.quantisation_error()
        return {"mxfp4/error": error, "mxfp4/clipped": clipped}

    def shard(self, spread: Callable[[ExpertBank], ExpertBank]) -> list[nn.Parameter]:
        self.experts = spread(self.experts)
        return list(self.experts.parameters())
