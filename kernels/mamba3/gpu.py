"""The GPU backends as PyTorch sees them: custom ops, and the functions that prepare their operands.

The scans take one form only, so that the kernels need few variants. N is padded to two halves, and for
Triton its pairs are adjacent; P is padded in `gains` and the carry; absent weights are ones or zeros:

    q, k [B, T, R, G, N]      v, z [B, T, H, P]        angles [B, T, H or 1, S]     starts [B, T]
    rates [B, H, 3, T]: A·Δ, Δ, trap                   biases [2, H, R, N]: of q, of k
    gains [H, 4, R, P]: skip, v_up, z_up, down         carry [B, H, P, N]
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from hydralm.kernels.hardware import gpu_of, on_operands_gpu
from hydralm.kernels.mamba3 import hopper
from hydralm.kernels.mamba3.operands import Mamba3Inputs, Mamba3State, Mamba3Weights
from hydralm.kernels.mamba3.plan import Plan, Tuning, padded, tuning_for
from hydralm.kernels.mamba3.reference import CHUNK_ROWS


def scan(
    x: Mamba3Inputs, weights: Mamba3Weights, pairing: str, starts: Tensor, carry: Tensor | None, backend: str
) -> tuple[Tensor, Tensor | None]:
    """The same function as `reference.scan`."""
    state_size, head_dim = x.q.shape[4], x.v.shape[3]
    spare_rows, spare_columns = padded(head_dim) - head_dim, 2 * padded(state_size // 2) - state_size

    reorder = pairing == "half" and backend == "triton"

    def canonical(keys: Tensor) -> Tensor:
        if reorder:
            keys = keys.unflatten(-1, (2, -1)).mT.flatten(-2)
        return F.pad(keys, (0, spare_columns)) if spare_columns else keys

    y, final, _ = _forward(
        canonical(x.q),
        canonical(x.k),
        x.v,
        x.z,
        torch.stack([rate.mT.float() for rate in (x.adt, x.dt, x.trap)], 2),
        x.angles,
        canonical(stack_biases(weights)),
        F.pad(stack_gains(weights, head_dim), (0, spare_rows)),
        starts,
        None if carry is None else F.pad(canonical(carry.float()), (0, 0, 0, spare_rows)),
        "adjacent" if reorder else pairing,
        weights.norm is not None,
        backend,
    )
    if carry is None:
        return y, None
    final = final[:, :, :head_dim, :state_size]
    return y, final.unflatten(-1, (-1, 2)).mT.flatten(-2) if reorder else final


def step(
    x: Mamba3Inputs, weights: Mamba3Weights, pairing: str, state: Mamba3State
) -> tuple[Tensor, Mamba3State]:
    """The same function as `reference.step`, without gradients."""
    y, phase, h, k = _step(list(x), list(weights), pairing, list(state))
    return y, Mamba3State(phase, h, k, x.v[:, 0])


def stack_biases(weights: Mamba3Weights) -> Tensor:
    return torch.stack([weights.q_bias, weights.k_bias]).float()


def stack_gains(weights: Mamba3Weights, head_dim: int) -> Tensor:
    ones = weights.q_bias.new_ones(*weights.q_bias.shape[:2], head_dim, dtype=torch.float32)
    skip = ones * (0 if weights.skip is None else weights.skip[:, None, None])
    v_up, z_up, down = (ones if gain is None else gain for gain in (weights.v_up, weights.z_up, weights.down))
    if weights.norm is not None:
        down = down * weights.norm[:, None]
    return torch.stack([skip, v_up, z_up, down], 1).float()


def _plan(q: Tensor, v: Tensor, angles: Tensor, normalize: bool) -> tuple[Plan, Tuning]:
    tuning = tuning_for(gpu_of(v.device), v.dtype, q.shape[2], q.shape[4], v.shape[3])
    plan = Plan(
        rank=int(q.shape[2]),
        heads=int(v.shape[2]),
        groups=int(q.shape[3]),
        head_dim=int(v.shape[3]),
        angles=int(angles.shape[3]),
        half=int(q.shape[4]) // 2,
        normalize=normalize,
        exact=v.dtype != torch.bfloat16,
        rows=tuning.rows,
        segment=tuning.segment,
    )
    return plan, tuning


def scans_of(operands: list[Any], pairing: str, normalize: bool, backend: str) -> Any:
    q, _, v, _, _, angles, *_ = operands  # only z may be None
    plan, tuning = _plan(q, v, angles, normalize)
    if backend == "cuda":
        return hopper.Scans(plan, pairing, *operands)
    from hydralm.kernels.mamba3.launch import Scans

    return Scans(plan, tuning, *operands)


@torch.library.custom_op("hydralm::mamba3_forward", mutates_args=())
@on_operands_gpu
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    z: Tensor | None,
    rates: Tensor,
    angles: Tensor,
    biases: Tensor,
    gains: Tensor,
    starts: Tensor,
    carry: Tensor | None,
    pairing: str,
    normalize: bool,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    return scans_of([q, k, v, z, rates, angles, biases, gains, starts], pairing, normalize, backend).forward(
        carry
    )


@torch.library.custom_op("hydralm::mamba3_backward", mutates_args=())
@on_operands_gpu
def _backward(
    operands: list[Tensor | None],
    states: Tensor,
    d_y: Tensor,
    d_final: Tensor | None,
    pairing: str,
    normalize: bool,
    backend: str,
) -> list[Tensor]:
    return scans_of(operands, pairing, normalize, backend).backward(states, d_y, d_final)


@torch.library.custom_op("hydralm::mamba3_step", mutates_args=())
@on_operands_gpu
def _step(
    x: list[Tensor | None], weights: list[Tensor | None], pairing: str, state: list[Tensor]
) -> list[Tensor]:
    from hydralm.kernels.mamba3.step import launch_step

    outputs = _empty_step(x, weights, pairing, state)
    launch_step(Mamba3Inputs._make(x), Mamba3Weights._make(weights), pairing, Mamba3State(*state), outputs)
    return outputs


def _empty_step(x: list[Any], weights: list[Any], pairing: str, state: list[Tensor]) -> list[Tensor]:
    v = Mamba3Inputs._make(x).v
    return [v.new_empty(v.shape), *(v.new_empty(part.shape, dtype=torch.float32) for part in state[:3])]


_step.register_fake(_empty_step)


def empty_results(
    q: Tensor, k: Tensor, v: Tensor, z: Tensor | None, rates: Tensor, angles: Tensor, *rest: Any
) -> Any:
    plan, _ = _plan(q, v, angles, normalize=False)
    batch, length, heads = v.shape[:3]
    final = rates.new_empty(batch, heads, plan.width, 2 * plan.half)
    return v.new_empty(v.shape), final, v.new_empty(batch, heads, plan.segments(length) + 1, *final.shape[2:])


_forward.register_fake(empty_results)


@_backward.register_fake
def _(operands: list[Any], states: Tensor, *rest: Any) -> list[Tensor]:
    q, k, v, z, rates, angles, biases, gains, _ = operands
    d_q, d_k, d_v, d_rates, d_biases, d_gains = (
        x.new_empty(x.shape) for x in (q, k, v, rates, biases, gains)
    )
    d_z, d_angles = v.new_empty(0 if z is None else v.shape), angles.new_empty(*v.shape[:3], angles.shape[3])
    d_carry = rates.new_empty(*states.shape[:2], *states.shape[3:])
    return [d_q, d_k, d_v, d_z, d_rates, d_angles, d_biases, d_gains, d_carry]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    (*operands, carry), ctx.options = inputs[:-3], inputs[-3:]
    ctx.has_carry = carry is not None
    ctx.save_for_backward(*operands, output[2])
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _differentiate(
    ctx: Any, d_y: Tensor | None, d_final: Tensor | None, _: None
) -> tuple[Tensor | None, ...]:
    *operands, states = ctx.saved_tensors
    v, z, _, angles = operands[2:6]
    d_y = torch.zeros_like(v) if d_y is None else d_y
    d_q, d_k, d_v, d_z, d_rates, d_angles, d_biases, d_gains, d_carry = _backward(
        operands, states, d_y, d_final, *ctx.options
    )
    d_z, d_carry = None if z is None else d_z, d_carry if ctx.has_carry else None
    d_angles = d_angles.sum_to_size(angles.shape)
    return d_q, d_k, d_v, d_z, d_rates, d_angles, d_biases, d_gains, None, d_carry, None, None, None


_forward.register_autograd(_differentiate, setup_context=_save)


def scan_flops(q_shape: tuple[int, ...], v_shape: tuple[int, ...]) -> int:
    """The four products of one chunked scan, as the reference does them."""
    (batch, length, rank, _, state_size), (heads, head_dim) = q_shape, v_shape[2:]
    return (
        2 * batch * length * rank * heads * (CHUNK_ROWS * (state_size + head_dim) + 2 * state_size * head_dim)
    )


@register_flop_formula(torch.ops.hydralm.mamba3_forward)
def _(q_shape: torch.Size, k_shape: torch.Size, v_shape: torch.Size, *rest: Any, **named: Any) -> int:
    return scan_flops(q_shape, v_shape)


@register_flop_formula(torch.ops.hydralm.mamba3_backward)
def _(operand_shapes: list[torch.Size], *rest: Any, **named: Any) -> int:
    return 2 * scan_flops(operand_shapes[0], operand_shapes[2])
