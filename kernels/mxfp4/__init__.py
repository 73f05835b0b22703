"""The MXFP4 format: 32 four-bit codes and one power-of-two scale a block, in gpt-oss's layout."""

from hydralm.kernels.choices import SCALE_RULES
from hydralm.kernels.mxfp4.op import dequantise, quantise
from hydralm.kernels.mxfp4.reference import BLOCK, Packed, clipped

__all__ = ["BLOCK", "SCALE_RULES", "Packed", "clipped", "dequantise", "quantise"]
