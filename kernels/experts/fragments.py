"""The cuda backend for few tokens: launches of csrc/experts_linear.cu, on weights in fragment order."""

from typing import NamedTuple

import torch
from torch import Tensor

from hydralm.kernels import nvrtc
from hydralm.kernels.experts.weights import STEP_INPUTS, STEP_OUTPUTS, ExpertWeights

MOST_EXPERTS = 8192  # the schedule counts in shared memory


def obstacle(device: torch.device, dtype: torch.dtype, weights: tuple[ExpertWeights, ...]) -> str:
    if dtype not in (torch.bfloat16, torch.float32):
        return f"needs bfloat16 or float32 inputs, not {dtype}"
    for matrices in weights:
        experts, outputs, inputs = matrices.shape
        if not matrices.packed:
            return "needs MXFP4 weights"
        if outputs % STEP_OUTPUTS or inputs % STEP_INPUTS:
            return (
                f"needs outputs in multiples of {STEP_OUTPUTS} and inputs in multiples of {STEP_INPUTS}, "
                f"not {outputs} and {inputs}"
            )
        if experts > MOST_EXPERTS:
            return f"needs at most {MOST_EXPERTS} experts"
    return nvrtc.obstacle(device)


def prepack(weights: ExpertWeights, out: Tensor) -> None:
    experts, outputs, inputs = weights.shape
    steps, warps = outputs // STEP_OUTPUTS * (inputs // STEP_INPUTS), 8
    kernel = nvrtc.load("mxfp4_prepack.cu", "prepack", out.device)
    grid = (-(-steps // warps), experts)
    kernel.launch(grid, 32 * warps, weights.values, weights.scales, out, outputs, inputs)


def schedule(expert_ids: Tensor, experts: int, status: Tensor | None) -> Tensor:
    """int32 [groups, 1 + size]: each group's expert and slots, with room for the worst routing."""
    tokens, slots = len(expert_ids), expert_ids.numel()
    size = 8 if tokens <= 8 else 16 if slots <= 8 * experts else 32
    groups = expert_ids.new_empty(min(slots, slots // size + experts + 1), 1 + size, dtype=torch.int32)
    macros = {"EXPERTS": experts, "GROUP": size, "WIDE_IDS": expert_ids.dtype == torch.int64}
    kernel = nvrtc.load("experts_schedule.cu", "schedule", groups.device, **macros)
    kernel.launch((1,), 256 if slots <= 1024 else 1024, expert_ids, slots, groups, len(groups), status)
    return groups


class LinearStep(NamedTuple):
    """One build of experts_linear.cu, which describes these fields."""

    shape: tuple[int, int, int]
    group: int
    dtype: torch.dtype
    slots_a_row: int
    swiglu: bool = False
    after_schedule: bool = True

    @property
    def macros(self) -> dict[str, int]:
        experts, outputs, inputs = self.shape
        return {
            "EXPERTS": experts,
            "OUTPUTS": outputs,
            "INPUTS": inputs,
            "GROUP": self.group,
            "FLOAT32": self.dtype == torch.float32,
            "SLOTS_A_ROW": self.slots_a_row,
            "SWIGLU": self.swiglu,
            "AFTER_SCHEDULE": self.after_schedule,
            # With very few tokens, more blocks matter more than sharing x between two tiles.
            "TILES": 1 if self.group == 8 or outputs % (2 * STEP_OUTPUTS) else 2,
            "WARPS": 4 if inputs // STEP_INPUTS % 5 else 5,
        }

    def run(self, x: Tensor, fragments: Tensor, groups: Tensor, gates: Tensor | None, out: Tensor) -> None:
        macros = self.macros
        grid = (len(groups) * (self.shape[1] // (macros["TILES"] * STEP_OUTPUTS)),)
        kernel = nvrtc.load("experts_linear.cu", "linear", x.device, **macros)
        kernel.launch(grid, 32 * macros["WARPS"], x, fragments, groups, gates, out, overlap=True)

    def sum_slots(self, rows: Tensor, top_k: int, out: Tensor) -> None:
        threads = 256
        kernel = nvrtc.load("experts_linear.cu", "sum_slots", out.device, **self.macros)
        kernel.launch((len(out), -(-self.shape[1] // threads)), threads, rows, top_k, out, overlap=True)


def _fragments_of(weights: ExpertWeights) -> Tensor:
    if weights.fragments is not None:
        return weights.fragments
    fragments = weights.values.new_empty(weights.fragments_shape)
    prepack(weights, fragments)
    return fragments


def linear(
    x: Tensor,
    expert_ids: Tensor,
    weights: ExpertWeights,
    slots_a_row: int,
    out: Tensor,
    status: Tensor | None,
) -> None:
    fragments = _fragments_of(weights)
    groups = schedule(expert_ids, weights.shape[0], status)
    LinearStep(weights.shape, groups.shape[1] - 1, x.dtype, slots_a_row).run(x, fragments, groups, None, out)


def routed_experts(
    x: Tensor,
    expert_ids: Tensor,
    gates: Tensor,
    gate_up: ExpertWeights,
    down: ExpertWeights,
    status: Tensor | None,
) -> Tensor:
    # The launches below overlap, so no other may come between them, and no buffer may be reused.
    first_fragments, second_fragments = _fragments_of(gate_up), _fragments_of(down)
    experts, width, hidden_width = down.shape
    slots, top_k = expert_ids.numel(), expert_ids.shape[1]
    hidden, rows, y = x.new_empty(slots, hidden_width), x.new_empty(slots, width), x.new_empty(len(x), width)
    groups = schedule(expert_ids, experts, status)
    first = LinearStep(gate_up.shape, groups.shape[1] - 1, x.dtype, top_k, swiglu=True)
    second = LinearStep(down.shape, first.group, x.dtype, 1, after_schedule=False)
    first.run(x, first_fragments, groups, gates, hidden)
    second.run(hidden, second_fragments, groups, None, rows)
    second.sum_slots(rows, top_k, y)
    return y
