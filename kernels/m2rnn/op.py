"""The M2RNN op: one pair of custom ops around either backend.

The torch backend sits behind them too. Its loop over time is then never traced, so compiling takes
as long at any length.
"""

import math
from typing import Any

import torch
from torch import Size, Tensor
from torch.utils.flop_counter import register_flop_formula

from hydralm.kernels.choices import CLIP_RULES
from hydralm.kernels.m2rnn import cuda, reference
from hydralm.kernels.m2rnn.inputs import Inputs, prepare

_BACKENDS = {"torch": reference, "cuda": cuda}


def m2rnn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    f: Tensor,
    weight: Tensor,
    *,
    initial_state: Tensor | None = None,
    doc_ids: Tensor | None = None,
    clip: float | None = None,
    clip_rule: str = "carry",
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Run h_t = f_t h_{t-1} + (1 - f_t) tanh(h_{t-1} W + k_t v_tᵀ), and read y_t = h_tᵀ q_t.

    Each of the five head counts must divide the largest, H. One token with `initial_state` is the
    decoding step.

    Args:
        q, k: [batch, length, heads, K].
        v: [batch, length, heads, V].
        f: [batch, length, heads], in [0, 1]. Pass fp32: bf16 has nothing between 0.996 and 1.
        weight: W, [heads, V, V].
        initial_state: [batch, H, K, V], from which each row's first document continues.
        doc_ids: int32 [batch, length]. The state starts again from zero wherever they change.
        clip: a bound on each element of the state's gradient. It leaves the forward pass alone.
        clip_rule: "carry" bounds what arrives from later tokens, "total" that plus the token's own term.

    Returns:
        y, [batch, length, H, V] in v's dtype, and the state at each row's end, in fp32 or wider.
    """
    if clip is not None and not clip > 0:
        raise ValueError(f"m2rnn: clip must be greater than 0, or None, not {clip}")
    if clip_rule not in CLIP_RULES:
        raise ValueError(f"m2rnn: clip_rule must be one of {CLIP_RULES}, not {clip_rule!r}")
    inputs = prepare((q, k, v, f, weight), initial_state, doc_ids)
    key_dim, value_dim = k.shape[-1], v.shape[-1]
    backend = cuda.select_backend(backend, v.device, v.dtype, key_dim, value_dim).backend
    if backend == "cuda":
        inputs = cuda.pad(inputs)
    training = torch.is_grad_enabled() and any(x.requires_grad for x in inputs[:6])
    bound = math.inf if clip is None else float(clip)
    y, state, _ = _forward(list(inputs[:6]), doc_ids, bound, clip_rule == "total", backend, training)
    return y[..., :value_dim], state[..., :key_dim, :value_dim]


def _gather(tensors: list[Tensor], doc_ids: Tensor | None) -> Inputs:
    return Inputs._make([*tensors, doc_ids])


def _empty_checkpoints(inputs: Inputs, backend: str, training: bool) -> Tensor:
    return _BACKENDS[backend].empty_checkpoints(inputs) if training else inputs.v.new_empty(0)


@torch.library.custom_op("hydralm::m2rnn", mutates_args=())
def _forward(
    tensors: list[Tensor], doc_ids: Tensor | None, clip: float, clip_total: bool, backend: str, training: bool
) -> tuple[Tensor, Tensor, Tensor]:
    inputs = _gather(tensors, doc_ids)
    checkpoints = _empty_checkpoints(inputs, backend, training)
    y, state = _BACKENDS[backend].forward(inputs, checkpoints if training else None)
    return y, state, checkpoints


@_forward.register_fake
def _(
    tensors: list[Tensor], doc_ids: Tensor | None, clip: float, clip_total: bool, backend: str, training: bool
) -> tuple[Tensor, Tensor, Tensor]:
    inputs = _gather(tensors, doc_ids)
    y, state = (x.new_empty(x.shape) for x in (inputs.v, inputs.initial_state))
    return y, state, _empty_checkpoints(inputs, backend, training)


@torch.library.custom_op("hydralm::m2rnn_backward", mutates_args=())
def _backward(
    tensors: list[Tensor],
    doc_ids: Tensor | None,
    checkpoints: Tensor,
    grad_y: Tensor,
    grad_state: Tensor,
    clip: float,
    clip_total: bool,
    backend: str,
) -> list[Tensor]:
    inputs = _gather(tensors, doc_ids)
    return _BACKENDS[backend].backward(inputs, checkpoints, grad_y, grad_state, clip, clip_total)


@_backward.register_fake
def _(tensors: list[Tensor], *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in tensors]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    tensors, doc_ids, *ctx.options, _ = inputs
    ctx.save_for_backward(*tensors, doc_ids, output[2])
    ctx.mark_non_differentiable(output[2])
    # Autograd would otherwise fill a gradient as large as the checkpoints with zeros.
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_y: Tensor | None, grad_state: Tensor | None, _: None) -> tuple[Any, ...]:
    *tensors, doc_ids, checkpoints = ctx.saved_tensors
    inputs = _gather(tensors, doc_ids)
    grad_y = torch.zeros_like(inputs.v) if grad_y is None else grad_y
    grad_state = torch.zeros_like(inputs.initial_state) if grad_state is None else grad_state
    grads = _backward(tensors, doc_ids, checkpoints, grad_y, grad_state, *ctx.options)
    return grads, None, None, None, None, None


_forward.register_autograd(_differentiate, setup_context=_save)


@register_flop_formula(torch.ops.hydralm.m2rnn)
def _forward_flops(shapes: list[Size], *_: Any, **__: Any) -> int:
    """h W, k vᵀ and hᵀ q."""
    _q, k, v, *_rest = shapes
    return 2 * math.prod(v) * k[-1] * (v[-1] + 2)


@register_flop_formula(torch.ops.hydralm.m2rnn_backward)
def _backward_flops(shapes: list[Size], *_: Any, **__: Any) -> int:
    """Two gradients for each of those products. Recomputation is not counted."""
    _q, k, v, *_rest = shapes
    return 4 * math.prod(v) * k[-1] * (v[-1] + 2)
