"""From kernels to seconds. The constants are measured on an H100, and scaled by datasheet for other cards."""

from collections.abc import Iterable

from hydralm.parallel.layout import Layout
from hydralm.planning.cards import Card
from hydralm.planning.graphs import Kernel
from hydralm.planning.operators import Work
from hydralm.planning.weights import FP32, Weights
from hydralm.training.muon import ITERATIONS

CALIBRATED_CARD = "h100"

# A kernel takes its launch, plus its bytes at this share of the bandwidth, plus its FLOPs at its family's.
LAUNCH_SECONDS = 2e-6
BANDWIDTH_SHARE = 0.85
FLOPS_SHARE = {
    "memory": 1.0,
    "matmul": 0.85,
    "fp32_matmul": 0.04,
    "attention": 0.4,
    "mamba3": 0.2,
    "m2rnn": 0.03,
    "m2rnn_torch": 0.001,
    "experts": 0.6,
    "experts_torch": 0.2,
}
# M2RNN cannot go faster than this a token of the sequence, however few rows and heads there are.
SERIAL_STEP_SECONDS = {"m2rnn": 0.3e-6, "m2rnn_torch": 40e-6}
# What Python takes to launch a kernel that no CUDA graph replays.
HOST_SECONDS = 40e-6
LINK_SHARE = 0.8  # assumed, not measured

# Passes over a parameter's fp32 tensors: to zero and measure its gradient, and to update it.
ADAMW_SWEEPS, MUON_SWEEPS = 9, 24


def kernel_seconds(kernels: Iterable[Kernel], card: Card) -> float:
    return sum(_seconds(kernel, card) for kernel in kernels)


def _seconds(kernel: Kernel, card: Card) -> float:
    work = kernel.work
    moving = kernel.traffic / (1e9 * card.memory_gb_per_s * BANDWIDTH_SHARE)
    computing = work.flops / (1e12 * card.tflops * FLOPS_SHARE[work.family])
    return LAUNCH_SECONDS + max(
        moving + computing, work.serial_steps * SERIAL_STEP_SECONDS.get(work.family, 0)
    )


def accumulation(weights: Weights, layout: Layout) -> Kernel:
    """Adding a pass's gradients to the step's."""
    return Kernel(Work(), 3 * FP32 * (weights.dense + weights.masters // layout.ep))


def update(weights: Weights, layout: Layout, optimizer: str, muon_flops: int) -> list[Kernel]:
    """The optimizer's step, and the repacking of the experts after it."""
    by_muon = weights.owned_matrices(layout) if optimizer == "muon" else 0
    sweeps = ADAMW_SWEEPS * (weights.owned(layout) - by_muon) + MUON_SWEEPS * by_muon
    repacking = (FP32 * weights.masters + weights.packed_bytes) // layout.expert_owners
    return [Kernel(Work("matmul", muon_flops if by_muon else 0), FP32 * sweeps), Kernel(Work(), repacking)]


def orthogonalising_flops(rows: int, columns: int) -> int:
    short, long = sorted((rows, columns))
    return ITERATIONS * 2 * short**2 * (2 * long + short)


def link_seconds(sent: int, gb_per_s: float) -> float:
    return sent / (1e9 * gb_per_s * LINK_SHARE)
