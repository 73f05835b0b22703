"""Where the residual streams begin, meet each sublayer, and end."""

import torch
from torch import Tensor, nn

from hydralm.kernels import mhc
from hydralm.kernels.mhc import Carry, PendingWrite
from hydralm.model.config import StreamsConfig
from hydralm.model.inputs import is_autocasting, own_precision
from hydralm.model.norm import Norm
from hydralm.model.roles import Role

Streams = Tensor | PendingWrite

INITIAL_SCALE = 0.01
# Four streams each start by keeping 87% of themselves: near the identity, yet far from saturation.
INITIAL_DIAGONAL = 3.0
# `fn` and `scale` multiply, so the rate of other small parameters would make the maps jump from step to step.
PROJECTION_ROLES = {"fn": Role("streams"), **dict.fromkeys(("base", "scale"), Role("streams", decays=False))}


class _Reader(nn.Module):
    """Reads the streams through a norm, which the kernels fuse."""

    no_weight_decay: tuple[str, ...] = ()

    def __init__(self, width: int, config: StreamsConfig, norm: Norm, backend: str) -> None:
        super().__init__()
        self.width = width
        self.n = config.count
        self.kind = config.kind
        self.backend = backend
        self.norm = norm

    def reset_parameters(self) -> None:
        self.norm.reset_parameters()

    def finish_write(self, pending: PendingWrite) -> Tensor:
        if self.kind == "none":
            return pending.streams + pending.update.unsqueeze(2)
        return mhc.finish_write(pending, backend=self.backend)

    def _normalization(self) -> mhc.Normalization:
        return mhc.Normalization(self.norm.weight, self.norm.bias, self.norm.eps)


class HyperConnection(_Reader):
    """One sublayer's link to the streams [B,T,n,d]. This base class is the plain pre-norm residual."""

    def read(self, streams: Tensor) -> tuple[Tensor, Carry]:
        """The sublayer's normed input [B,T,d], and the carry that `write` needs."""
        return self.norm(streams.squeeze(2)), Carry(streams, ())

    def write_and_read(self, pending: PendingWrite) -> tuple[Tensor, Carry]:
        """`read`, after the sublayer before this one has left its write undone. This one must do so too."""
        return self.read(self.finish_write(pending))

    def write(self, carry: Carry, update: Tensor) -> Tensor:
        """The streams after the sublayer. Reads no parameter, so that it can be replayed at any time."""
        if self.kind == "none":
            return carry.streams + update.unsqueeze(2)
        if is_autocasting(update):
            with torch.autocast(update.device.type, enabled=False):
                return mhc.write(carry, update.to(carry.streams.dtype), backend=self.backend)
        return mhc.write(carry, update, backend=self.backend)


class StaticHyperConnection(HyperConnection):
    """Every token reads and writes with the same weights: row 0 of Sinkhorn(log_alpha)."""

    no_weight_decay = ("log_alpha",)

    def __init__(self, width: int, config: StreamsConfig, norm: Norm, backend: str, index: int) -> None:
        super().__init__(width, config, norm, backend)
        self.index = index
        self.iterations = config.iterations
        self.log_alpha = nn.Parameter(torch.empty(self.n, self.n))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        _fill(self.log_alpha, torch.stack([_ramp(self.n, self.index + row) for row in range(self.n)]))

    @own_precision(cast_input=False)
    def read(self, streams: Tensor) -> tuple[Tensor, Carry]:
        return mhc.static_read(
            streams, self.log_alpha, self._normalization(), iterations=self.iterations, backend=self.backend
        )


class DynamicHyperConnection(HyperConnection):
    """Every token computes its own read weights, write weights and mixing matrix from its streams."""

    def __init__(self, width: int, config: StreamsConfig, norm: Norm, backend: str, index: int) -> None:
        super().__init__(width, config, norm, backend)
        self.index = index
        self.iterations = config.iterations
        self.fn, self.base, self.scale = _projection_parameters(
            self.n * (self.n + 2), self.n * width, scales=3
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        ramp = _ramp(self.n, self.index)
        _reset_projection(self.fn, self.scale)
        _fill(
            self.base, torch.cat([ramp, ramp, INITIAL_DIAGONAL * torch.eye(self.n, device="cpu").flatten()])
        )

    def parameter_roles(self) -> dict[str, Role]:
        return PROJECTION_ROLES

    @own_precision(cast_input=False)
    def read(self, streams: Tensor) -> tuple[Tensor, Carry]:
        projection = mhc.Projection(self.fn, self.base, self.scale)
        return mhc.dynamic_read(
            streams, projection, self._normalization(), iterations=self.iterations, backend=self.backend
        )

    def write_and_read(self, pending: PendingWrite) -> tuple[Tensor, Carry]:
        projection = mhc.Projection(self.fn, self.base, self.scale)
        return mhc.write_and_read(
            pending, projection, self._normalization(), iterations=self.iterations, backend=self.backend
        )


class Collapse(_Reader):
    """From the streams [B,T,n,d] to the finally normed [B,T,d], by their mean."""

    @own_precision(cast_input=False)
    def forward(self, streams: Tensor) -> Tensor:
        if self.kind == "none":
            return self.norm(streams.squeeze(2))
        return mhc.collapse(streams, None, self._normalization(), backend=self.backend)

    def write_and_collapse(self, pending: PendingWrite) -> Tensor:
        return self(self.finish_write(pending))


class LearnedCollapse(Collapse):
    """The same by a sum whose weights each token computes, as in DeepSeek-V4."""

    def __init__(self, width: int, config: StreamsConfig, norm: Norm, backend: str) -> None:
        super().__init__(width, config, norm, backend)
        self.fn, self.base, self.scale = _projection_parameters(self.n, self.n * width, scales=1)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        _reset_projection(self.fn, self.scale)
        nn.init.zeros_(self.base)

    def parameter_roles(self) -> dict[str, Role]:
        return PROJECTION_ROLES

    @own_precision(cast_input=False)
    def forward(self, streams: Tensor) -> Tensor:
        projection = mhc.Projection(self.fn, self.base, self.scale)
        return mhc.collapse(streams, projection, self._normalization(), backend=self.backend)

    def write_and_collapse(self, pending: PendingWrite) -> Tensor:
        projection = mhc.Projection(self.fn, self.base, self.scale)
        return mhc.write_and_collapse(pending, projection, self._normalization(), backend=self.backend)


def expand_streams(x: Tensor, config: StreamsConfig) -> Tensor:
    """[B,T,d] to [B,T,n,d]. A copy: with other strides the first sublayer would need a graph of its own."""
    return x.unsqueeze(2).expand(-1, -1, config.count, -1).contiguous()


def with_empty_write(streams: Tensor, config: StreamsConfig) -> PendingWrite:
    """A write that changes nothing. It is like any other to the compiler, so it needs no graph of its own."""
    batch, length, n, width = streams.shape
    update, maps = streams.new_zeros(batch, length, width), []
    if config.kind == "dynamic":
        post = streams.new_zeros(batch, length, n, dtype=torch.float32)
        maps = [post, torch.eye(n, dtype=post.dtype, device=post.device).repeat(batch, length, 1, 1)]
    if not torch.compiler.is_compiling():
        for tensor in (update, *maps):
            tensor.requires_grad_(streams.requires_grad)
    return PendingWrite(streams, update, (maps[0].detach(), *maps) if maps else ())


def make_hyper_connection(
    width: int, config: StreamsConfig, norm: Norm, *, backend: str = "auto", index: int = 0
) -> HyperConnection:
    """`index`, the sublayer's place in the stack, picks the stream that it favours at first."""
    config.check(width)
    if config.kind == "none":
        return HyperConnection(width, config, norm, backend)
    connection = DynamicHyperConnection if config.kind == "dynamic" else StaticHyperConnection
    return connection(width, config, norm, backend, index)


def make_collapse(width: int, config: StreamsConfig, norm: Norm, *, backend: str = "auto") -> Collapse:
    config.check(width)
    collapse = LearnedCollapse if config.kind == "dynamic" else Collapse
    return collapse(width, config, norm, backend)


def _ramp(n: int, favourite: int) -> Tensor:
    """Logits that all differ, largest for `favourite`: streams that start as copies need them to part."""
    return torch.linspace(0.5, -0.5, n, device="cpu").roll(favourite)


def _projection_parameters(rows: int, columns: int, scales: int) -> tuple[nn.Parameter, ...]:
    return tuple(nn.Parameter(torch.empty(shape)) for shape in [(rows, columns), (rows,), (scales,)])


def _reset_projection(fn: Tensor, scale: Tensor) -> None:
    nn.init.normal_(fn, std=fn.shape[1] ** -0.5)
    nn.init.constant_(scale, INITIAL_SCALE)


@torch.no_grad()
def _fill(parameter: Tensor, values: Tensor) -> None:
    parameter.copy_(values)
