"""Quantising and decoding, on the backend of the experts that use them."""

import torch
from torch import Tensor

from hydralm.kernels.backend import choose
from hydralm.kernels.hardware import on_operands_gpu
from hydralm.kernels.mxfp4 import reference
from hydralm.kernels.mxfp4.reference import BLOCK, RULES, Packed


def quantise(
    values: Tensor, rule: str = "even", *, out: Packed | None = None, backend: str = "auto"
) -> Packed:
    """Quantise along the last axis, into `out` if given. A block with an inf or a NaN decodes to NaNs."""
    if rule not in RULES:
        raise ValueError(f"{rule!r} is not an MXFP4 scale rule. Use one of: {', '.join(RULES)}.")
    if values.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise TypeError(f"MXFP4 quantises float32, bfloat16 or float16, not {values.dtype}")
    if values.ndim == 0 or values.shape[-1] % BLOCK:
        raise ValueError(f"MXFP4 needs a last axis in multiples of {BLOCK}, not shape {tuple(values.shape)}")
    if out is None:
        out = Packed.empty(values.shape, values.device)
    out.check()
    grid = (*values.shape[:-1], values.shape[-1] // BLOCK)
    if out.scales.shape != grid or out.scales.device != values.device:
        raise ValueError(
            f"out needs scales {grid} on {values.device}, "
            f"not {tuple(out.scales.shape)} on {out.scales.device}"
        )
    if not (out.blocks.is_contiguous() and out.scales.is_contiguous()):
        raise ValueError("out must be contiguous")

    if choose("experts", backend, values.device, {"triton": None}).backend == "triton":
        _quantise(values.detach(), out.blocks, out.scales, rule)
        return out
    # A matrix at a time keeps the reference's temporaries small, and in a CPU's cache.
    stacks = (t.reshape(-1, *t.shape[max(values.ndim - 2, 0) :]) for t in (values.detach(), *out))
    for matrix, blocks, scales in zip(*stacks, strict=True) if values.numel() else ():
        packed = reference.quantise(matrix, RULES[rule])
        blocks.copy_(packed.blocks)
        scales.copy_(packed.scales)
    return out


def dequantise(packed: Packed, dtype: torch.dtype = torch.float32) -> Tensor:
    """The values that `packed` stands for. They are exact in fp32 and bf16, unless they overflow."""
    packed.check()
    return reference.dequantise(packed, dtype)


@torch.library.custom_op("hydralm::mxfp4_quantise", mutates_args=("blocks", "scales"))
@on_operands_gpu
def _quantise(values: Tensor, blocks: Tensor, scales: Tensor, rule: str) -> None:
    from hydralm.kernels.mxfp4 import quantiser

    quantiser.quantise(values.contiguous(), Packed(blocks, scales), RULES[rule])
