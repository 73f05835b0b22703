"""The projection that every module uses."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from hydralm.model.inputs import require_floating

__all__ = ["Linear"]


class Linear(nn.Linear):
    """A linear layer with fp32 masters that computes in its input's dtype.

    Casting here, and not with autocast or FSDP2's mixed precision, leaves the small parameters
    that need fp32 (`dt_bias`, mixing logits) unrounded.
    """

    def __init__(self, in_features: int, out_features: int, bias: bool = False) -> None:
        super().__init__(in_features, out_features, bias=bias)

    def reset_as_output(self, residual_branches: int) -> None:
        """Start smaller, so that the sum of this many branches does not grow with depth."""
        self.reset_parameters()
        self.weight.detach().mul_(residual_branches**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        require_floating(self, x)
        bias = None if self.bias is None else self.bias.to(x.dtype)
        return F.linear(x, self.weight.to(x.dtype), bias)

    def split(self, x: Tensor, widths: Sequence[int]) -> tuple[Tensor, ...]:
        """The output in sections. Its rows are padded to 16 values, for the kernels' widest loads."""
        require_floating(self, x)
        spare = -self.out_features % 16
        weight = self.weight.to(x.dtype)
        bias = None if self.bias is None else F.pad(self.bias.to(x.dtype), (0, spare))
        projected = F.linear(x, F.pad(weight, (0, 0, 0, spare)) if spare else weight, bias)
        return projected.split([*widths, spare], dim=-1)[:-1]
