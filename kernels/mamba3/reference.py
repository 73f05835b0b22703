"""Mamba-3 (arXiv 2603.15569) in plain PyTorch: `step` is the recurrence, `scan` its matmul form.

For each head, with r running over the rank:

    φ_t = φ_{t−1} + π·tanh(angles_t)·Δ_t
    q_tr = Rot(φ_t)(Q_tr + q_bias_r), k_tr likewise, v_tr = V_t ⊙ v_up_r, U_t = Σ_r v_tr k_trᵀ
    h_t = exp(A·Δ_t)·(h_{t−1} + δ_t·U_{t−1}) + γ_t·U_t       γ = σ(trap)·Δ, δ = Δ − γ
    y_t = Σ_r down_r ⊙ norm(h_t q_tr + skip·v_tr) ⊙ silu(Z_t ⊙ z_up_r)
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from hydralm.kernels.mamba3.operands import NORM_EPS, Mamba3Inputs, Mamba3State, Mamba3Weights

CHUNK_ROWS = 64
# exp() of this is 0 in every dtype, and unlike −inf it can be summed and subtracted.
LOWEST_LOG_DECAY = -1e3


def widen(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def rotate(x: Tensor, phase: Tensor, pairing: str) -> Tensor:
    """Turn the first S pairs of x [..., N] by phase [..., S]."""
    angles, half = phase.shape[-1], x.shape[-1] // 2
    cos, sin = phase.cos().to(x.dtype), phase.sin().to(x.dtype)
    if pairing == "half":
        a, a_rest, b, b_rest = x.split([angles, half - angles] * 2, -1)
        return torch.cat([a * cos - b * sin, a_rest, a * sin + b * cos, b_rest], -1)
    pairs, rest = x.split([2 * angles, 2 * (half - angles)], -1)
    a, b = pairs.unflatten(-1, (angles, 2)).unbind(-1)
    return torch.cat([torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2), rest], -1)


def embed(x: Tensor, bias: Tensor, phase: Tensor, pairing: str) -> Tensor:
    """Give each head its q or k: [B, T, R, G, N] and phases [B, H, T, S] to [B, H, T, R, N]."""
    by_group = widen(x).permute(0, 3, 1, 2, 4).contiguous()[:, :, None]
    biased = by_group + bias.unflatten(0, (x.shape[3], -1))[:, :, None]
    return rotate(biased.flatten(1, 2), phase[:, :, :, None], pairing)


def spread(x: Tensor, up: Tensor | None, rank: int) -> Tensor:
    """Give each rank its v or z: [B, T, H, P] to [B, H, T, R, P]."""
    by_head = widen(x).transpose(1, 2).contiguous()[:, :, :, None]
    return by_head.expand(-1, -1, -1, rank, -1) if up is None else by_head * up[:, None]


def read_out(o: Tensor, v: Tensor, x: Mamba3Inputs, weights: Mamba3Weights) -> Tensor:
    """Skip, norm, gate and sum over the rank: o and v [B, H, T, R, P] to y [B, T, H, P]."""
    if weights.skip is not None:
        o = torch.addcmul(o, v, weights.skip[:, None, None, None])
    if weights.norm is not None:
        o = F.rms_norm(o, o.shape[-1:], eps=NORM_EPS) * weights.norm[:, None, None]
    if x.z is not None:
        o = o * F.silu(spread(x.z, weights.z_up, o.shape[3]))
    if weights.down is not None:
        o = o * weights.down[:, None]
    return o.sum(3).transpose(1, 2).to(x.v.dtype).contiguous()


def trapezoid(x: Mamba3Inputs) -> tuple[Tensor, Tensor]:
    """γ and δ, [B, H, T]: the weights of this token's update and of the one before."""
    trap, dt = widen(x.trap).mT, widen(x.dt).mT
    return trap.sigmoid() * dt, (-trap).sigmoid() * dt


def phase_steps(x: Mamba3Inputs) -> Tensor:
    """[B, H, T, S] in fp64, so that sums over a long row stay accurate."""
    return math.pi * (widen(x.angles).tanh() * x.dt[..., None]).transpose(1, 2).double()


def wrap(phase: Tensor, like: Tensor) -> Tensor:
    return phase.remainder(2 * math.pi).to(torch.promote_types(like.dtype, torch.float32))


def pending_update(state: Mamba3State, v_up: Tensor | None) -> Tensor:
    """U of the state's last token, [B, H, P, N]."""
    v = spread(state.v[:, None], v_up, state.k.shape[1])[:, :, 0]
    return v.mT @ state.k.transpose(1, 2).to(v.dtype)


def step(
    x: Mamba3Inputs, weights: Mamba3Weights, pairing: str, state: Mamba3State
) -> tuple[Tensor, Mamba3State]:
    """Advance by one token: T is 1."""
    phase = wrap(state.phase[:, :, None] + phase_steps(x), x.v)
    q, k = embed(x.q, weights.q_bias, phase, pairing), embed(x.k, weights.k_bias, phase, pairing)
    v = spread(x.v, weights.v_up, q.shape[3])
    gamma, delta = (weight[..., None] for weight in trapezoid(x))
    alpha = widen(x.adt).mT.exp()[..., None]
    h = alpha * (state.h + delta * pending_update(state, weights.v_up)) + gamma * (v.mT @ k)[:, :, 0]
    y = read_out(q @ h[:, :, None].mT, v, x, weights)
    return y, Mamba3State(phase[:, :, 0], h, k[:, :, 0].transpose(1, 2), x.v[:, 0])


def scan(
    x: Mamba3Inputs, weights: Mamba3Weights, pairing: str, starts: Tensor, carry: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """All tokens at once. Returns y and, if `carry` is given, the carry after the last token.

    A carry is h_t + δ_{t+1}·U_t turned back by φ_t, so that the phase starts from 0 after it.
    `starts` [B, T] is the first token of each token's document; `carry` belongs to the one at 0.
    """
    length, rank = x.q.shape[1:3]
    chunk = max(CHUNK_ROWS // rank, 1)
    padding = -length % chunk

    def in_chunks(per_token: Tensor) -> Tensor:
        """[B, H, T, ...] to [B, H, chunks, chunk, ...], padded with zeros."""
        pad = (0, 0) * (per_token.dim() - 3) + (0, padding)
        return (F.pad(per_token, pad) if padding else per_token).unflatten(2, (-1, chunk))

    def as_rows(per_rank: Tensor) -> Tensor:
        """[B, H, chunks, chunk, R, width] to matrices with row t·R + r."""
        return per_rank.flatten(3, 4).to(x.v.dtype)

    phase = wrap(_sums_within_documents(phase_steps(x), starts), x.v)
    q = as_rows(in_chunks(embed(x.q, weights.q_bias, phase, pairing)))
    k = as_rows(in_chunks(embed(x.k, weights.k_bias, phase, pairing)))
    values = spread(x.v, weights.v_up, rank)
    v = in_chunks(values)

    # A token enters the state through γ and, one step later, through the next token's δ.
    gamma, delta = trapezoid(x)
    entry = in_chunks(gamma + F.pad(delta[..., 1:] * (starts[:, None, 1:] == starts[:, None, :-1]), (0, 1)))
    log_decay = in_chunks(x.adt.mT.double().clamp(min=LOWEST_LOG_DECAY))
    chunk_docs = torch.cat([starts, starts[:, -1:].expand(-1, padding)], 1)[:, None].unflatten(2, (-1, chunk))
    within, read, write, across = (d.to(v.dtype) for d in _decays(log_decay, chunk_docs))
    mixing = within.tril(-1) * entry[..., None, :] + torch.diag_embed(in_chunks(gamma))

    updates = (as_rows(v * (write * entry)[..., None, None]).mT @ k).flatten(3)
    if carry is None:
        across = across[..., :-1, 1:]
    else:
        updates = torch.cat([carry.flatten(2)[:, :, None], updates.to(carry.dtype)], 2)
    states = (across.to(updates.dtype) @ updates).unflatten(3, (v.shape[-1], -1))

    scores = (q @ k.mT).unflatten(3, (chunk, rank)) * mixing.repeat_interleave(rank, -1)[..., None, :]
    o = widen(as_rows(scores) @ as_rows(v)).view_as(v)
    earlier = (q @ states[:, :, : q.shape[2]].to(q.dtype).mT).view_as(v)
    o = torch.addcmul(o, earlier, read[..., None, None]).flatten(2, 3)
    y = read_out(o[:, :, :length] if padding else o, values, x, weights)
    return y, None if carry is None else rotate(states[:, :, -1], -phase[:, :, -1:], pairing)


def _sums_within_documents(steps: Tensor, starts: Tensor) -> Tensor:
    """Running sums of steps [B, H, T, S] that restart with each document."""
    sums = steps.cumsum(2)
    first_token = starts.long()[:, None, :, None].expand_as(sums)
    return sums - (sums - steps).gather(2, first_token)


def _decays(log_decay: Tensor, docs: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """How much survives from one place to a later one, given [B, H, chunks, chunk] logarithms.

    Returns it token to token within a chunk, from a chunk's start to each token, from each token
    to the chunk's end, and between the chunks + 1 edges of chunks. Nothing leaves its document.
    """

    def between(sums: Tensor, owners: Tensor) -> Tensor:
        linked = (owners[..., :, None] == owners[..., None, :]).tril()
        return (sums[..., :, None] - sums[..., None, :]).masked_fill(~linked, -math.inf).exp()

    sums = log_decay.cumsum(-1)
    edge_sums, edge_docs = F.pad(sums[..., -1].cumsum(-1), (1, 0)), F.pad(docs[..., -1], (1, 0))
    within = between(sums, docs)
    read = sums.exp() * (docs == edge_docs[..., :-1, None])
    return within, read, within[..., -1, :], between(edge_sums, edge_docs)
