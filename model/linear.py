"""The projection that every module uses."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from hydralm.model.inputs import require_floating

__all__ = ["Linear"]

# Inductor pads long rows to 128 bytes by itself, and would then copy them back for our kernels.
ROW_MULTIPLE = 64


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

    def padded(self, x: Tensor) -> Tensor:
        """The output, with zeros up to a multiple of `ROW_MULTIPLE` columns."""
        require_floating(self, x)
        spare = -self.out_features % ROW_MULTIPLE
        weight = self.weight.to(x.dtype)
        bias = None if self.bias is None else F.pad(self.bias.to(x.dtype), (0, spare))
        return F.linear(x, F.pad(weight, (0, 0, 0, spare)) if spare else weight, bias)

    def split(self, x: Tensor, widths: Sequence[int]) -> tuple[Tensor, ...]:
        return self.padded(x).split([*widths, -self.out_features % ROW_MULTIPLE], dim=-1)[:-1]
