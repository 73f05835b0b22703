"""The dense SwiGLU feed-forward layer."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from hydralm.common.settings import require_positive
from hydralm.model.linear import Linear

__all__ = ["MLP", "MLPConfig"]


@dataclass
class MLPConfig:
    width: int = 768

    def check(self, width: int) -> None:
        require_positive("model.mlp.width", self.width)


class MLP(nn.Module):
    def __init__(self, width: int, config: MLPConfig, *, residual_branches: int = 1) -> None:
        super().__init__()
        config.check(width)
        self.residual_branches = residual_branches
        self.gate_up_proj = Linear(width, 2 * config.width)
        self.down_proj = Linear(config.width, width)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.gate_up_proj.reset_parameters()
        self.down_proj.reset_as_output(self.residual_branches)

    def forward(self, x: Tensor, doc_ids: Tensor | None = None) -> Tensor:
        gate, up = self.gate_up_proj(x).chunk(2, dim=-1)
        return self.down_proj(F.silu(gate) * up)
