"""Launches csrc/m2rnn.cu, which has the design."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from hydralm.kernels import nvrtc
from hydralm.kernels.backend import Choice, choose
from hydralm.kernels.hardware import gpu_of
from hydralm.kernels.m2rnn.arguments import Fields, readable, struct
from hydralm.kernels.m2rnn.inputs import Inputs

SOURCE = "m2rnn.cu"
CHUNK = 8  # tokens between checkpoints
TILE = 16  # a warp's rows of the state; both of its sides are padded to multiples of this
# Warps for each multiprocessor that take two waves with the tape in registers, and one without.
SHARING_WARPS = range(9, 13)
MAX_KEY_DIM = 256
MAX_VALUE_DIM = 32


def select_backend(
    backend: str, device: torch.device, dtype: torch.dtype, key_dim: int = 1, value_dim: int = 1
) -> Choice:
    """The backend that the ops take for such inputs, and why. Only the recurrence minds the widths."""
    return choose("m2rnn", backend, device, {"cuda": _obstacle(device, dtype, key_dim, value_dim)})


def _obstacle(device: torch.device, dtype: torch.dtype, key_dim: int, value_dim: int) -> str:
    if dtype not in (torch.bfloat16, torch.float32):
        return f"needs bfloat16 or float32, not {dtype}"
    if key_dim > MAX_KEY_DIM or value_dim > MAX_VALUE_DIM:
        return f"needs a key width of at most {MAX_KEY_DIM} and a value width of at most {MAX_VALUE_DIM}"
    return nvrtc.obstacle(device) if device.type == "cuda" else ""


def pad(inputs: Inputs) -> Inputs:
    """Widen K and V to whole tiles. The state's new rows and columns stay zero."""
    q, k, v, f, weight, state, doc_ids = inputs
    keys, values = (0, -k.shape[-1] % TILE), (0, -v.shape[-1] % TILE)
    if keys == values == (0, 0):
        return inputs
    tokens = F.pad(q, keys), F.pad(k, keys), F.pad(v, values), f
    return Inputs(*tokens, F.pad(weight, values + values), F.pad(state, values + keys), doc_ids)


def empty_checkpoints(inputs: Inputs) -> Tensor:
    batch, length, heads, key_dim, value_dim = inputs.sizes
    return inputs.v.new_empty(batch, heads, (length + CHUNK - 1) // CHUNK, key_dim * value_dim)


def forward(inputs: Inputs, checkpoints: Tensor | None, y: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """y and the final state. Fills `checkpoints`."""
    inputs = _readable(inputs)
    y, state = inputs.v.new_empty(inputs.v.shape) if y is None else y, _empty_state(inputs)
    y_view = struct(*_view(y, inputs))
    _launch("m2rnn_forward", inputs, checkpoints, False, _dense(inputs.initial_state), y_view, state)
    return y, state


def backward(
    inputs: Inputs, checkpoints: Tensor, grad_y: Tensor, grad_state: Tensor, clip: float, clip_total: bool
) -> list[Tensor]:
    """The gradients of q, k, v, f, the weight and the initial state."""
    places = [x.new_empty(x.shape) for x in inputs[:3]]
    grad_f, weight_shares, grad_initial = backward_into(
        places, inputs, checkpoints, grad_y, grad_state, clip, clip_total
    )
    return [*places, grad_f, weight_shares.sum(0), grad_initial]


def backward_into(
    places: list[Tensor], inputs: Inputs, checkpoints: Tensor, grad_y: Tensor, grad_state: Tensor | None,
    clip: float, clip_total: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Put the gradients of q, k and v in `places`. Returns the others, the weight's in shares."""
    inputs, grad_y = _readable(inputs), readable(grad_y, 2)
    batch, _, heads, key_dim, value_dim = inputs.sizes
    q_sums, k_sums = _zero_sums(inputs, checkpoints.shape[2])
    grad_q, grad_k, grad_v = places
    grad_f, grad_initial = inputs.f.new_empty(inputs.f.shape), _empty_state(inputs)
    grad_weights = inputs.weight.new_empty(batch * key_dim // TILE, heads, value_dim, value_dim)
    views = [field for grad in (q_sums, k_sums, grad_v, grad_f) for field in _view(grad, inputs)]
    gradients = struct(*views, grad_weights, grad_initial)
    arguments = struct(*_view(grad_y, inputs)), _dense(grad_state), gradients, clip
    _launch("m2rnn_backward", inputs, checkpoints, clip_total, *arguments)
    _put_by_token(q_sums, grad_q)
    _put_by_token(k_sums, grad_k)
    return grad_f, grad_weights, grad_initial


def _empty_state(inputs: Inputs) -> Tensor:
    batch, _, *state = inputs.sizes
    return inputs.weight.new_empty(batch, *state)


def _zero_sums(inputs: Inputs, chunks: int) -> tuple[Tensor, ...]:
    """Where heads add up the gradients of the q and k that they share, in an order that varies.

    To be deterministic, each head gets sums of its own.
    """
    batch, _, heads, key_dim, _ = inputs.sizes
    slots = [heads if torch.are_deterministic_algorithms_enabled() else key.shape[2] for key in inputs[:2]]
    return inputs.weight.new_zeros(batch, chunks, sum(slots), key_dim, CHUNK).split(slots, 2)


def _put_by_token(sums: Tensor, grad: Tensor) -> None:
    _, length, key_heads, _ = grad.shape
    if sums.shape[2] != key_heads:
        sums = sums.unflatten(2, (key_heads, -1)).sum(3)
    by_token = sums.movedim(-1, 2)
    if length % CHUNK:
        grad.copy_(by_token.flatten(1, 2)[:, :length])
    else:
        grad.view(by_token.shape).copy_(by_token)


def _dense(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def _readable(inputs: Inputs) -> Inputs:
    q, k, v = (readable(x, 2) for x in inputs[:3])
    return inputs._replace(q=q, k=k, v=v, weight=inputs.weight.contiguous())


def _view(x: Tensor, inputs: Inputs) -> Fields:
    """A `View` of csrc/m2rnn_chunk.cuh."""
    token_bytes = x.stride(1) * x.element_size()
    if x.shape[1] > 1 and token_bytes >= 2**32:
        raise ValueError("m2rnn: the cuda backend needs a tensor's consecutive tokens less than 4 GiB apart")
    return x, x.stride(0), token_bytes, x.stride(2), inputs.sizes.heads // x.shape[2]


def _shares_tape(inputs: Inputs) -> bool:
    """See csrc/m2rnn_tape.cuh."""
    (batch, _, heads, key_dim, value_dim), gpu = inputs.sizes, gpu_of(inputs.v.device)
    fits = (
        gpu.capability == (9, 0) and inputs.v.dtype == torch.bfloat16 and value_dim == TILE and key_dim <= 64
    )
    return fits and math.ceil(batch * heads * key_dim / TILE / gpu.multiprocessors) in SHARING_WARPS


def _launch(
    name: str, inputs: Inputs, checkpoints: Tensor | None, clip_total: bool, *arguments: object
) -> None:
    batch, length, heads, key_dim, value_dim = inputs.sizes
    # Without documents, any one word can be every token's id.
    doc_ids = inputs.f[:1, :1, 0].expand(batch, length) if inputs.doc_ids is None else inputs.doc_ids
    views = [field for x in (*inputs[:4], doc_ids.unsqueeze(-1)) for field in _view(x, inputs)]
    problem = struct(*views, inputs.weight, checkpoints, length)
    macros = {"KEY_DIM": key_dim, "VALUE_DIM": value_dim, "FP32": inputs.v.dtype == torch.float32}
    macros["SHARED_TAPE"] = checkpoints is not None and _shares_tape(inputs)
    kernel = nvrtc.load(SOURCE, name, inputs.v.device, CLIP_TOTAL=clip_total, **macros)
    kernel.launch((batch, heads), 32 * key_dim // TILE, problem, *arguments)
