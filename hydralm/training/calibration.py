"""`train.seconds`: how many steps fit. A few trial steps are timed, and then undone."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from hydralm.data import TrainSamples
from hydralm.parallel.tensors import local
from hydralm.tasks import TaskSamples
from hydralm.training.batches import prefetched
from hydralm.training.trainer import Trainer

# Each round is this share of the budget, up to a limit. The first lets a GPU's clocks settle.
ROUND_SHARE, LONGEST_ROUND_SECONDS = 0.02, 5.0


@contextmanager
def trial_steps(trainer: Trainer, samples: TrainSamples | TaskSamples) -> Iterator[Callable[[int], float]]:
    """Gives a function that takes some steps and returns their mean seconds. They are undone on leaving."""
    world, plan = trainer.world, trainer.plan
    state, first_step = [local(tensor) for tensor in trainer.state().values()], trainer.steps_done
    saved = [tensor.to("cpu", copy=True) for tensor in state]

    def run(count: int) -> float:
        began = time.perf_counter()
        for step, batch in prefetched(
            samples, range(first_step + 1, first_step + count + 1), plan.batch_size, world
        ):
            trainer.steps_done = min(step, plan.steps) - 1
            trainer.step(batch)
        if world.device.type == "cuda":
            torch.cuda.synchronize(world.device)
        return world.from_leader(lambda: (time.perf_counter() - began) / count)

    yield run
    for tensor, values in zip(state, saved, strict=True):
        tensor.copy_(values)
    trainer.continue_from(first_step)


def steps_that_fit(seconds: float, run: Callable[[int], float]) -> int:
    step_seconds = run(1)
    for _ in range(2):
        step_seconds = run(max(1, round(min(ROUND_SHARE * seconds, LONGEST_ROUND_SECONDS) / step_seconds)))
    return max(1, int(seconds / step_seconds))
