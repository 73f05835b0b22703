"""The experts' entry points: they check their inputs and pick a backend."""

import torch
from torch import Tensor

from hydralm.kernels import nvrtc
from hydralm.kernels.backend import Choice, choose
from hydralm.kernels.experts import autograd, custom_ops, fragments, hopper, reference
from hydralm.kernels.experts.weights import ExpertWeights

# Beyond this many slots an expert, on average, the grouped kernels are faster than the one for few tokens.
CROSSOVER = 64


def select_backend(
    backend: str,
    device: torch.device,
    dtype: torch.dtype,
    *weights: ExpertWeights,
    inference_slots: int | None = None,
) -> Choice:
    """The backend for training, or for inference on `inference_slots` = tokens × k slots."""
    obstacles, few = {}, _few(inference_slots, weights)
    named = backend not in ("auto", "torch", "triton")
    if _on_hopper(named, device, dtype, weights, few):
        obstacles["cuda"] = nvrtc.obstacle(device) or _triton_obstacle(device)
    elif named and _dense(weights):
        obstacles["cuda"] = "needs MXFP4 weights, or else Hopper, bfloat16 and sizes in multiples of 64"
    elif few or named:
        needs_triton = "" if few else _triton_obstacle(device)
        obstacles["cuda"] = fragments.obstacle(device, dtype, weights) or needs_triton
    has_kernel = dtype in (torch.bfloat16, torch.float16, torch.float32)
    obstacles["triton"] = "" if has_kernel else f"needs bfloat16, float16 or float32 inputs, not {dtype}"
    return choose("experts", backend, device, obstacles)


def reads_fragments(
    backend: str,
    device: torch.device,
    dtype: torch.dtype,
    *weights: ExpertWeights,
    inference_slots: int | None = None,
) -> bool:
    """Whether such a call would use what `prepack` makes."""
    return _kernels(backend, device, dtype, weights, inference_slots) == "fragments"


def _few(inference_slots: int | None, weights: tuple[ExpertWeights, ...]) -> bool:
    return inference_slots is not None and inference_slots <= CROSSOVER * weights[0].shape[0]


def _dense(weights: tuple[ExpertWeights, ...]) -> bool:
    return not all(matrices.packed for matrices in weights)


def _on_hopper(
    named: bool, device: torch.device, dtype: torch.dtype, weights: tuple[ExpertWeights, ...], few: bool
) -> bool:
    """Whether cuda means the grouped kernels. Dense weights have no others, so by name it always does."""
    return (not few or (named and _dense(weights))) and hopper.takes(device, dtype, weights)


def _triton_obstacle(device: torch.device) -> str:
    """Triton sorts the slots for the grouped kernels."""
    can_run = choose("experts", "auto", device, {"triton": None}).backend == "triton"
    return "" if can_run else "needs the triton package, except for a few tokens with MXFP4 weights"


def _kernels(
    backend: str,
    device: torch.device,
    dtype: torch.dtype,
    weights: tuple[ExpertWeights, ...],
    inference_slots: int | None,
) -> str:
    """The backend, with cuda resolved to the module that launches it: "fragments" or "hopper"."""
    chosen = select_backend(backend, device, dtype, *weights, inference_slots=inference_slots).backend
    if chosen != "cuda":
        return chosen
    few = _few(inference_slots, weights)
    return "hopper" if _on_hopper(backend == "cuda", device, dtype, weights, few) else "fragments"


def routed_experts(
    x: Tensor,
    expert_ids: Tensor,
    gates: Tensor,
    gate_up: ExpertWeights,
    down: ExpertWeights,
    *,
    status: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """y[t] = Σ_j gates[t, j] · down[e](silu(gate) · up), with e = expert_ids[t, j].

    Gate and up are the even and the odd outputs of gate_up[e](x[t]). x is [tokens, width];
    `expert_ids` and the fp32 `gates` are [tokens, k]. An id out of range makes its token's result
    NaN, and sets `status`, one int32 that is never cleared, to 1.
    """
    gate_up.check("gate_up", x.device)
    down.check("down", x.device)
    experts, width, hidden = down.shape
    if gate_up.shape != (experts, 2 * hidden, width):
        raise ValueError(
            f"down is {down.shape}, so gate_up must be {experts, 2 * hidden, width}, not {gate_up.shape}"
        )
    _check_routing(x, expert_ids, status)
    _check_tensor("x", x, (expert_ids.shape[0], width), x.dtype, x.device)
    gate_dtype = torch.float64 if x.dtype == gates.dtype == torch.float64 else torch.float32
    _check_tensor("gates", gates, expert_ids.shape, gate_dtype, x.device)

    gate_up, down = gate_up.prepared(x.dtype), down.prepared(x.dtype)
    training = _needs_gradient(x, gates, gate_up.master, down.master)
    slots = None if training else expert_ids.numel()
    kernels = _resolve(backend, x, expert_ids, (gate_up, down), slots, status)
    if kernels == "torch":
        return reference.routed_experts(x, expert_ids, gates, gate_up, down)
    if training:
        return autograd.routed_experts(x, expert_ids, gates, gate_up, down, kernels)
    first, second = ((w.values, w.scales, w.fragments) for w in (gate_up, down))
    if status is None:  # Inductor cannot lower a mutating op that is given nothing to mutate.
        status = x.new_empty(1, dtype=torch.int32)
    return custom_ops.infer(x, expert_ids, gates, *first, *second, status, kernels)


def expert_linear(
    x: Tensor,
    expert_ids: Tensor,
    weights: ExpertWeights,
    *,
    out: Tensor | None = None,
    status: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """out[t, j] = weights[expert_ids[t, j]] · x[t] (or x[t, j]), for inference with any activation.

    An id out of range gives a row of NaNs, and sets `status` as in `routed_experts`.
    """
    weights.check("weights", x.device)
    _check_routing(x, expert_ids, status)
    _, outputs, inputs = weights.shape
    _check_tensor("x", x, (*expert_ids.shape[: 2 if x.ndim == 3 else 1], inputs), x.dtype, x.device)
    if out is None:
        out = x.new_empty(*expert_ids.shape, outputs)
    _check_tensor("out", out, (*expert_ids.shape, outputs), x.dtype, x.device)
    weights = weights.prepared(x.dtype)
    if _needs_gradient(x, weights.master):
        raise ValueError("expert_linear has no backward pass: call it under torch.no_grad()")

    kernels = _resolve(backend, x, expert_ids, (weights,), expert_ids.numel(), status)
    if kernels == "torch":
        return out.copy_(reference.expert_linear(x, expert_ids, weights))
    custom_ops.linear(x, expert_ids, weights.values, weights.scales, weights.fragments, out, status, kernels)
    return out


def prepack(weights: ExpertWeights) -> ExpertWeights:
    """`weights` with `fragments`, which the kernel for few tokens reads. Any it has are refreshed in place.

    Without them that kernel prepacks on every call, and `auto` does not choose it.
    """
    device = weights.values.device
    weights.check("weights", device)
    choose("experts", "cuda", device, {"cuda": fragments.obstacle(device, torch.bfloat16, (weights,))})
    if weights.fragments is None:
        weights = weights._replace(fragments=weights.values.new_empty(weights.fragments_shape))
    custom_ops.prepack(weights.values, weights.scales, weights.fragments)
    return weights


def _resolve(
    backend: str,
    x: Tensor,
    expert_ids: Tensor,
    weights: tuple[ExpertWeights, ...],
    inference_slots: int | None,
    status: Tensor | None,
) -> str:
    """Picks the kernels for this call, and sets `status` unless their schedule will."""
    prepacked = all(matrices.fragments is not None or not matrices.packed for matrices in weights)
    slots = inference_slots if prepacked or backend == "cuda" else None
    kernels = _kernels(backend, x.device, x.dtype, weights, slots)
    if status is not None and (kernels != "fragments" or inference_slots is None):
        status.masked_fill_(((expert_ids < 0) | (expert_ids >= weights[0].shape[0])).any(), 1)
    # With no tokens there is nothing to launch.
    return kernels if x.shape[0] else "torch"


def _needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def _check_routing(x: Tensor, expert_ids: Tensor, status: Tensor | None) -> None:
    if not x.is_floating_point():
        raise TypeError(f"x must be floating point, not {x.dtype}")
    if expert_ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"expert_ids must be int32 or int64, not {expert_ids.dtype}")
    if expert_ids.ndim != 2 or expert_ids.shape[1] == 0:
        raise ValueError(f"expert_ids must be [tokens, k], with k at least 1, not {tuple(expert_ids.shape)}")
    if expert_ids.device != x.device:
        raise ValueError(f"expert_ids is on {expert_ids.device}, but x is on {x.device}")
    if status is not None:
        _check_tensor("status", status, (1,) * status.ndim, torch.int32, x.device)


def _check_tensor(
    name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> None:
    if tensor.dtype != dtype:
        raise TypeError(f"{name} must be {dtype}, not {tensor.dtype}")
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, not {tuple(tensor.shape)}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but x is on {device}")
