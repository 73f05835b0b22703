"""From attention's input projection to q, k and v: the token shift, value embedding, QK-norm and RoPE."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hydralm.kernels.attention.op import select_backend
from hydralm.kernels.hardware import on_operands_gpu

NORM_EPS = 1e-6
GATE_RANGE = 3.0


class Heads(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    rope_base: float  # 0 for no rotation
    qk_norm: bool
    score_gain: float


def attention_inputs(
    projected: Tensor,
    positions: Tensor,
    heads: Heads,
    shift: Tensor | None = None,
    embedding: Tensor | None = None,
    history: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v, each [batch, seq, heads, dim].

    `projected` [batch, seq, columns] holds q, k, v, a gate for each value head if there is an `embedding`,
    and any padding. `positions` [batch, seq] count from each document's start. `shift` [2, kv_heads · dim]
    is the share of k and of v that comes from the token before. In decoding, `history` holds that token's k
    and v, and is moved on.
    """
    backend = select_backend(backend, projected.device, projected.dtype, heads.head_dim).backend
    if backend == "torch" or history is not None:
        return reference(projected, positions, heads, shift, embedding, history)
    return _forward(projected, positions.int(), shift, embedding, *heads)


def reference(
    projected: Tensor,
    positions: Tensor,
    heads: Heads,
    shift: Tensor | None,
    embedding: Tensor | None,
    history: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    wide = projected.to(torch.promote_types(projected.dtype, torch.float32))
    query_width, key_width = heads.heads * heads.head_dim, heads.kv_heads * heads.head_dim
    q, kv, gates = wide.tensor_split([query_width, query_width + 2 * key_width], dim=-1)
    if shift is not None:
        first = torch.zeros_like(kv[:, :1]) if history is None else history
        before = torch.cat([first, kv[:, :-1]], dim=1).where(positions[..., None] > 0, 0)
        if history is not None:
            history.copy_(kv[:, -1:].detach())
        kv = kv + shift.flatten() * (before - kv)
    q, k, v = (part.unflatten(-1, (-1, heads.head_dim)) for part in (q, *kv.chunk(2, dim=-1)))
    if embedding is not None:
        v = v + GATE_RANGE * gates[..., : heads.kv_heads, None].sigmoid() * embedding.view(v.shape)
    if heads.qk_norm:
        q, k = (F.rms_norm(part, part.shape[-1:], eps=NORM_EPS) for part in (q, k))
    if heads.rope_base:
        q, k = (_rotate(part, positions, heads.rope_base) for part in (q, k))
    return (heads.score_gain * q).to(projected.dtype), k.to(projected.dtype), v.to(projected.dtype)


def _rotate(x: Tensor, positions: Tensor, base: float) -> Tensor:
    """Turn coordinates (i, i + dim/2) of x [batch, seq, heads, dim] by position · base^(−2i/dim)."""
    pairs = x.shape[-1] // 2
    angles = positions[..., None, None] * base ** (
        torch.arange(pairs, device=x.device, dtype=x.dtype) / -pairs
    )
    first, second = x.chunk(2, dim=-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)


_OPERANDS = (
    "Tensor projected, Tensor positions, Tensor? shift, Tensor? embedding, "
    "int heads, int kv_heads, int head_dim, float rope_base, bool qk_norm, float score_gain"
)


@torch.library.custom_op(
    "hydralm::attention_inputs", mutates_args=(), schema=f"({_OPERANDS}) -> (Tensor, Tensor, Tensor)"
)
@on_operands_gpu
def _forward(*operands: Any) -> tuple[Tensor, Tensor, Tensor]:
    from hydralm.kernels.attention import input_kernels

    outputs = _empty_outputs(*operands)
    input_kernels.launch(input_kernels.make_inputs, operands[:4], Heads(*operands[4:]), outputs)
    return outputs


@_forward.register_fake
def _empty_outputs(projected: Tensor, *operands: Any) -> tuple[Tensor, Tensor, Tensor]:
    heads = Heads(*operands[3:])
    counts = heads.heads, heads.kv_heads, heads.kv_heads
    q, k, v = (projected.new_empty(*projected.shape[:2], count, heads.head_dim) for count in counts)
    return q, k, v


@torch.library.custom_op(
    "hydralm::attention_inputs_backward",
    mutates_args=(),
    schema=f"(Tensor dq, Tensor dk, Tensor dv, {_OPERANDS}) -> (Tensor, Tensor, Tensor)",
)
@on_operands_gpu
def _backward(dq: Tensor, dk: Tensor, dv: Tensor, *operands: Any) -> tuple[Tensor, Tensor, Tensor]:
    from hydralm.kernels.attention import input_kernels

    d_projected, d_shift, d_embedding = _empty_gradients(dq, dk, dv, *operands)
    heads = Heads(*operands[4:])
    shares = d_shift.new_empty(input_kernels.token_blocks(d_projected, heads), *d_shift.shape)
    tensors = dq.contiguous(), dk.contiguous(), dv.contiguous(), d_projected, shares, d_embedding
    input_kernels.launch(input_kernels.input_gradients, operands[:4], heads, tensors)
    return d_projected, shares.sum(0), d_embedding


@_backward.register_fake
def _empty_gradients(dq: Tensor, dk: Tensor, dv: Tensor, *operands: Any) -> tuple[Tensor, Tensor, Tensor]:
    """That of an absent operand has no elements."""
    projected, _, shift, embedding = operands[:4]
    d_shift = projected.new_empty(0 if shift is None else shift.shape, dtype=torch.float32)
    d_embedding = projected.new_empty(0 if embedding is None else embedding.shape)
    return projected.new_empty(projected.shape), d_shift, d_embedding


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.heads = inputs[4:]


def _gradients(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
    _, _, shift, embedding = operands = ctx.saved_tensors
    d_projected, d_shift, d_embedding = _backward(*d_outputs, *operands, *ctx.heads)
    optional = None if shift is None else d_shift, None if embedding is None else d_embedding
    return d_projected, None, *optional, *(None for _ in ctx.heads)


_forward.register_autograd(_gradients, setup_context=_save)
