"""mHC residual streams: read a sublayer's input from them, write its update back, collapse them."""

from hydralm.kernels.mhc.op import MAX_STREAMS, collapse, dynamic_read, select_backend, static_read, write
from hydralm.kernels.mhc.operands import Carry, Normalization, Projection

__all__ = [
    "MAX_STREAMS",
    "Carry",
    "Normalization",
    "Projection",
    "collapse",
    "dynamic_read",
    "select_backend",
    "static_read",
    "write",
]
