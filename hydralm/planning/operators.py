"""What an op's fake does not tell: how fast it runs, and the memory that it takes only while it does."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

LOSS_CHUNK_BYTES = 2**27
BLOCK_MASK_LAUNCHES = 12  # half of them, charged to each direction


class Work(NamedTuple):
    family: str = "memory"  # its entry in the speed model
    flops: int = 0
    scratch: int = 0  # bytes
    serial_steps: int = 0  # that no amount of parallel hardware shortens
    launches: int = 1


def is_opaque(op: Any) -> bool:
    """Whether the compiler has to call this op as it is, on operands that are in memory."""
    return op.namespace == "hydralm" or op.overloadpacket in flop_registry


def work_of(op: Any, arguments: Sequence[Any], options: dict[str, Any], result: Any) -> Work:
    """For an opaque op. The tensors need only shapes and dtypes."""
    name = op.overloadpacket.__name__
    if name.startswith("_scaled_dot_product"):
        return _attention(arguments[0], products=5 if name.endswith("backward") else 2)
    formula = flop_registry.get(op.overloadpacket)
    flops = formula(*arguments, **options, out_val=result) if formula else 0
    if name in _OPS:
        return _OPS[name](flops, *arguments)
    if op.namespace == "aten":
        return Work("fp32_matmul" if arguments[0].dtype == torch.float32 else "matmul", flops)
    return Work("memory", flops)


def _attention(like_q: Tensor, products: int) -> Work:
    """PyTorch's formula ignores the causal mask, and in 2.11 refuses grouped queries."""
    return Work("attention", products * like_q.numel() * like_q.shape[2], launches=BLOCK_MASK_LAUNCHES)


def _mamba3_forward(flops: int, *_: Any) -> Work:
    return Work("mamba3", flops)


def _mamba3_backward(flops: int, operands: list[Tensor], states: Tensor, *_: Any) -> Work:
    """The gradients of half of each head's own q or k, of each rank's output, and of the states."""
    q, _k, v, *_rest = operands
    rank, groups, heads = q.shape[2], q.shape[3], v.shape[2]
    return Work("mamba3", flops, q.nbytes * heads // (2 * groups) + v.nbytes * rank + states.nbytes)


def _m2rnn(flops: int, tensors: list[Tensor], *rest: Any) -> Work:
    on_torch = any(isinstance(argument, str) and argument == "torch" for argument in rest)
    return Work("m2rnn_torch" if on_torch else "m2rnn", flops, serial_steps=tensors[0].shape[1])


def _experts_forward(flops: int, x: Tensor, expert_ids: Tensor, *_: Any) -> Work:
    """Each slot's result, before a token's slots are summed."""
    return Work("experts", flops, x.nbytes * expert_ids.shape[1])


def _experts_backward(flops: int, grad_y: Tensor, x: Tensor, expert_ids: Tensor, *_: Any) -> Work:
    return _experts_forward(flops, x, expert_ids)


def _segments(flops: int, rows: Tensor, *_: Any) -> Work:
    """The fallback pads its segments, and copies an expert's matrix for each page of rows."""
    return Work("experts_torch", flops, 3 * rows.nbytes)


def _loss(flops: int, hidden: Tensor, weight: Tensor, *_: Any) -> Work:
    """One chunk of logits, and the weight in their precision."""
    logits = min(LOSS_CHUNK_BYTES, len(hidden) * len(weight) * hidden.itemsize)
    return Work("loss", flops, logits + weight.numel() * hidden.itemsize)


_OPS: dict[str, Callable[..., Work]] = {
    "mamba3_forward": _mamba3_forward,
    "mamba3_backward": _mamba3_backward,
    "m2rnn": _m2rnn,
    "m2rnn_backward": _m2rnn,
    "experts_forward": _experts_forward,
    "experts_backward": _experts_backward,
    "segment_linear": _segments,
    "segment_outer": _segments,
    "head_cross_entropy": _loss,
}
