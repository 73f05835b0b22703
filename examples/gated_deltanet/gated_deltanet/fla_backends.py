"""flash-linear-attention's kernels as custom ops, which torch.compile and `hydralm plan` can trace."""

import importlib.util
from typing import Any

import torch
from torch import Tensor

# A decay of e^-30 empties the state, to within fp32's rounding. fla's own `cu_seqlens` would wait for the
# host, and would change its shape with the number of documents.
RESET_LOG_DECAY = -30.0
MAX_KEY_DIM = 256


@torch.compiler.assume_constant_result
def obstacle(backend: str, device: torch.device, dtype: torch.dtype, key_dim: int, value_dim: int) -> str:
    """Why the backend cannot run, or nothing if it can."""
    if importlib.util.find_spec("fla") is None:
        return "needs the fla-core package"
    if dtype != torch.bfloat16:
        return f"needs bfloat16, not {dtype}"
    if key_dim > MAX_KEY_DIM or key_dim % 16 or value_dim % 16:
        return f"needs key and value widths in multiples of 16, and keys of at most {MAX_KEY_DIM}"
    if backend == "fla" and device.type == "cuda" and importlib.util.find_spec("tilelang") is None:
        from fla.utils import IS_NVIDIA_HOPPER, TRITON_ABOVE_3_7_1

        if IS_NVIDIA_HOPPER and not TRITON_ABOVE_3_7_1:  # fla refuses, since its gradients would be wrong
            return "needs Triton 3.7.1 or the tilelang package on Hopper GPUs"
    return ""


def fla_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    state: Tensor,
    starts: Tensor,
    backend: str,
) -> tuple[Tensor, Tensor]:
    resets = (starts == torch.arange(q.shape[1], device=q.device)) & (starts > 0)
    log_decay = log_decay.masked_fill(resets[..., None], RESET_LOG_DECAY)
    if backend == "fla_kda":  # Kimi Delta Attention is the same rule, with a decay for each key channel
        log_decay = log_decay[..., None].expand_as(k)
    return _forward([x.contiguous() for x in (q, k, v, log_decay, beta, state)], backend)


def _kernel(operands: list[Tensor], backend: str) -> tuple[Tensor, Tensor]:
    from fla.ops import chunk_gated_delta_rule, chunk_kda

    *tokens, state = operands
    kernel = chunk_kda if backend == "fla_kda" else chunk_gated_delta_rule
    return kernel(*tokens, scale=1.0, initial_state=state, output_final_state=True)


@torch.library.custom_op("gated_deltanet::forward", mutates_args=())
def _forward(operands: list[Tensor], backend: str) -> tuple[Tensor, Tensor]:
    return _kernel([x.detach() for x in operands], backend)


@torch.library.custom_op("gated_deltanet::backward", mutates_args=())
def _backward(operands: list[Tensor], d_y: Tensor, d_state: Tensor, backend: str) -> list[Tensor]:
    """fla's backward pass is public only through autograd, so the forward pass runs again.

    Inside a custom op, autograd records a `torch.autograd.Function` such as fla's, and nothing else.
    """
    leaves = [x.detach().requires_grad_() for x in operands]
    with torch.enable_grad():
        gradients = torch.autograd.grad(_kernel(leaves, backend), leaves, (d_y, d_state))
    return [gradient.contiguous() for gradient in gradients]


def _save(ctx: Any, inputs: tuple[list[Tensor], str], output: Any) -> None:
    operands, ctx.backend = inputs
    ctx.save_for_backward(*operands)


def _differentiate(ctx: Any, d_y: Tensor, d_state: Tensor) -> tuple[list[Tensor], None]:
    return _backward(list(ctx.saved_tensors), d_y, d_state, ctx.backend), None


_forward.register_fake(lambda operands, _: (torch.empty_like(operands[2]), torch.empty_like(operands[5])))
_backward.register_fake(lambda operands, *_: [torch.empty_like(x) for x in operands])
_forward.register_autograd(_differentiate, setup_context=_save)
