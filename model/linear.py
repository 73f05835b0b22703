"""The projection that every module uses."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from hydralm.kernels.gradients import linear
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
        return self._with_spare_columns(x, 0)

    def padded(self, x: Tensor) -> Tensor:
        """The output, with zeros up to a multiple of `ROW_MULTIPLE` columns."""
        return self._with_spare_columns(x, -self.out_features % ROW_MULTIPLE)

    def split(self, x: Tensor, widths: Sequence[int]) -> tuple[Tensor, ...]:
        return self.padded(x).split([*widths, -self.out_features % ROW_MULTIPLE], dim=-1)[:-1]

    def _with_spare_columns(self, x: Tensor, spare: int) -> Tensor:
        require_floating(self, x)
        bias = None if self.bias is None else F.pad(self.bias.to(x.dtype), (0, spare))
        return linear(x, self.weight, bias, spare)
