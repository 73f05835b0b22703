"""The mixture-of-experts layer: a router, a bank of SwiGLU experts and a shared expert."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hydralm.common.settings import require, require_choice, require_non_negative, require_positive
from hydralm.kernels.backend import Choice
from hydralm.model.expert_bank import SCALE_RULES, WEIGHT_MODES, ExpertBank
from hydralm.model.mixers.mlp import MLP, MLPConfig
from hydralm.model.router import Router, Routing

__all__ = ["MoE", "MoEConfig"]


@dataclass
class MoEConfig:
    experts: int = 8
    width: int = 256
    top_k: int = 2
    shared_width: int = 256  # 0 for no shared expert
    weights: str = "mxfp4"
    scale_rule: str = "even"
    quantise_from_step: int = 0
    balance: str = "bias"
    bias_rate: float = 1e-3
    aux_weight: float = 1e-2

    def check(self, width: int) -> None:
        for name in ("experts", "width", "top_k"):
            require_positive(f"model.moe.{name}", getattr(self, name))
        for name in ("shared_width", "quantise_from_step", "bias_rate", "aux_weight"):
            require_non_negative(f"model.moe.{name}", getattr(self, name))
        fix = f"must be at most model.moe.experts={self.experts}"
        require(self.top_k <= self.experts, "model.moe.top_k", self.top_k, fix)
        require_choice("model.moe.weights", self.weights, WEIGHT_MODES)
        require_choice("model.moe.scale_rule", self.scale_rule, SCALE_RULES)
        require_choice("model.moe.balance", self.balance, ("bias", "aux_loss", "none"))


class MoE(nn.Module):
    def __init__(
        self, width: int, config: MoEConfig, *, backend: str = "auto", residual_branches: int = 1
    ) -> None:
        super().__init__()
        config.check(width)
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
        shared = MLPConfig(config.shared_width)
        self.shared = MLP(width, shared, residual_branches=residual_branches) if shared.width else None

    def reset_parameters(self) -> None:
        for part in (self.router, self.experts, self.shared):
            if part is not None:
                part.reset_parameters()

    def kernel_choices(self, device: torch.device, dtype: torch.dtype) -> dict[str, Choice]:
        return self.experts.kernel_choices(device, dtype)

    def forward(self, x: Tensor, doc_ids: Tensor | None = None) -> tuple[Tensor, Routing | None]:
        expert_ids, gates, routing = self.router(x)
        y = self.experts(x.flatten(0, 1), expert_ids.flatten(0, 1), gates.flatten(0, 1)).view(x.shape)
        return (y if self.shared is None else y + self.shared(x)), routing
