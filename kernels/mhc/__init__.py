"""mHC residual streams: read a sublayer's input from them, write its update back, collapse them."""

from hydralm.kernels.mhc.op import (
    MAX_STREAMS,
    collapse,
    dynamic_read,
    finish_write,
    fuses_writes,
    select_backend,
    static_read,
    write,
    write_and_collapse,
    write_and_read,
)
from hydralm.kernels.mhc.operands import Carry, Normalization, PendingWrite, Projection

__all__ = [
    "MAX_STREAMS",
    "Carry",
    "Normalization",
    "PendingWrite",
    "Projection",
    "collapse",
    "dynamic_read",
    "finish_write",
    "fuses_writes",
    "select_backend",
    "static_read",
    "write",
    "write_and_collapse",
    "write_and_read",
]
