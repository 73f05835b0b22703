"""From kernels to seconds. The constants are measured on an H100, and scaled by datasheet for other cards."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator

from hydralm.common.cards import Card
from hydralm.kernels.description import Work
from hydralm.parallel.layout import Layout
from hydralm.planning.graphs import Kernel
from hydralm.planning.weights import FP32, Weights
from hydralm.training.muon import BATCH_ELEMENTS, ITERATIONS

CALIBRATED_CARD = "h100"
# For each traced kernel, with the small ones that it brings along.
LAUNCH_SECONDS = 3.5e-6
# What the host takes for the same, when no CUDA graph replays it.
HOST_SECONDS = 200e-6

# Sweeps over a parameter's fp32 tensors: to zero and measure its gradient, and to update it.
ADAMW_SWEEPS, MUON_SWEEPS, RMSPROP_SWEEPS = 9, 15, 2.5
# An update's own launches, and those for each batch of Muon's kernels or each shape that FSDP splits.
UPDATE_LAUNCHES, MUON_LAUNCHES, GATHERED_MUON_LAUNCHES = 60, 20, 40


def kernel_seconds(kernels: Iterable[Kernel], card: Card) -> float:
    return sum(_seconds(kernel, card) for kernel in kernels)


def _seconds(kernel: Kernel, card: Card) -> float:
    work, efficiency = kernel.work, kernel.work.efficiency
    return work.launches * LAUNCH_SECONDS + max(
        work.flops / (1e12 * card.tflops * efficiency.flops),
        kernel.traffic / (1e9 * card.memory_gb_per_s * efficiency.bandwidth),
        work.serial_steps * efficiency.serial_step_seconds,
    )


def accumulation(weights: Weights, layout: Layout) -> Kernel:
    """Adding a micro-batch's gradients to the step's. Without FSDP, the kernels that make them do it."""
    return Kernel(Work(), 0 if layout.whole else 3 * FP32 * (weights.dense + weights.masters // layout.ep))


def update(weights: Weights, layout: Layout) -> list[Kernel]:
    """The optimizer's step, and the repacking of the experts after it."""
    by_muon, by_rmsprop = weights.owned_by_muon(layout), weights.owned_by_rmsprop(layout)
    by_adamw = weights.owned(layout) - by_muon - by_rmsprop
    sweeps = ADAMW_SWEEPS * by_adamw + MUON_SWEEPS * by_muon + int(RMSPROP_SWEEPS * by_rmsprop)
    repacking = (FP32 * weights.masters + weights.packed_bytes) // layout.expert_owners
    launches = UPDATE_LAUNCHES + MUON_LAUNCHES * math.ceil(by_muon / BATCH_ELEMENTS)
    if weights.sharded(layout) and layout.shard > 1:
        launches += GATHERED_MUON_LAUNCHES * len(weights.dense_matrices)
    return [Kernel(Work(launches=launches), FP32 * sweeps + repacking), *_orthogonalising(weights, layout)]


def _orthogonalising(weights: Weights, layout: Layout) -> Iterator[Kernel]:
    """Under FSDP every rank takes all the dense matrices."""
    owners = layout.shard if layout.whole else 1
    counts = Counter({shape: count / owners for shape, count in weights.dense_matrices.items()})
    counts.update({shape: count // layout.expert_owners for shape, count in weights.expert_matrices.items()})
    for shape, count in counts.items():
        short, long = sorted(shape)
        flops = count * ITERATIONS * 2 * short**2 * (2 * long + short)
        yield Kernel(Work(flops=int(flops), launches=0), 0)
