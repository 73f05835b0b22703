"""MXFP4 in plain PyTorch.

A code (E2M1) is a sign bit and an index into the magnitudes 0, 0.5, 1, 1.5, 2, 3, 4, 6. A scale
byte b (E8M0) means 2^(b − 127), except that 255 makes its whole block NaN.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hydralm.kernels.choices import MXFP4_BLOCK

BLOCK = MXFP4_BLOCK
LARGEST = 6.0
NAN_SCALE = 255


class Packed(NamedTuple):
    """Values [..., n]. Byte j of a block holds element 2j in its low nibble and 2j + 1 in its high one."""

    blocks: Tensor  # uint8 [..., n / 32, 16]
    scales: Tensor  # uint8 [..., n / 32]

    @classmethod
    def empty(cls, shape: tuple[int, ...], device: torch.device | None = None) -> "Packed":
        grid = (*shape[:-1], shape[-1] // BLOCK)
        blocks = torch.empty(*grid, BLOCK // 2, dtype=torch.uint8, device=device)
        return cls(blocks, blocks.new_empty(grid))

    def check(self) -> None:
        blocks, scales = self
        if blocks.dtype != torch.uint8 or scales.dtype != torch.uint8:
            raise TypeError(f"MXFP4 blocks and scales must be uint8, not {blocks.dtype} and {scales.dtype}")
        if blocks.shape != (*scales.shape, BLOCK // 2):
            raise ValueError(
                f"MXFP4 scales {tuple(scales.shape)} need blocks {(*scales.shape, BLOCK // 2)}, "
                f"not {tuple(blocks.shape)}"
            )
        if blocks.device != scales.device:
            raise ValueError(f"MXFP4 blocks are on {blocks.device}, but their scales on {scales.device}")


class ScaleRule(NamedTuple):
    """For a block whose largest magnitude is μ·2^x, with 1 ≤ μ < 2, the scale is 2^(x − 2) or twice that."""

    carry: int  # added to that magnitude's fp32 bits, this raises x exactly when the scale doubles
    smallest: int  # the lowest scale byte


RULES = {
    "even": ScaleRule(carry=0x200000, smallest=0),  # doubles from μ = 1.75
    "floor": ScaleRule(carry=0, smallest=0),  # never doubles, so clips by up to 25%
    "rceil": ScaleRule(carry=0x3FFFFF, smallest=0),  # doubles above μ = 1.5, so never clips
    "deepseek": ScaleRule(carry=0x3FFFFF, smallest=1),
}


def scale_values(scales: Tensor) -> Tensor:
    """Scale bytes as fp32. The top mantissa bit turns byte 0 into the subnormal 2^−127, and 255 into NaN."""
    bits = scales.int() << 23
    return torch.where((scales == 0) | (scales == NAN_SCALE), bits | 1 << 22, bits).view(torch.float32)


def _pair_values(device: torch.device) -> Tensor:
    """[256, 2]: the two elements that each byte holds."""
    byte = torch.arange(256, device=device)
    codes = torch.stack([byte & 15, byte >> 4], dim=-1)
    index = (codes & 7).float()
    magnitude = (index / 2).maximum(index - 2).maximum(2 * index - 8)
    return torch.where(codes < 8, magnitude, -magnitude)


def dequantise(packed: Packed, dtype: torch.dtype) -> Tensor:
    elements = _pair_values(packed.blocks.device).index_select(0, packed.blocks.flatten().int())
    values = elements.view(*packed.scales.shape, BLOCK) * scale_values(packed.scales)[..., None]
    return values.flatten(-2).to(dtype)


def quantise(values: Tensor, rule: ScaleRule) -> Packed:
    values = values.float().unflatten(-1, (-1, BLOCK))
    magnitude = values.abs()
    largest = magnitude.amax(-1).nan_to_num(nan=torch.inf, posinf=torch.inf)
    exponent = ((largest.view(torch.int32) + rule.carry) >> 23) - 2
    scales = torch.where(largest.isfinite(), exponent.clamp(min=rule.smallest), NAN_SCALE).to(torch.uint8)

    # The magnitudes are spaced by 0.5 up to 2, by 1 up to 4, and by 2 beyond. The lowest of the three
    # straight lines is the code, and `round` sends ties to the even one.
    scaled = magnitude.div_(scale_values(scales)[..., None]).nan_to_num_(nan=0.0).clamp_(max=LARGEST)
    index = (scaled * 2).round_().clamp_(max=scaled.round().add_(2)).clamp_(max=(scaled / 2).round_().add_(4))
    codes = index.to(torch.uint8).add_(values.signbit(), alpha=8)
    return Packed(codes[..., 0::2].add(codes[..., 1::2], alpha=16), scales)


def clipped(values: Tensor, scales: Tensor) -> Tensor:
    """Which of `values` lie beyond the largest code of their block."""
    limit = LARGEST * scale_values(scales)
    return (values.unflatten(-1, (-1, BLOCK)).abs() > limit[..., None]).flatten(-2)
