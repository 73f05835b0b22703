"""The mHC ops: check the arguments, pick a backend, run it."""

import torch
from torch import Tensor

from hydralm.kernels.backend import Choice, choose
from hydralm.kernels.choices import MAX_STREAMS
from hydralm.kernels.mhc import fused, reference
from hydralm.kernels.mhc.gpu import hopper, one_pass
from hydralm.kernels.mhc.operands import Carry, Normalization, PendingWrite, Projection

# A read holds one token's streams in registers, with n and the width each padded to a power of two.
MAX_PADDED_VALUES = 2**16


def select_backend(
    backend: str, device: torch.device, dtype: torch.dtype, n: int, width: int, *, dynamic: bool
) -> Choice:
    """The backend that every op here takes for `n` streams of this width.

    "cuda" is "triton" that reads dynamic streams in one pass, not two. See also `fuses_writes`.
    """
    obstacles = {"triton": _triton_obstacle(dtype, n, width)}
    if dynamic:
        triton = choose("mhc", "auto", device, obstacles)
        without_triton = None if triton.backend == "triton" else "needs the triton backend too"
        obstacles = {"cuda": one_pass.obstacle(device, dtype, n, width) or without_triton, **obstacles}
    elif backend == "cuda":
        obstacles["cuda"] = "serves only dynamic streams"
    return choose("mhc", backend, device, obstacles)


def _triton_obstacle(dtype: torch.dtype, n: int, width: int) -> str | None:
    if dtype not in (torch.bfloat16, torch.float32):
        return f"needs bfloat16 or float32 streams, not {dtype}"
    if n > MAX_STREAMS:
        return f"takes at most {MAX_STREAMS} streams"
    widest = MAX_PADDED_VALUES // next(padded for padded in (1, 2, 4, 8) if padded >= n)
    return f"takes {n} streams up to a width of {widest}" if width > widest else None


def static_read(
    streams: Tensor,
    log_alpha: Tensor,
    norm: Normalization | None = None,
    *,
    iterations: int = 5,
    backend: str = "auto",
) -> tuple[Tensor, Carry]:
    """norm(Σ_j M[0,j]·streams_j) with M = Sinkhorn(log_alpha), and the carry for `write`."""
    _check_streams(streams, norm)
    _check_iterations(iterations)
    n = streams.shape[2]
    _check_tensor("log_alpha", log_alpha, (n, n), streams)
    if _backend_for(streams, backend, dynamic=False) == "torch":
        return reference.static_read(streams, log_alpha, norm, iterations)
    return fused.static_read(streams, log_alpha, norm, iterations)


def dynamic_read(
    streams: Tensor,
    projection: Projection,
    norm: Normalization | None = None,
    *,
    iterations: int = 20,
    backend: str = "auto",
) -> tuple[Tensor, Carry]:
    """norm(Σ_i pre_i·streams_i) with maps computed from each token, and the carry for `write`."""
    _check_streams(streams, norm)
    _check_iterations(iterations)
    n = streams.shape[2]
    _check_projection(projection, streams, rows=n * (n + 2), scales=3)
    backend = _backend_for(streams, backend, dynamic=True)
    if backend == "torch":
        return reference.dynamic_read(streams, projection, norm, iterations)
    return fused.dynamic_read(streams, projection, norm, iterations, one_pass=backend == "cuda")


def write(carry: Carry, update: Tensor, *, backend: str = "auto") -> Tensor:
    """The new streams: stream j is Σ_i comb_ij·streams_i + post_j·update. Static streams have no comb."""
    streams = carry.streams
    _check_write(streams, update, carry.maps)
    dynamic = len(carry.maps) == 3
    on_torch = _backend_for(streams, backend, dynamic=dynamic) == "torch"
    # The backends differ in which of read and write applies comb to the streams' gradient.
    if dynamic and streams.requires_grad and on_torch == isinstance(carry, fused.RemixingCarry):
        raise ValueError("write needs the very carry that dynamic_read returned, and the same backend")
    return reference.write(carry, update) if on_torch else fused.write(carry, update)


def collapse(
    streams: Tensor,
    projection: Projection | None = None,
    norm: Normalization | None = None,
    *,
    backend: str = "auto",
) -> Tensor:
    """The norm of the streams' mean or, given a projection, of their learned sum."""
    _check_streams(streams, norm)
    if projection is not None:
        _check_projection(projection, streams, rows=streams.shape[2], scales=1)
    backend = _backend_for(streams, backend, dynamic=projection is not None)
    if backend == "torch":
        return reference.collapse(streams, projection, norm)
    return fused.collapse(streams, projection, norm, one_pass=backend == "cuda")


def fuses_writes(backend: str, device: torch.device, dtype: torch.dtype, n: int, width: int) -> bool:
    """Whether one kernel can write such dynamic streams and read them through an RMSNorm."""
    on_cuda = select_backend(backend, device, dtype, n, width, dynamic=True).backend == "cuda"
    return on_cuda and not hopper.obstacle(device, dtype, n, width)


def write_and_read(
    pending: PendingWrite,
    projection: Projection,
    norm: Normalization,
    *,
    iterations: int,
    backend: str = "auto",
) -> tuple[Tensor, Carry]:
    """`dynamic_read` of `finish_write`. The carry is for the next `PendingWrite`, and not for `write`."""
    _check_iterations(iterations)
    n = pending.streams.shape[2]
    if not _in_one_pass(pending, projection, norm, backend, rows=n * (n + 2), scales=3):
        return reference.dynamic_read(finish_write(pending, backend="torch"), projection, norm, iterations)
    normed, streams, pre, post, comb = fused.write_and_read(pending, projection, norm, iterations)
    return normed, Carry(streams, (pre.detach(), post, comb))


def write_and_collapse(
    pending: PendingWrite, projection: Projection, norm: Normalization, *, backend: str = "auto"
) -> Tensor:
    """`collapse` of `finish_write`."""
    if not _in_one_pass(pending, projection, norm, backend, rows=pending.streams.shape[2], scales=1):
        return reference.collapse(finish_write(pending, backend="torch"), projection, norm)
    return fused.write_and_read(pending, projection, norm, 0)[0]


def finish_write(pending: PendingWrite, *, backend: str = "auto") -> Tensor:
    """The dynamic streams after a write that no read is going to do."""
    on_torch = _backend_for(pending.streams, backend, dynamic=True) == "torch"
    carry = Carry(pending.streams, pending.maps) if on_torch else fused.remixing(pending)
    return write(carry, pending.update, backend=backend)


def _in_one_pass(
    pending: PendingWrite, projection: Projection, norm: Normalization, backend: str, rows: int, scales: int
) -> bool:
    streams = pending.streams
    _check_write(*pending)
    _check_streams(streams, norm)
    _check_projection(projection, streams, rows, scales)
    obstacle = hopper.obstacle(streams.device, streams.dtype, *streams.shape[2:])
    if norm.bias is not None or len(pending.maps) != 3:
        obstacle = "fuses a write with a read only for dynamic streams and an RMSNorm"
    return choose("mhc", backend, streams.device, {"cuda": obstacle}).backend == "cuda"


def _backend_for(streams: Tensor, backend: str, *, dynamic: bool) -> str:
    n, width = streams.shape[2:]
    return select_backend(backend, streams.device, streams.dtype, n, width, dynamic=dynamic).backend


def _check_streams(streams: Tensor, norm: Normalization | None) -> None:
    if streams.dim() != 4 or 0 in streams.shape[2:] or not streams.is_floating_point():
        raise ValueError(
            f"streams must be floats [batch, seq, n, width], not {streams.dtype} {tuple(streams.shape)}"
        )
    if norm is not None:
        _check_tensor("the norm's weight", norm.weight, (streams.shape[3],), streams)
        if norm.bias is not None:
            _check_tensor("the norm's bias", norm.bias, (streams.shape[3],), streams)


def _check_write(streams: Tensor, update: Tensor, maps: tuple[Tensor, ...]) -> None:
    _check_streams(streams, None)
    batch, length, n, width = streams.shape
    _check_tensor("update", update, (batch, length, width), streams)
    if len(maps) not in (2, 3):
        raise ValueError(f"carry.maps must be (pre, post) or (pre, post, comb), not {len(maps)} tensors")
    _check_tensor("post", maps[1], (batch, length, n), streams)
    if len(maps) == 3:
        _check_tensor("comb", maps[2], (batch, length, n, n), streams)


def _check_projection(projection: Projection, streams: Tensor, rows: int, scales: int) -> None:
    _check_tensor("fn", projection.fn, (rows, streams.shape[2] * streams.shape[3]), streams)
    _check_tensor("base", projection.base, (rows,), streams)
    _check_tensor("scale", projection.scale, (scales,), streams)


def _check_tensor(name: str, tensor: Tensor, shape: tuple[int, ...], streams: Tensor) -> None:
    if tensor.shape != shape:
        raise ValueError(
            f"{name} must have shape {shape} for streams of {tuple(streams.shape)}, not {tuple(tensor.shape)}"
        )
    if tensor.device != streams.device:
        raise ValueError(f"{name} is on {tensor.device}, but the streams are on {streams.device}")


def _check_iterations(iterations: int) -> None:
    if iterations < 1:
        raise ValueError(f"Sinkhorn needs at least 1 iteration, not {iterations}")
