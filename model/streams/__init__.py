"""The residual streams that join the sublayers: static or dynamic mHC, or one plain residual."""

from hydralm.kernels.mhc import Carry, PendingWrite
from hydralm.model.config import StreamsConfig
from hydralm.model.streams.health import StreamHealth, stream_health
from hydralm.model.streams.hyper_connection import (
    Collapse,
    HyperConnection,
    Streams,
    expand_streams,
    make_collapse,
    make_hyper_connection,
    with_empty_write,
)
from hydralm.model.streams.recompute import StreamRecomputation

__all__ = [
    "Carry",
    "Collapse",
    "HyperConnection",
    "PendingWrite",
    "StreamHealth",
    "StreamRecomputation",
    "Streams",
    "StreamsConfig",
    "expand_streams",
    "make_collapse",
    "make_hyper_connection",
    "stream_health",
    "with_empty_write",
]
