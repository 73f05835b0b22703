"""Where a branch leaves its trunk: in the data, in the budget and on the schedule."""

import math
import statistics
from collections.abc import Collection, Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any

import torch

from hydralm.common.console import console
from hydralm.common.errors import UserError
from hydralm.common.settings import require
from hydralm.config.defaults import Plan
from hydralm.config.overrides import is_overridden
from hydralm.config.schema import RunConfig, with_changes
from hydralm.data import Corpus, TrainSamples, prepare
from hydralm.data.order import advanced
from hydralm.model.config import KernelConfig
from hydralm.model.costs import size_of
from hydralm.model.stack import meta_model
from hydralm.runs.branch import Fork
from hydralm.runs.checkpoint import list_checkpoints
from hydralm.runs.folder import RunFolder
from hydralm.runs.source import Source
from hydralm.tasks import Task, TaskSamples
from hydralm.training.schedule import last_step_at_peak, rates_at

SHAPE = ("train.steps", "optim.schedule", "optim.decay_fraction", "optim.final_lr_fraction")


def fork_of(trunk: Source, config: RunConfig) -> Fork:
    """All but the position in the data, which `with_position` adds once the corpus is known."""
    assert trunk.run is not None and trunk.step is not None
    folder, plan = RunFolder(trunk.path), Plan.of(trunk.run)
    record = folder.read_record()
    before = Fork.of(record)
    times = [line["step_time"] for line in folder.read_metrics() if "step_time" in line]
    seconds = statistics.median(times or [0]) * (trunk.step - before.step) * record.get("ranks", 1)
    same_batches = (config.train.seq_len, config.train.batch_size) == (plan.seq_len, plan.batch_size)
    return Fork(
        step=trunk.step,
        tokens=before.tokens_at(trunk.step, plan.tokens_per_step),
        device_seconds=before.device_seconds + seconds,
        task_stream=before.task_stream if same_batches else trunk.step,
    )


def with_position(fork: Fork, trunk: Source, corpus: Corpus | Task, config: RunConfig) -> Fork:
    assert trunk.run is not None
    if isinstance(corpus, Task) or trunk.run.task.name:
        return fork
    record, plan = RunFolder(trunk.path).read_record(), Plan.of(trunk.run)
    before = Fork.of(record)
    rows = range(before.step * plan.batch_size, fork.step * plan.batch_size)
    shares = _shares_of(trunk, record, corpus, config)
    read = advanced(before.read, shares, rows, plan.seq_len, trunk.run.seed)
    return replace(fork, read={key: list(stages) for key, stages in read.items()})


def _shares_of(
    trunk: Source, record: Mapping[str, Any], corpus: Corpus, config: RunConfig
) -> dict[str, Fraction]:
    """Version 0.1 did not record a run's sources, so its corpus has to be found again."""
    assert trunk.run is not None
    if "sources" in record:
        return {key: Fraction(share) for key, share in record["sources"].items()}
    if corpus.fingerprint != trunk.corpus:
        data = replace(trunk.run.data, cache_dir=config.data.cache_dir)
        corpus = prepare(data, trunk.config.vocab_size, trunk.tokenizer)
    if corpus.fingerprint != trunk.corpus:
        raise UserError(
            f"The corpus of {trunk.path} has changed since it was trained, so a branch cannot tell what it "
            "has read. Restore the files, or use init_from."
        )
    return corpus.shares


def samples_after(fork: Fork, corpus: Corpus | Task, config: RunConfig) -> TrainSamples | TaskSamples:
    plan = Plan.of(config)
    if isinstance(corpus, Task):  # seeds are below 2**32, so this stream is no other run's
        return corpus.train_samples(plan.seq_len, config.seed + 2**32 * fork.task_stream)
    first_row = fork.step * plan.batch_size
    return corpus.train_samples(plan.seq_len, config.seed, after=fork.read, first_row=first_row)


def in_steps(config: RunConfig, fork: Fork) -> RunConfig:
    """A branch's length counts its trunk's steps too, and those may have had another size."""
    train, tokens = config.train, config.train.tokens or 0.0
    assert train.seq_len and train.batch_size
    if train.tokens_per_parameter:
        size = size_of(meta_model(config.model, KernelConfig(), torch.device("cpu")))
        tokens = train.tokens_per_parameter * size.active_parameters
    steps = train.steps or fork.step + math.ceil((tokens - fork.tokens) / (train.seq_len * train.batch_size))
    ((unit, length),) = train.lengths.items()
    fix = (
        f"leaves the branch nothing to do: its length includes the trunk's {fork.step:,} steps and "
        f"{fork.tokens:,} tokens. Give a larger one, or name an earlier checkpoint"
    )
    require(steps > fork.step, f"train.{unit}", length, fix)
    return with_changes(config, {f"train.{unit}": None} | {"train.steps": steps})


def joining_changes(config: RunConfig, trunk: Source, overridden: Collection[str]) -> dict[str, Any]:
    """The settings under which a new schedule starts from the learning rate at which the trunk left off."""
    assert trunk.run is not None and trunk.step is not None and config.train.steps
    if all(config.get(key) == trunk.run.get(key) for key in (*SHAPE, "optim.lr")):
        return {}
    optim, plan, changes = config.optim, Plan.of(trunk.run), dict[str, Any]()
    falling = trunk.step > last_step_at_peak(trunk.run.optim, plan)
    rest = (config.train.steps - trunk.step) / config.train.steps
    if falling and optim.lr == plan.lr and not (optim.schedule == "cosine" != trunk.run.optim.schedule):
        rate = rates_at(trunk.step, trunk.run.optim, plan).lr
        fix = "is needed, since the trunk's rate has fallen to 0. Give one other than the trunk's"
        require(rate > 0, "optim.lr", "RATE", fix)
        final = min(1.0, optim.final_lr_fraction * plan.lr / rate)
        changes = {"optim.schedule": "wsd", "optim.lr": rate, "optim.final_lr_fraction": final}
        if not is_overridden("optim.decay_fraction", overridden):
            changes["optim.decay_fraction"] = rest
        _point_to_the_peak(trunk)
    if changes.get("optim.schedule", optim.schedule) == "wsd" and optim.decay_fraction > rest:
        changes["optim.decay_fraction"] = rest
    return changes


def _point_to_the_peak(trunk: Source) -> None:
    assert trunk.run is not None
    peak = last_step_at_peak(trunk.run.optim, Plan.of(trunk.run))
    earlier = [each for each in list_checkpoints(RunFolder(trunk.path).checkpoints) if each.step <= peak]
    advice = f" For the full rate, branch from {earlier[0].path}." if earlier else ""
    console.print(f"note: the trunk's learning rate has decayed, and the branch goes on from there.{advice}")


def as_joined(asked: RunConfig, recorded: RunConfig, fork: Fork) -> RunConfig:
    """The command that made a branch also resumes it, though joining the schedules changed its settings."""
    same = [key for key in (*SHAPE, "optim.lr") if key in fork.asked and asked.get(key) == fork.asked[key]]
    return with_changes(asked, {key: recorded.get(key) for key in same})
