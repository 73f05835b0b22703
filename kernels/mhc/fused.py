"""The GPU backends: the functions of `reference`, with their autograd.

The streams feed both the read and the write. Left to autograd, their two gradients would be written
out and then added. So a read returns the streams as one of its outputs, the write hands its incoming
gradient back to that output untouched, and the read's backward kernel remixes it and adds its own.
"""

from typing import Any

import torch
from torch import Tensor

from hydralm.kernels.gradients import main_grad_of
from hydralm.kernels.mhc import custom_ops
from hydralm.kernels.mhc.operands import Carry, Normalization, PendingWrite, Projection

Gradients = tuple[Tensor | None, ...]


class RemixingCarry(Carry):
    """From a dynamic read whose backward pass applies comb to the gradient of `streams`."""


class _StaticRead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        streams: Tensor,
        log_alpha: Tensor | None,
        gain: Tensor | None,
        bias: Tensor | None,
        eps: float,
        iterations: int,
    ) -> tuple[Tensor, ...]:
        normed, *weights = custom_ops.static_read(streams, log_alpha, gain, bias, eps, iterations)
        ctx.save_for_backward(streams, log_alpha, gain, bias, weights[0] if weights else None)
        ctx.settings = eps, iterations
        return (normed, streams.view_as(streams), weights[0]) if weights else (normed,)

    @staticmethod
    def backward(ctx: Any, d_normed: Tensor, *d_carry: Tensor) -> Gradients:
        streams, log_alpha, gain, bias, weights = ctx.saved_tensors
        d_carried, d_post = d_carry or (None, None)
        d_streams, d_norm, *d_mixing = custom_ops.static_read_backward(
            streams, log_alpha, gain, bias, weights, d_normed, d_carried, d_post, *ctx.settings
        )
        d_log_alpha = d_mixing[0].view_as(log_alpha) if d_mixing else None
        return d_streams, d_log_alpha, *_split(d_norm, gain, bias), None, None


class _DynamicRead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        streams: Tensor,
        fn: Tensor,
        base: Tensor,
        scale: Tensor,
        gain: Tensor | None,
        bias: Tensor | None,
        eps: float,
        map_eps: float,
        projection_eps: float,
        iterations: int,
        one_pass: bool,
    ) -> tuple[Tensor, ...]:
        # Cast in here, so that fn's gradient is not rounded on its way back.
        inputs = streams, fn.to(streams.dtype), base, scale, gain, bias
        normed, mixes, inverse_rms, *maps = custom_ops.dynamic_read(
            *inputs, eps, map_eps, projection_eps, iterations, one_pass
        )
        collapsing = len(maps) == 1
        ctx.save_for_backward(*inputs, mixes, inverse_rms, maps[0], None if collapsing else maps[2])
        ctx.settings = eps, map_eps, iterations
        return (normed,) if collapsing else (normed, streams.view_as(streams), *maps)

    @staticmethod
    def backward(ctx: Any, d_normed: Tensor, *d_carry: Tensor) -> Gradients:
        saved = ctx.saved_tensors
        _, fn, base, scale, gain, bias = saved[:6]
        d_written = d_carry[0] if d_carry else None
        d_streams, d_norm, d_base_scale, d_fn = custom_ops.dynamic_read_backward(
            *saved, d_normed, d_written, list(d_carry[2:]), *ctx.settings
        )
        d_parameters = d_fn.view(fn.shape), *_split(d_base_scale, base, scale), *_split(d_norm, gain, bias)
        return d_streams, *d_parameters, None, None, None, None, None


class _WriteAndRead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, main_grads: list[Tensor], epsilons: list[float], iterations: int, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        normed, moments, *carry = custom_ops.write_and_read(list(inputs), epsilons, iterations)
        ctx.save_for_backward(*inputs, moments)
        ctx.main_grads, ctx.settings = main_grads, (epsilons, iterations)
        return normed, *carry

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> Gradients:
        *inputs, moments = ctx.saved_tensors
        operands = inputs, moments, [*d_outputs[:2], *d_outputs[3:]], *ctx.settings
        if not ctx.main_grads:
            return None, None, None, *custom_ops.write_and_read_backward(*operands)
        d_write = custom_ops.write_and_read_accumulate(*operands, ctx.main_grads)
        return None, None, None, *d_write, None, None, None, None


class _Remixing(torch.autograd.Function):
    """Does to the streams' gradient what their read would, where the write comes without one."""

    @staticmethod
    def forward(ctx: Any, streams: Tensor, comb: Tensor) -> Tensor:
        ctx.save_for_backward(comb)
        return streams.view_as(streams)

    @staticmethod
    def backward(ctx: Any, d_written: Tensor) -> Gradients:
        (comb,) = ctx.saved_tensors
        return custom_ops.write(d_written, d_written[:, :, 0], comb.new_zeros(comb.shape[:-1]), comb.mT), None


def _save_write(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor, Tensor | None], output: Tensor) -> None:
    streams, update, post, comb = inputs
    ctx.save_for_backward(None if comb is None else streams, update, post)


def _write_backward(ctx: Any, d_written: Tensor) -> Gradients:
    streams, update, post = ctx.saved_tensors
    d_update, d_post, d_comb = custom_ops.write_backward(d_written, streams, update, post)
    return d_written, d_update, d_post, None if streams is None else d_comb


custom_ops.write.register_autograd(_write_backward, setup_context=_save_write)


def static_read(
    streams: Tensor, log_alpha: Tensor, norm: Normalization | None, iterations: int
) -> tuple[Tensor, Carry]:
    normed, carried, weights = _StaticRead.apply(streams, log_alpha.contiguous(), *_unpack(norm), iterations)
    return normed, Carry(carried, (weights.detach(), weights))


def dynamic_read(
    streams: Tensor, projection: Projection, norm: Normalization | None, iterations: int, one_pass: bool
) -> tuple[Tensor, Carry]:
    normed, carried, pre, post, comb = _project_and_read(streams, projection, norm, iterations, one_pass)
    return normed, RemixingCarry(carried, (pre.detach(), post, comb))


def write(carry: Carry, update: Tensor) -> Tensor:
    comb = carry.maps[2] if len(carry.maps) == 3 else None
    return custom_ops.write(carry.streams, update, carry.maps[1], comb)


def write_and_read(
    pending: PendingWrite, projection: Projection, norm: Normalization, iterations: int
) -> tuple[Tensor, ...]:
    """The normed read and, if there are iterations, the written streams and their maps."""
    epsilons = [norm.eps, projection.eps, projection.norm_eps]
    write = pending.streams, pending.update, *pending.maps[1:]
    parameters = *projection[:3], norm.weight
    main_grads = [total for total in map(main_grad_of, parameters) if total is not None]
    if len(main_grads) < len(parameters):
        main_grads = []
    return _WriteAndRead.apply(main_grads, epsilons, iterations, *write, *parameters)


def remixing(pending: PendingWrite) -> Carry:
    return RemixingCarry(_Remixing.apply(pending.streams, pending.maps[2]), pending.maps)


def collapse(
    streams: Tensor, projection: Projection | None, norm: Normalization | None, one_pass: bool
) -> Tensor:
    if projection is None:
        return _StaticRead.apply(streams, None, *_unpack(norm), 0)[0]
    return _project_and_read(streams, projection, norm, 0, one_pass)[0]


def _project_and_read(
    streams: Tensor, projection: Projection, norm: Normalization | None, iterations: int, one_pass: bool
) -> tuple[Tensor, ...]:
    fn, base, scale, map_eps, projection_eps = projection
    parameters = fn.contiguous(), base.contiguous(), scale.contiguous()
    return _DynamicRead.apply(
        streams, *parameters, *_unpack(norm), map_eps, projection_eps, iterations, one_pass
    )


def _unpack(norm: Normalization | None) -> tuple[Tensor | None, Tensor | None, float]:
    if norm is None:
        return None, None, 0.0
    return norm.weight.contiguous(), None if norm.bias is None else norm.bias.contiguous(), norm.eps


def _split(joined: Tensor, first: Tensor | None, second: Tensor | None) -> Gradients:
    """The gradients of two vectors, of which the second or both may be absent."""
    if first is None or second is None:
        return None if first is None else joined, None
    return joined[: len(first)], joined[len(first) :]
