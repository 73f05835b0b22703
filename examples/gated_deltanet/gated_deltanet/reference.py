"""The gated delta rule in plain PyTorch, a chunk of tokens at a time.

Token t writes u_t = β_t (v_t − α_t S_{t−1}ᵀ k_t). Within a chunk each write depends linearly on the
earlier ones, so one triangular solve gives them all. That leaves one product per chunk in the loop.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 64


def chunked_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor, starts: Tensor
) -> tuple[Tensor, Tensor]:
    """Takes the operands of `gated_delta_rule`, and computes in the state's precision."""
    length, dtype, size = q.shape[1], v.dtype, min(CHUNK, q.shape[1])
    padding = -length % size

    def in_chunks(x: Tensor) -> Tensor:
        """[batch, heads, chunk, token, channel]. A token of zeros leaves the state as it is."""
        return F.pad(x.to(state.dtype), (0, 0, 0, 0, 0, padding)).movedim(2, 1).unflatten(2, (-1, size))

    q, k, v, log_decay, beta = map(in_chunks, (q, k, v, log_decay[..., None], beta[..., None]))
    starts = torch.cat([starts, starts[:, -1:].expand(-1, padding)], dim=1).view(len(q), 1, -1, size, 1)
    positions = torch.arange(length + padding, device=q.device).view(-1, size, 1)

    # How much is left, at each token, of each earlier write and of the state that entered the chunk.
    elapsed = log_decay.cumsum(3)
    visible = (starts <= positions.mT) & (positions.mT <= positions)
    of_writes = (elapsed - elapsed.mT).masked_fill(~visible, -torch.inf).exp()
    of_state = elapsed.exp() * ((starts == 0) | (starts < positions[:, :1]))

    # The writes are `fresh − erased @ entering`.
    overlaps = (beta * of_writes * (k @ k.mT)).tril(-1)
    targets = beta * torch.cat([v, of_state * k], dim=-1)
    solved = torch.linalg.solve_triangular(overlaps, targets, upper=False, unitriangular=True)
    fresh, erased = solved.split([v.shape[-1], k.shape[-1]], dim=-1)

    keys_at_end = k.mT * of_writes[..., -1:, :]
    transitions = of_state[..., -1:, :] * torch.eye(k.shape[-1], device=k.device) - keys_at_end @ erased
    states = []
    for transition, inflow in zip(transitions.unbind(2), (keys_at_end @ fresh).unbind(2), strict=True):
        states.append(state)
        state = transition @ state + inflow

    entering = torch.stack(states, dim=2)
    y = (of_state * q) @ entering + (of_writes * (q @ k.mT)) @ (fresh - erased @ entering)
    return y.flatten(2, 3)[:, :, :length].movedim(1, 2).to(dtype), state
