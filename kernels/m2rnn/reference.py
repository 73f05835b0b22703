"""M2RNN in plain PyTorch, a token at a time: tanh rules out a chunked matmul form.

    z_t = tanh(h_{t-1} W + k_t v_tᵀ)      h_t = f_t h_{t-1} + (1 - f_t) z_t      y_t = h_tᵀ q_t

The backward pass is written out, because it clips the state's gradient, and because autograd would
keep every state. Here states are held transposed, [batch, heads, V, K]: the long axis vectorises,
and the heads that share a q or k stack into one matrix.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hydralm.kernels.m2rnn.inputs import Inputs

# The forward pass keeps the state before each chunk. The backward pass recomputes the others.
CHUNK = 16


class _Token(NamedTuple):
    q: Tensor  # [batch, q heads, 1, K]
    k: Tensor  # [batch, k heads, 1, K]
    v: Tensor  # [batch, heads, V, 1]
    f: Tensor  # [batch, heads, 1, 1]
    continues: Tensor | None  # [batch, 1, 1, 1], false where a document starts


def empty_checkpoints(inputs: Inputs) -> Tensor:
    batch, length, heads, key_dim, value_dim = inputs.sizes
    chunks = (length + CHUNK - 1) // CHUNK
    return inputs.initial_state.new_empty(chunks, batch, heads, value_dim, key_dim)


def forward(inputs: Inputs, checkpoints: Tensor | None) -> tuple[Tensor, Tensor]:
    """y and the final state. Fills `checkpoints`."""
    h, tokens, ys = inputs.initial_state.mT.contiguous(), _tokens(inputs), []
    for t, (token, (_, _, h_next)) in enumerate(zip(tokens, _run(h, tokens, inputs.weight), strict=True)):
        if checkpoints is not None and t % CHUNK == 0:
            checkpoints[t // CHUNK] = h
        h = h_next
        ys.append(_sum_over_keys(h, token.q))
    return torch.stack(ys, dim=1).to(inputs.v.dtype), h.mT.contiguous()


def backward(
    inputs: Inputs, checkpoints: Tensor, grad_y: Tensor, grad_state: Tensor, clip: float, clip_total: bool
) -> list[Tensor]:
    """The gradients of q, k, v, f, the weight and the initial state."""
    tokens, weight = _tokens(inputs), inputs.weight
    dys = grad_y.to(weight.dtype).transpose(0, 1).contiguous().unsqueeze(-1)
    e = grad_state.mT.clone(memory_format=torch.contiguous_format)  # reaches h_t from later tokens
    weights = weight.expand(len(e), -1, -1, -1).contiguous()
    grad_weights, grads = torch.zeros_like(weights), []
    for chunk in reversed(range(len(checkpoints))):
        span = slice(chunk * CHUNK, (chunk + 1) * CHUNK)
        steps = list(
            zip(tokens[span], dys[span], _run(checkpoints[chunk], tokens[span], weight), strict=True)
        )
        while steps:
            (q, k, v, f, continues), dy, (h_before, z, h) = steps.pop()
            if clip_total:
                g = _add_outer(e, dy, q).clamp_(-clip, clip)
            else:
                g = _add_outer(e.clamp_(-clip, clip), dy, q)
            p = torch.ops.aten.tanh_backward(g, z).mul_(1 - f)
            grad_f = torch.sub(h_before, z, out=z).mul_(g).sum((-2, -1))
            grads.append(
                (_sum_over_values(h, dy, q), _sum_over_values(p, v, k), _sum_over_keys(p, k), grad_f)
            )
            _add_product(grad_weights, h_before, p.mT)
            e = _add_product(g.mul_(f), weights, p)
            if continues is not None:
                e.mul_(continues)
    per_token = (torch.stack(column[::-1], dim=1) for column in zip(*grads, strict=True))
    dense = (*per_token, grad_weights.sum(0), e.mT.contiguous())
    return [grad.to(like.dtype) for grad, like in zip(dense, inputs[:6], strict=True)]


def _tokens(inputs: Inputs) -> list[_Token]:
    q, k, v, f = (x.to(inputs.weight.dtype).transpose(0, 1).contiguous() for x in inputs[:4])
    continues: list[Tensor | None] = [None] * len(q)
    if inputs.doc_ids is not None:
        same = (inputs.doc_ids[:, 1:] == inputs.doc_ids[:, :-1]).T
        # Most tokens start no document, but asking a GPU which do would wait for it.
        skip = same.all(1).tolist() if same.is_cpu else [False] * len(same)
        continues[1:] = [None if s else row.view(-1, 1, 1, 1) for s, row in zip(skip, same, strict=True)]
    columns = (q.unsqueeze(-2), k.unsqueeze(-2), v.unsqueeze(-1), f[..., None, None], continues)
    return [_Token(*token) for token in zip(*columns, strict=True)]


def _run(h: Tensor, tokens: list[_Token], weight: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """h_{t-1}, z_t and h_t for each token."""
    weights = weight.mT.expand(len(h), -1, -1, -1).contiguous()
    for _, k, v, f, continues in tokens:
        h_before = h if continues is None else h.where(continues, 0)
        z = _add_outer(weights @ h_before, v, k).tanh_()
        h = torch.lerp(z, h_before, f)
        yield h_before, z, h


def _stack(x: Tensor, key: Tensor) -> Tensor:
    """[batch, heads, V, n] as [batch, key's heads, V times the heads that share one, n]."""
    return x.view(len(x), key.shape[1], -1, x.shape[-1])


def _add_outer(h: Tensor, value: Tensor, key: Tensor) -> Tensor:
    _stack(h, key).addcmul_(_stack(value, key), key)
    return h


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    total.flatten(0, 1).baddbmm_(a.flatten(0, 1), b.flatten(0, 1))
    return total


def _sum_over_keys(h: Tensor, key: Tensor) -> Tensor:
    return (key @ _stack(h, key).mT).view(h.shape[:-1])


def _sum_over_values(h: Tensor, value: Tensor, key: Tensor) -> Tensor:
    """Also sums over the heads that share one of `key`'s."""
    return (_stack(value, key).mT @ _stack(h, key)).squeeze(-2)
