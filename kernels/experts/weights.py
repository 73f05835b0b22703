"""One projection of every expert, in the forms that the backends read."""

from typing import NamedTuple

import torch
from torch import Tensor

from hydralm.kernels.mxfp4 import BLOCK, Packed, dequantise

# The unit of fragment order: see csrc/mxfp4_fragments.cuh.
STEP_OUTPUTS, STEP_INPUTS = 16, 64


class ExpertWeights(NamedTuple):
    """A stack of matrices [experts, out, in]: `ExpertWeights(dense)` or `ExpertWeights(blocks, scales)`.

    The product always uses `values`. Their gradient goes straight through to `master`, in its
    dtype. Dense values without a master take their own gradient.
    """

    values: Tensor
    scales: Tensor | None = None
    master: Tensor | None = None
    fragments: Tensor | None = None  # what `prepack` made of MXFP4 values, for the cuda backend

    @property
    def packed(self) -> bool:
        return self.scales is not None

    @property
    def shape(self) -> tuple[int, int, int]:
        experts, outputs, inputs = self.values.shape[:3]
        return experts, outputs, inputs if self.scales is None else inputs * BLOCK

    @property
    def fragments_shape(self) -> tuple[int, int]:
        experts, outputs, inputs = self.shape
        return experts, outputs * (inputs // 2 + inputs // BLOCK)

    def dense(self, dtype: torch.dtype) -> Tensor:
        if self.scales is None:
            return self.values.to(dtype)
        return dequantise(Packed(self.values, self.scales), dtype)

    def prepared(self, dtype: torch.dtype) -> "ExpertWeights":
        """With dense values cast to `dtype`, and outside autograd: only the master takes a gradient."""
        if self.scales is not None:
            return self
        master = self.values if self.master is None else self.master
        return ExpertWeights(self.values.detach().to(dtype), None, master)

    def check(self, name: str, device: torch.device) -> None:
        values = self.values
        if self.scales is not None:
            Packed(values, self.scales).check()
        elif not values.is_floating_point():
            raise TypeError(f"{name} must be floating point, or MXFP4 blocks with scales, not {values.dtype}")
        if values.ndim != (3 if self.scales is None else 4) or values.numel() == 0:
            raise ValueError(
                f"{name} must be [experts, out, in], or MXFP4 blocks [experts, out, in / 32, 16], "
                f"not {tuple(values.shape)}"
            )
        if self.master is not None and self.master.shape != self.shape:
            raise ValueError(f"{name} is {self.shape}, but its master is {tuple(self.master.shape)}")
        if (fragments := self.fragments) is not None and (
            fragments.shape != self.fragments_shape
            or fragments.dtype != torch.uint8
            or not fragments.is_contiguous()
        ):
            raise ValueError(f"the fragments of {name} are not what prepack makes of its values")
        for tensor in self:
            if tensor is not None and tensor.device != device:
                raise ValueError(f"{name} is on {tensor.device}, but x is on {device}")
