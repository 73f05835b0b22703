"""Launches csrc/m2rnn.cu, which has the design."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hydralm.kernels import nvrtc
from hydralm.kernels.backend import Choice, choose
from hydralm.kernels.m2rnn.arguments import Fields, readable, struct
from hydralm.kernels.m2rnn.inputs import Inputs

SOURCE = "m2rnn.cu"
CHUNK = 8  # tokens between checkpoints
TILE = 16  # a warp's rows of the state; both of its sides are padded to multiples of this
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


def forward(inputs: Inputs, checkpoints: Tensor | None) -> tuple[Tensor, Tensor]:
    """y and the final state. Fills `checkpoints`."""
    inputs = _readable(inputs)
    y, state = inputs.v.new_empty(inputs.v.shape), torch.empty_like(inputs.initial_state)
    y_view = struct(*_view(y, inputs))
    _launch("m2rnn_forward", inputs, checkpoints, False, inputs.initial_state, y_view, state)
    return y, state


def backward(
    inputs: Inputs, checkpoints: Tensor, grad_y: Tensor, grad_state: Tensor, clip: float, clip_total: bool
) -> list[Tensor]:
    """The gradients of q, k, v, f, the weight and the initial state."""
    inputs, grad_y = _readable(inputs), readable(grad_y, 2)
    batch, _, heads, key_dim, value_dim = inputs.sizes
    q_sums, k_sums = (_zero_sums(key, heads, checkpoints.shape[2]) for key in (inputs.q, inputs.k))
    grad_v, grad_f, grad_initial = (x.new_empty(x.shape) for x in (inputs.v, inputs.f, inputs.initial_state))
    grad_weights = inputs.weight.new_empty(batch, heads, key_dim // TILE, value_dim, value_dim)
    views = [field for grad in (q_sums, k_sums, grad_v, grad_f) for field in _view(grad, inputs)]
    gradients = struct(*views, grad_weights, grad_initial)
    arguments = struct(*_view(grad_y, inputs)), grad_state.contiguous(), gradients, clip
    _launch("m2rnn_backward", inputs, checkpoints, clip_total, *arguments)
    grad_q, grad_k = _by_token(q_sums, inputs.q), _by_token(k_sums, inputs.k)
    return [grad_q, grad_k, grad_v, grad_f, grad_weights.sum((0, 2)), grad_initial]


def _zero_sums(key: Tensor, heads: int, chunks: int) -> Tensor:
    """Where heads add up the gradient of a q or k that they share, in an order that varies.

    To be deterministic, each head gets sums of its own.
    """
    batch, _, key_heads, key_dim = key.shape
    slots = heads if torch.are_deterministic_algorithms_enabled() else key_heads
    return key.new_zeros(batch, chunks, slots, key_dim, CHUNK, dtype=torch.float32)


def _by_token(sums: Tensor, key: Tensor) -> Tensor:
    _, length, key_heads, _ = key.shape
    if sums.shape[2] != key_heads:
        sums = sums.unflatten(2, (key_heads, -1)).sum(3)
    grad = sums.movedim(-1, 2).to(key.dtype, memory_format=torch.contiguous_format)
    return grad.flatten(1, 2)[:, :length].contiguous()


def _readable(inputs: Inputs) -> Inputs:
    q, k, v = (readable(x, 2) for x in inputs[:3])
    weight, state = inputs.weight.contiguous(), inputs.initial_state.contiguous()
    return Inputs(q, k, v, inputs.f, weight, state, inputs.doc_ids)


def _view(x: Tensor, inputs: Inputs) -> Fields:
    """A `View` of csrc/m2rnn_chunk.cuh."""
    token_bytes = x.stride(1) * x.element_size()
    if x.shape[1] > 1 and token_bytes >= 2**32:
        raise ValueError("m2rnn: the cuda backend needs a tensor's consecutive tokens less than 4 GiB apart")
    return x, x.stride(0), token_bytes, x.stride(2), inputs.sizes.heads // x.shape[2]


def _launch(
    name: str, inputs: Inputs, checkpoints: Tensor | None, clip_total: bool, *arguments: object
) -> None:
    batch, length, heads, key_dim, value_dim = inputs.sizes
    # Without documents, any one word can be every token's id.
    doc_ids = inputs.f[:1, :1, 0].expand(batch, length) if inputs.doc_ids is None else inputs.doc_ids
    views = [field for x in (*inputs[:4], doc_ids.unsqueeze(-1)) for field in _view(x, inputs)]
    problem = struct(*views, inputs.weight, checkpoints, length)
    macros = {"KEY_DIM": key_dim, "VALUE_DIM": value_dim, "FP32": inputs.v.dtype == torch.float32}
    kernel = nvrtc.load(SOURCE, name, inputs.v.device, CLIP_TOTAL=clip_total, **macros)
    kernel.launch((batch, heads), 32 * key_dim // TILE, problem, *arguments)
