"""RMSNorm and LayerNorm behind one class, so that kernels can fuse either."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hydralm.model.config import NORM_KINDS
from hydralm.model.inputs import require_floating

__all__ = ["Norm"]


class Norm(nn.Module):
    """Normalises the last axis in at least fp32, and returns the input's dtype."""

    def __init__(self, width: int, kind: str = "rmsnorm", eps: float = 1e-5) -> None:
        super().__init__()
        if kind not in NORM_KINDS:
            raise ValueError(f"unknown norm {kind!r}; use one of: {', '.join(NORM_KINDS)}")
        self.kind = kind
        self.eps = eps
        self.weight = nn.Parameter(torch.empty(width))
        self.bias = nn.Parameter(torch.empty(width)) if kind == "layernorm" else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        require_floating(self, x)
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        weight = self.weight.to(wide.dtype)
        if self.bias is None:
            return F.rms_norm(wide, weight.shape, weight, self.eps).to(x.dtype)
        return F.layer_norm(wide, weight.shape, weight, self.bias.to(wide.dtype), self.eps).to(x.dtype)
