"""What the op takes.

Axes: B batch, T tokens, R rank, G groups, N state size, H heads, P head width, S rotary angles.
"""

from typing import NamedTuple

from torch import Tensor

PAIRINGS = ("adjacent", "half")
NORM_EPS = 1e-5


class Mamba3Inputs(NamedTuple):
    """One row of values a token. Any strides will do."""

    q: Tensor  # [B, T, R, G, N], the paper's C
    k: Tensor  # [B, T, R, G, N], the paper's B
    v: Tensor  # [B, T, H, P], the paper's x
    adt: Tensor  # [B, T, H], A·Δ ≤ 0
    dt: Tensor  # [B, T, H], Δ > 0
    trap: Tensor  # [B, T, H], the logit of the trapezoid's λ
    angles: Tensor  # [B, T, H, S], or [B, T, 1, S] for all heads; before tanh
    z: Tensor | None = None  # [B, T, H, P], the gate


class Mamba3Weights(NamedTuple):
    """Parameters of each head. One that is None is switched off."""

    q_bias: Tensor  # [H, R, N]
    k_bias: Tensor  # [H, R, N]
    skip: Tensor | None = None  # [H], the paper's D
    v_up: Tensor | None = None  # [H, R, P], from v to each rank
    z_up: Tensor | None = None  # [H, R, P], from z to each rank
    down: Tensor | None = None  # [H, R, P], from each rank to the output
    norm: Tensor | None = None  # [H, P], the weight of an RMS norm before the gate


class Mamba3State(NamedTuple):
    """All that the next token needs to know of earlier ones. Zeros start a document."""

    phase: Tensor  # [B, H, S], fp32
    h: Tensor  # [B, H, P, N], fp32
    k: Tensor  # [B, R, H, N], the last key with its bias and rotation
    v: Tensor  # [B, H, P], the last value


def check_operands(
    x: Mamba3Inputs, weights: Mamba3Weights, pairing: str, doc_ids: Tensor | None, state: Mamba3State | None
) -> None:
    """Raise ValueError unless the operands fit each other: the GPU code trusts their shapes."""
    if pairing not in PAIRINGS:
        raise ValueError(f"mamba3: pairing is {pairing!r}; use one of: {', '.join(PAIRINGS)}")
    if (x.q.dim(), x.v.dim(), x.angles.dim()) != (5, 4, 4):
        raise ValueError(
            "mamba3: q must be [B, T, R, G, N], v [B, T, H, P] and angles [B, T, H or 1, S]; got "
            f"{tuple(x.q.shape)}, {tuple(x.v.shape)} and {tuple(x.angles.shape)}"
        )
    B, T, R, G, N = x.q.shape
    (H, P), S = x.v.shape[2:], x.angles.shape[3]
    if x.q.numel() == 0 or x.v.numel() == 0:
        raise ValueError(f"mamba3: q {tuple(x.q.shape)} and v {tuple(x.v.shape)} must not be empty")
    if H % G:
        raise ValueError(f"mamba3: {G} groups do not divide {H} heads")
    if N % 2 or not 0 < 2 * S <= N:
        raise ValueError(f"mamba3: needs an even state size N and 1 to N/2 angles; got N={N} and {S} angles")
    for name, tensor in (("k", x.k), ("v", x.v), ("z", x.z)):
        if tensor is not None and tensor.dtype != x.q.dtype:
            raise ValueError(f"mamba3: {name} is {tensor.dtype} but q is {x.q.dtype}; use one dtype")

    expected = [
        ("k", x.k, (B, T, R, G, N)),
        ("v", x.v, (B, T, H, P)),
        ("z", x.z, (B, T, H, P)),
        ("adt", x.adt, (B, T, H)),
        ("dt", x.dt, (B, T, H)),
        ("trap", x.trap, (B, T, H)),
        ("angles", x.angles, (B, T, 1 if x.angles.shape[2] == 1 else H, S)),
        ("q_bias", weights.q_bias, (H, R, N)),
        ("k_bias", weights.k_bias, (H, R, N)),
        ("skip", weights.skip, (H,)),
        ("v_up", weights.v_up, (H, R, P)),
        ("z_up", weights.z_up, (H, R, P)),
        ("down", weights.down, (H, R, P)),
        ("norm", weights.norm, (H, P)),
        ("doc_ids", doc_ids, (B, T)),
    ]
    if state is not None:
        expected += [
            ("state.phase", state.phase, (B, H, S)),
            ("state.h", state.h, (B, H, P, N)),
            ("state.k", state.k, (B, R, H, N)),
            ("state.v", state.v, (B, H, P)),
        ]
    for name, tensor, shape in expected:
        if tensor is not None and tensor.shape != shape:
            raise ValueError(f"mamba3: {name} has shape {tuple(tensor.shape)}; expected {shape}")
        if tensor is not None and tensor.device != x.q.device:
            raise ValueError(f"mamba3: {name} is on {tensor.device} but q is on {x.q.device}")
