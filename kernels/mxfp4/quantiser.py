"""The fused quantiser: reads each weight once, and writes its code and its block's scale."""

import triton
import triton.language as tl
from torch import Tensor

from hydralm.kernels.mxfp4.reference import Packed, ScaleRule

BLOCKS_A_PROGRAM = 64


@triton.jit(do_not_specialize=["count", "carry", "smallest"])
def quantise_blocks(
    values: tl.tensor,
    blocks: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    carry: tl.tensor,
    smallest: tl.tensor,
    BLOCKS: tl.constexpr,
) -> None:
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)
    inside = block < count
    value = tl.load(values + block[:, None] * 32 + tl.arange(0, 32), inside[:, None], 0.0).to(tl.float32)
    bits = value.to(tl.int32, bitcast=True)

    # Compared as integers, NaNs are larger than inf, so neither is lost.
    largest = tl.max(bits & 0x7FFFFFFF, axis=1)
    finite = largest < 0x7F800000
    scale = tl.maximum(((largest + carry) >> 23) - 2, smallest)
    tl.store(scales + block, tl.where(finite, scale, 255).to(tl.uint8), inside)

    # The reference's three lines. Adding 2^23 rounds to the nearest even integer, left in the low bits.
    scaled = tl.abs(value) * ((254 - scale) << 23).to(tl.float32, bitcast=True)[:, None]
    scaled = tl.where(finite[:, None], tl.minimum(scaled, 6.0), 0.0)
    index = tl.minimum(tl.minimum(scaled * 2 + 8388608.0, scaled + 8388610.0), scaled * 0.5 + 8388612.0)
    codes = (index.to(tl.int32, bitcast=True) & 7) | ((bits >> 28) & 8)
    low, high = tl.split(tl.reshape(codes, (BLOCKS, 16, 2)))
    tl.store(blocks + block[:, None] * 16 + tl.arange(0, 16), (low | high << 4).to(tl.uint8), inside[:, None])


def quantise(values: Tensor, out: Packed, rule: ScaleRule) -> None:
    count = out.scales.numel()
    quantise_blocks[(triton.cdiv(count, BLOCKS_A_PROGRAM),)](values, *out, count, *rule, BLOCKS_A_PROGRAM)
