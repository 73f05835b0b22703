"""The GPU kernels as `torch.library` ops, with the shapes that the compiler needs.

Small parameters' gradients come back joined in flat tensors, because an op's outputs may not alias.
"""

import math

import torch
from torch import Tensor
from torch.library import custom_op
from torch.utils.flop_counter import register_flop_formula

from hydralm.kernels.hardware import on_operands_gpu
from hydralm.kernels.mhc.gpu import hopper


@custom_op("hydralm::mhc_static_read", mutates_args=())
@on_operands_gpu
def static_read(
    streams: Tensor,
    log_alpha: Tensor | None,
    gain: Tensor | None,
    bias: Tensor | None,
    eps: float,
    iterations: int,
) -> list[Tensor]:
    """[normed, weights]. Without log_alpha, only the normed mean."""
    from hydralm.kernels.mhc.gpu.extract import extract_forward
    from hydralm.kernels.mhc.gpu.static_maps import static_maps_forward

    if log_alpha is None:
        return [extract_forward(streams, None, gain, bias, eps)]
    weights = static_maps_forward(log_alpha, streams.shape[0], streams.shape[1], iterations)
    return [extract_forward(streams, weights, gain, bias, eps), weights]


@static_read.register_fake
def _(streams: Tensor, log_alpha: Tensor | None, *_: object) -> list[Tensor]:
    batch, length, n, width = streams.shape
    weights = [] if log_alpha is None else [_floats(streams, batch, length, n)]
    return [streams.new_empty(batch, length, width), *weights]


@custom_op("hydralm::mhc_static_read_backward", mutates_args=())
@on_operands_gpu
def static_read_backward(
    streams: Tensor,
    log_alpha: Tensor | None,
    gain: Tensor | None,
    bias: Tensor | None,
    weights: Tensor | None,
    d_normed: Tensor,
    d_carried: Tensor | None,
    d_post: Tensor | None,
    eps: float,
    iterations: int,
) -> list[Tensor]:
    """The gradients of the streams, of gain and bias, and of log_alpha if there is one."""
    from hydralm.kernels.mhc.gpu.extract import extract_backward
    from hydralm.kernels.mhc.gpu.static_maps import static_maps_backward
    from hydralm.kernels.mhc.gpu.totals import totals

    d_streams, d_pre, d_norm = extract_backward(
        d_normed, d_carried, streams, weights, gain, bias, eps, spread=True
    )
    if log_alpha is None or d_post is None:
        return [d_streams, *totals(d_norm)]
    d_log_alpha = static_maps_backward(d_pre, d_post.contiguous(), log_alpha, iterations)
    return [d_streams, *totals(d_norm, d_log_alpha)]


@static_read_backward.register_fake
def _(
    streams: Tensor, log_alpha: Tensor | None, gain: Tensor | None, bias: Tensor | None, *_: object
) -> list[Tensor]:
    d_log_alpha = [] if log_alpha is None else [_joined(streams, log_alpha)]
    return [streams.new_empty(streams.shape), _joined(streams, gain, bias), *d_log_alpha]


@custom_op("hydralm::mhc_dynamic_read", mutates_args=())
@on_operands_gpu
def dynamic_read(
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
) -> list[Tensor]:
    """[normed, mixes, inverse_rms, pre, post, comb]. With one scale, a collapse: no post or comb."""
    from hydralm.kernels.mhc.gpu.dynamic_maps import dynamic_maps_forward
    from hydralm.kernels.mhc.gpu.extract import extract_forward
    from hydralm.kernels.mhc.gpu.one_pass import project_and_extract
    from hydralm.kernels.mhc.gpu.project import project_forward

    normed = None
    if one_pass:
        epsilons = eps, map_eps, projection_eps
        normed, mixes, inverse_rms = project_and_extract(streams, fn, base, scale, gain, bias, epsilons)
    else:
        mixes, inverse_rms = project_forward(streams, fn, projection_eps)
    maps = dynamic_maps_forward(mixes, base, scale, streams.shape[2], iterations, map_eps)
    if normed is None:
        normed = extract_forward(streams, maps[0], gain, bias, eps)
    return [normed, mixes, inverse_rms, *maps]


@dynamic_read.register_fake
def _(streams: Tensor, fn: Tensor, base: Tensor, scale: Tensor, *_: object) -> list[Tensor]:
    batch, length, n, width = streams.shape
    shapes = [(fn.shape[0],), (), (n,), (n,), (n, n)][: 2 + len(scale)]
    return [streams.new_empty(batch, length, width), *(_floats(streams, batch, length, *s) for s in shapes)]


@custom_op("hydralm::mhc_dynamic_read_backward", mutates_args=())
@on_operands_gpu
def dynamic_read_backward(
    streams: Tensor,
    fn: Tensor,
    base: Tensor,
    scale: Tensor,
    gain: Tensor | None,
    bias: Tensor | None,
    mixes: Tensor,
    inverse_rms: Tensor,
    pre: Tensor,
    comb: Tensor | None,
    d_normed: Tensor,
    d_written: Tensor | None,
    d_post_comb: list[Tensor],
    eps: float,
    map_eps: float,
    iterations: int,
) -> list[Tensor]:
    """The gradients of the streams, of gain and bias, of base and scale, and of fn."""
    from hydralm.kernels.mhc.gpu.dynamic_maps import dynamic_maps_backward
    from hydralm.kernels.mhc.gpu.extract import extract_backward
    from hydralm.kernels.mhc.gpu.project import project_backward
    from hydralm.kernels.mhc.gpu.totals import totals

    pullback, d_pre, d_norm = extract_backward(d_normed, None, streams, pre, gain, bias, eps, spread=False)
    d_maps = [d_pre, *(grad.contiguous() for grad in d_post_comb)]
    d_products, radial, d_base_scale = dynamic_maps_backward(
        d_maps, mixes, inverse_rms, base, scale, iterations, map_eps, streams.dtype
    )
    d_streams, d_fn = project_backward(
        d_written, d_normed, gain, pullback, d_products, radial, streams, fn, pre, comb
    )
    return [d_streams, *totals(d_norm, d_base_scale, d_fn)]


@dynamic_read_backward.register_fake
def _(
    streams: Tensor,
    fn: Tensor,
    base: Tensor,
    scale: Tensor,
    gain: Tensor | None,
    bias: Tensor | None,
    *_: object,
) -> list[Tensor]:
    parameters = [_joined(streams, gain, bias), _joined(streams, base, scale), _joined(streams, fn)]
    return [streams.new_empty(streams.shape), *parameters]


@custom_op("hydralm::mhc_write", mutates_args=())
@on_operands_gpu
def write(streams: Tensor, update: Tensor, post: Tensor, comb: Tensor | None) -> Tensor:
    from hydralm.kernels.mhc.gpu.inject import inject_forward

    return inject_forward(streams, update, post.contiguous(), None if comb is None else comb.contiguous())


@write.register_fake
def _(streams: Tensor, *_: object) -> Tensor:
    return streams.new_empty(streams.shape)


@custom_op("hydralm::mhc_write_backward", mutates_args=())
@on_operands_gpu
def write_backward(
    d_written: Tensor, streams: Tensor | None, update: Tensor, post: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the update, of post and of comb, which is empty without `streams`."""
    from hydralm.kernels.mhc.gpu.inject import inject_backward

    return inject_backward(d_written, streams, update, post.contiguous())


@write_backward.register_fake
def _(
    d_written: Tensor, streams: Tensor | None, update: Tensor, post: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    columns = 0 if streams is None else post.shape[2]
    return update.new_empty(update.shape), _floats(post, *post.shape), _floats(post, *post.shape, columns)


@custom_op("hydralm::mhc_write_and_read", mutates_args=())
@on_operands_gpu
def write_and_read(inputs: list[Tensor], epsilons: list[float], iterations: int) -> list[Tensor]:
    """Takes streams, update, post, comb, fn, base, scale and gain, and the epsilons of norm, maps and fn.

    Returns [normed, moments, streams, pre, post, comb]. Without iterations, a collapse: only the first two.
    """
    outputs = _read_outputs(inputs, epsilons, iterations)
    hopper.forward(inputs, outputs, epsilons, iterations)
    return outputs


@write_and_read.register_fake
def _read_outputs(inputs: list[Tensor], epsilons: list[float], iterations: int) -> list[Tensor]:
    streams, fn = inputs[0], inputs[4]
    batch, length, n, width = streams.shape
    moments = _floats(streams, batch, length, hopper.moments_per_token(n, len(fn)))
    outputs = [streams.new_empty(batch, length, width), moments]
    if iterations:
        outputs.append(streams.new_empty(streams.shape))
        outputs += [_floats(streams, batch, length, *shape) for shape in [(n,), (n,), (n, n)]]
    return outputs


@custom_op("hydralm::mhc_write_and_read_backward", mutates_args=())
@on_operands_gpu
def write_and_read_backward(
    inputs: list[Tensor], moments: Tensor, d_outputs: list[Tensor], epsilons: list[float], iterations: int
) -> list[Tensor]:
    """The gradients of all the inputs. `d_outputs` leaves out moments and pre."""
    d_inputs = _input_gradients(inputs)
    hopper.backward(inputs, moments, d_outputs, d_inputs, epsilons, iterations, accumulate=False)
    return d_inputs


@write_and_read_backward.register_fake
def _input_gradients(inputs: list[Tensor], *_: object) -> list[Tensor]:
    rows = [inputs[0].new_empty(each.shape) for each in inputs[:2]]
    return [*rows, *(_floats(each, *each.shape) for each in inputs[2:])]


@custom_op("hydralm::mhc_write_and_read_accumulate", mutates_args=["totals"])
@on_operands_gpu
def write_and_read_accumulate(
    inputs: list[Tensor],
    moments: Tensor,
    d_outputs: list[Tensor],
    epsilons: list[float],
    iterations: int,
    totals: list[Tensor],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The same, but it adds the parameters' gradients to `totals`, and returns only the write's."""
    d_write = _write_gradients(inputs)
    hopper.backward(inputs, moments, d_outputs, [*d_write, *totals], epsilons, iterations, accumulate=True)
    return d_write


@write_and_read_accumulate.register_fake
def _write_gradients(inputs: list[Tensor], *_: object) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    d_streams, d_update, d_post, d_comb = _input_gradients(inputs[:4])
    return d_streams, d_update, d_post, d_comb


# As for the reference, only the projection's matrix products count.
@register_flop_formula(torch.ops.hydralm.mhc_dynamic_read)
def _projection_flops(streams: torch.Size, fn: torch.Size, *_: object, **__: object) -> int:
    return 2 * streams[0] * streams[1] * fn[0] * fn[1]


@register_flop_formula(torch.ops.hydralm.mhc_dynamic_read_backward)
def _projection_backward_flops(streams: torch.Size, fn: torch.Size, *_: object, **__: object) -> int:
    return 2 * _projection_flops(streams, fn)


@register_flop_formula(torch.ops.hydralm.mhc_write_and_read)
def _fused_flops(inputs: list[torch.Size], *_: object, **__: object) -> int:
    return 2 * math.prod(inputs[0][:2]) * math.prod(inputs[4])


@register_flop_formula(
    [torch.ops.hydralm.mhc_write_and_read_backward, torch.ops.hydralm.mhc_write_and_read_accumulate]
)
def _fused_backward_flops(inputs: list[torch.Size], *_: object, **__: object) -> int:
    return 4 * math.prod(inputs[0][:2]) * math.prod(inputs[4])


def _floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def _joined(like: Tensor, *parameters: Tensor | None) -> Tensor:
    return _floats(like, sum(parameter.numel() for parameter in parameters if parameter is not None))
