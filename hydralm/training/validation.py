"""What a run measures beside its training loss: held-out text, named sets and benchmarks."""

import math
from collections.abc import Callable
from typing import Protocol

from torch.distributed.tensor import DTensor

from hydralm.common.console import console
from hydralm.common.errors import UserError
from hydralm.config.schema import RunConfig
from hydralm.data import Tokenizer
from hydralm.data.validation import ValidationSets
from hydralm.inference.loading import build_model
from hydralm.inference.scoring import Scores, score, score_sets
from hydralm.model.stack import HydraLM
from hydralm.runs.source import model_at
from hydralm.tasks import HeldOutSamples
from hydralm.tasks.accuracy import accuracies
from hydralm.training.trainer import Trainer

BENCHMARK_PREFIX = "tasks/"


class Benchmarks(Protocol):
    def __call__(self, model: HydraLM, limit: int | None) -> dict[str, float]:
        """Scores by TASK/METRIC, on the first `limit` items of each task."""


# It refuses what cannot run. It is passed in, since the bridge to the harness builds on training.
OpenBenchmarks = Callable[[RunConfig, Tokenizer], Benchmarks]


def validate(trainer: Trainer, sets: ValidationSets | HeldOutSamples) -> dict[str, float]:
    model, rows = trainer.model, trainer.plan.micro_batch_size
    if isinstance(sets, HeldOutSamples):
        return _metrics(score(model, sets, rows, trainer.world)) | accuracies(model, sets, rows, model.device)
    scores, parts = score_sets(model, sets, rows, trainer.world)
    values = _metrics(scores)
    for name, part in parts.items():
        values |= _metrics(part, f"/{name}")
    return values


def _metrics(scores: Scores, suffix: str = "") -> dict[str, float]:
    """Bits per byte are NaN if the tokenizer cannot say how many bytes its tokens stand for."""
    bits_per_byte = math.nan if scores.bits_per_byte is None else scores.bits_per_byte
    return {f"val_loss{suffix}": scores.loss, f"val_bits_per_byte{suffix}": bits_per_byte}


def try_benchmarks(trainer: Trainer, benchmarks: Benchmarks) -> None:
    """One item of each task, so that a task which cannot run stops the run before its first step."""
    _on_a_copy(trainer, benchmarks, limit=1)


def run_benchmarks(trainer: Trainer, benchmarks: Benchmarks) -> dict[str, float]:
    try:
        scores = _on_a_copy(trainer, benchmarks, trainer.config.eval.limit)
    except UserError as error:  # the steps since the last checkpoint are worth more than these scores
        console.print(f"warning: eval.tasks has no scores at step {trainer.steps_done}. {error}")
        return {}
    return {BENCHMARK_PREFIX + name: value for name, value in scores.items()}


def _on_a_copy(trainer: Trainer, benchmarks: Benchmarks, limit: int | None) -> dict[str, float]:
    """The leader scores the model that `hydralm eval` would load: whole, and not compiled for one shape."""
    config, world, weights = trainer.config, trainer.world, {}
    for name, tensor in trainer.model.state_dict().items():
        whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        if world.leads:
            weights[name] = whole.cpu()
    settings = model_at(config.model, trainer.steps_done)
    return world.from_leader(
        lambda: benchmarks(build_model(settings, weights, world.device, config.kernels), limit)
    )
