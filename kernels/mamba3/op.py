"""The Mamba-3 op: checks, the choice of backend, and the decoding state around the scan."""

import functools

import torch
from torch import Tensor

from hydralm.kernels.backend import Choice, choose
from hydralm.kernels.documents import document_starts
from hydralm.kernels.mamba3 import gpu, hopper, plan, reference
from hydralm.kernels.mamba3.operands import Mamba3Inputs, Mamba3State, Mamba3Weights, check_operands


def select_backend(
    backend: str, device: torch.device, dtype: torch.dtype, *, rank: int, state_size: int, head_dim: int
) -> Choice:
    """The backend that `mamba3` takes for these sizes."""
    sizes = dtype, rank, state_size, head_dim
    obstacles = {"cuda": hopper.obstacle(device, *sizes), "triton": plan.obstacle(*sizes)}
    return choose("mamba3", backend, device, obstacles)


def mamba3(
    inputs: Mamba3Inputs,
    weights: Mamba3Weights,
    *,
    pairing: str,
    doc_ids: Tensor | None = None,
    state: Mamba3State | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Mamba3State | None]:
    """Returns y [B, T, H, P] and, if `state` is given, the state after each row's last token.

    `pairing` says which coordinates angle i turns: "adjacent" (2i, 2i + 1) or "half" (i, i + N/2).
    A document starts wherever `doc_ids` [B, T] changes; a row's first one continues from `state`,
    which is left as it is. Gradients flow into and out of the state. With gradients off, one token
    and a state take the single-token step.
    """
    check_operands(inputs, weights, pairing, doc_ids, state)
    q, v = inputs.q, inputs.v
    choice = select_backend(
        backend, v.device, v.dtype, rank=q.shape[2], state_size=q.shape[4], head_dim=v.shape[3]
    )
    on_gpu = choice.backend != "torch"
    scan = functools.partial(gpu.scan, backend=choice.backend) if on_gpu else reference.scan
    step = gpu.step if on_gpu else reference.step
    if state is not None and v.shape[1] == 1 and not torch.is_grad_enabled():
        return step(inputs, weights, pairing, state)

    starts = document_starts(doc_ids, v)
    if state is None:
        return scan(inputs, weights, pairing, starts, None)[0], None
    y, carry = scan(inputs, weights, pairing, starts, _carry_of(state, inputs, weights, pairing))
    assert carry is not None
    return y, _state_of(carry, state, inputs, weights, pairing, starts)


def _carry_of(state: Mamba3State, x: Mamba3Inputs, weights: Mamba3Weights, pairing: str) -> Tensor:
    _, delta = reference.trapezoid(x)
    carry = state.h + delta[:, :, :1, None] * reference.pending_update(state, weights.v_up)
    return reference.rotate(carry, -state.phase[:, :, None], pairing)


def _state_of(
    carry: Tensor, before: Mamba3State, x: Mamba3Inputs, weights: Mamba3Weights, pairing: str, starts: Tensor
) -> Mamba3State:
    last_doc = starts[:, None, -1:, None]
    gained = (reference.phase_steps(x) * (starts[:, None, :, None] == last_doc)).sum(2, keepdim=True)
    phase = reference.wrap(before.phase[:, :, None] * (last_doc == 0) + gained, x.v)
    k = reference.embed(x.k[:, -1:], weights.k_bias, phase, pairing)[:, :, 0].transpose(1, 2)
    return Mamba3State(phase[:, :, 0], reference.rotate(carry, phase, pairing), k, x.v[:, -1])
