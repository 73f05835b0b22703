"""The cuda backend for many tokens on Hopper: `grouped`'s three products, from csrc/experts_hopper.cu."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from hydralm.kernels import nvrtc
from hydralm.kernels.experts.weights import ExpertWeights
from hydralm.kernels.hardware import gpu_of

if TYPE_CHECKING:
    from hydralm.kernels.experts.sort import Segments

LINEAR, SWIGLU_FORWARD, SWIGLU_BACKWARD = range(3)
HALF_OUTPUTS, PANEL_OUTPUTS, PANEL_INPUTS, PANEL_BYTES = 128, 256, 64, 9232
MOST_EXPERTS = 1024  # a block ranks them in shared memory
CLUSTER, WARPGROUP = 2, 128


def takes(device: torch.device, dtype: torch.dtype, weights: tuple[ExpertWeights, ...]) -> bool:
    """The outputs are the summed axis of the gradient, so they must fill panels as the inputs do."""
    on_grid = all(
        experts <= MOST_EXPERTS and outputs % PANEL_INPUTS == inputs % PANEL_INPUTS == 0
        for experts, outputs, inputs in (matrices.shape for matrices in weights)
    )
    return on_grid and dtype == torch.bfloat16 and gpu_of(device).capability == (9, 0)


def _shape_macros(weights: ExpertWeights, transposed: bool) -> dict[str, int]:
    outputs, inputs = weights.shape[:0:-1] if transposed else weights.shape[1:]
    return {"OUTPUTS": outputs, "INPUTS": inputs, "TRANSPOSED": transposed}


def stage(weights: ExpertWeights, transposed: bool) -> Tensor:
    """The codes as panels. They last for one product, so that a bank stays at 4.25 bits a weight."""
    macros = _shape_macros(weights, transposed)
    experts, rows, columns = weights.shape
    count = -(-macros["OUTPUTS"] // PANEL_OUTPUTS) * (macros["INPUTS"] // PANEL_INPUTS)
    panels = weights.values.new_empty(experts, count, PANEL_BYTES)
    grid = (-(-columns // 256), rows // 64, experts)
    kernel = nvrtc.load("experts_hopper_stage.cu", "stage", panels.device, **macros)
    kernel.launch(grid, 256, weights.values, weights.scales, panels)
    return panels


def _multiply(
    epilogue: int,
    x: Tensor,
    segments: "Segments",
    weights: ExpertWeights,
    slots_a_row: int,
    transposed: bool,
    results: tuple[Tensor | None, Tensor, Tensor | None],
) -> None:
    macros = {"EXPERTS": weights.shape[0], "SLOTS_A_ROW": slots_a_row, "EPILOGUE": epilogue}
    macros |= {"PACKED": weights.packed, **_shape_macros(weights, transposed)}
    kernel, gpu = nvrtc.load("experts_hopper.cu", "grouped_product", x.device, **macros), gpu_of(x.device)
    if weights.packed:
        panels = stage(weights, transposed)
    else:
        panels = kernel.tensor_map(weights.values.flatten(0, 1), box_rows=64)
    arguments = (kernel.tensor_map(x.flatten(0, -2), box_rows=128), x, panels, *segments, *results)
    kernel.launch((gpu.multiprocessors,), 4 * WARPGROUP, *arguments, shared_memory=gpu.shared_memory)


def linear(
    x: Tensor,
    segments: "Segments",
    weights: ExpertWeights,
    slots_a_row: int = 0,
    transposed: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    if out is None:
        out = x.new_empty(len(segments.order), weights.shape[2 if transposed else 1])
    _multiply(LINEAR, x, segments, weights, slots_a_row, transposed, (None, out, None))
    return out


def swiglu(
    x: Tensor, segments: "Segments", gate_up: ExpertWeights, top_k: int, both: Tensor | None
) -> Tensor:
    hidden = x.new_empty(len(segments.order), gate_up.shape[1] // 2)
    _multiply(SWIGLU_FORWARD, x, segments, gate_up, top_k, False, (both, hidden, None))
    return hidden


def swiglu_gradients(
    grad_y: Tensor, segments: "Segments", down: ExpertWeights, top_k: int, both: Tensor
) -> tuple[Tensor, Tensor]:
    grad_both = torch.empty_like(both)
    terms = both.new_empty(len(grad_y), top_k, -(-down.shape[2] // HALF_OUTPUTS), dtype=torch.float32)
    _multiply(SWIGLU_BACKWARD, grad_y, segments, down, top_k, True, (both, grad_both, terms))
    return grad_both, terms


def weight_gradient(
    left: Tensor, right: Tensor, segments: "Segments", top_k: int, gather_left: bool, out: Tensor, add: bool
) -> None:
    from hydralm.kernels.experts.grouped import sum_runs

    (experts, *shape), gpu = out.shape, gpu_of(out.device)
    gathered, rows = (left, right) if gather_left else (right, left)
    cluster = 1 if gathered.shape[1] % 256 else CLUSTER
    strips = min((4, 3), key=lambda strips: -rows.shape[1] % (64 * strips))
    blocks_an_expert = -(-gathered.shape[1] // 128) * -(-rows.shape[1] // (64 * strips))
    # With few tiles, or one busy expert, most of the GPU would be idle. Equal runs of rows fill it.
    runs = gpu.multiprocessors // blocks_an_expert
    split = 2 * runs > experts
    macros = {"GATHERED": gathered.shape[1], "SORTED": rows.shape[1], "GATHER_LEFT": gather_left}
    macros |= {"EXPERTS": experts, "TOP_K": top_k, "CLUSTER": cluster, "SORTED_STRIPS": strips}
    macros |= {"SPLIT": split, "ADD": add and not split}
    kernel = nvrtc.load("experts_hopper_gradient.cu", "weight_gradient", out.device, **macros)
    target = out.new_empty(runs + experts - 1, *shape) if split else out
    blocks = runs * blocks_an_expert if split else gpu.multiprocessors // cluster * cluster
    arguments = (kernel.tensor_map(rows, box_rows=32), gathered, segments.order, segments.starts, target)
    kernel.launch((blocks,), 3 * WARPGROUP, *arguments, shared_memory=gpu.shared_memory)
    if split:
        sum_runs(target, segments.starts, runs, out, add)
