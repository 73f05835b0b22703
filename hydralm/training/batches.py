"""Each step's batch, and its micro-batches on the device."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from hydralm.data import Batch, TrainSamples
from hydralm.parallel.world import World
from hydralm.tasks import TaskSamples


class MicroBatch(NamedTuple):
    tokens: Tensor
    targets: Tensor
    doc_ids: Tensor


def micro_batches(batch: Batch, size: int, device: torch.device) -> list[MicroBatch]:
    """The last one is smaller if `size` does not divide the batch."""
    tensors = (batch.tokens, batch.targets, batch.doc_ids)
    if device.type == "cuda":
        tensors = tuple(t.pin_memory().to(device, non_blocking=True) for t in tensors)  # type: ignore[assignment]
    return [MicroBatch(*parts) for parts in zip(*(tensor.split(size) for tensor in tensors), strict=True)]


def prefetched(
    samples: TrainSamples | TaskSamples, steps: range, batch_size: int, world: World
) -> Iterator[tuple[int, Batch]]:
    """Each step with this rank's share of its batch, which a thread makes during the step before."""

    def batch_of(step: int) -> Batch:
        return samples.batch(world.share(range((step - 1) * batch_size, step * batch_size)))

    with ThreadPoolExecutor(1, thread_name_prefix="data") as thread:
        upcoming = thread.submit(batch_of, steps.start)
        for step in steps:
            current, upcoming = upcoming, thread.submit(batch_of, step + 1)
            yield step, current.result()
