"""From the settings that were asked for to all that a run needs. It validates them, then loads the data."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch

from hydralm.common.errors import UserError
from hydralm.common.settings import require
from hydralm.config.defaults import Plan, with_defaults
from hydralm.config.schema import RunConfig, with_changes
from hydralm.data import Corpus, Tokenizer, TrainSamples, prepare
from hydralm.data.validation import ValidationSets
from hydralm.kernels.backend import choose
from hydralm.kernels.registry import OPS
from hydralm.model.stack import meta_model
from hydralm.parallel.layout import Layout, plan_layout
from hydralm.parallel.world import World
from hydralm.runs.branch import Fork
from hydralm.runs.checkpoint import Checkpoint
from hydralm.runs.source import Source
from hydralm.tasks import HeldOutSamples, Task, TaskSamples
from hydralm.training.branching import samples_after
from hydralm.training.origin import origin_of
from hydralm.training.precompile import Precompiler
from hydralm.training.validation import Benchmarks, OpenBenchmarks


class FitMicroBatch(Protocol):
    """The planner's answer to `train.micro_batch_size=auto`. It is passed in, since it builds on training."""

    def __call__(self, config: RunConfig, layout: Layout, device: torch.device) -> int: ...


class FitLayout(Protocol):
    """And its answer to `parallel.shard=auto`."""

    def __call__(self, config: RunConfig, whole: Layout, device: torch.device) -> Layout: ...


@dataclass(frozen=True)
class Request:
    config: RunConfig
    overridden: Collection[str] = ()  # the keys and groups that the user set
    fit_micro_batch: FitMicroBatch | None = None
    open_benchmarks: OpenBenchmarks | None = None
    fit_layout: FitLayout | None = None


@dataclass(frozen=True)
class Setup:
    asked: RunConfig  # before the defaults
    config: RunConfig  # with every default filled in
    layout: Layout
    corpus: Corpus | Task
    train_samples: TrainSamples | TaskSamples
    validation: ValidationSets | HeldOutSamples
    benchmarks: Benchmarks | None
    checkpoint: Checkpoint | None  # to resume from, or the trunk's for a new branch
    source: Source | None  # what a new run starts from
    record: dict[str, Any]  # for run.json
    fork: Fork
    waited_seconds: float | None = None  # for the device lock

    @property
    def plan(self) -> Plan:
        return Plan.of(self.config)

    def with_steps(self, steps: int, world: World) -> "Setup":
        """At the length that was measured for `train.seconds`."""
        config = with_defaults(self.asked, world.device, world.size, measured_steps=steps)
        return replace(self, config=replace(config, run_dir=self.config.run_dir))


def set_up(request: Request, checkpoint: Checkpoint | None, world: World, precompiler: Precompiler) -> Setup:
    """Nothing is written to the run folder."""
    start = origin_of(request.config, request.overridden, checkpoint, world)
    _validate(start.asked, world.device)
    asked = replace(start.asked, model=start.asked.model.with_plugins_recorded())
    layout = plan_layout(asked, world.size)
    config = with_defaults(asked, world.device, world.size)
    if asked.train.micro_batch_size != "auto":
        precompiler.start(config)

    corpus = (
        Task(asked.task, start.tokenizer)
        if asked.task.name
        else prepare(asked.data, asked.model.vocab_size, start.tokenizer)
    )
    start = start.on(corpus)
    if world.any(world.from_leader(lambda: corpus.fingerprint) != corpus.fingerprint)[0]:
        raise UserError(
            "The ranks read different corpora. Give every node the same files, or one shared folder."
        )

    asked = _fitted_to_corpus(asked, corpus, Plan.of(config), request.overridden)
    config = with_defaults(asked, world.device, world.size)
    if asked.parallel.shard in ("auto", "optimizer"):  # nodes may differ in their GPUs' number and memory
        layout = world.from_leader(lambda: _fitted_layout(request, asked, config, layout, world))
    if asked.train.micro_batch_size == "auto":
        fit, unfitted = request.fit_micro_batch, config
        assert fit is not None
        rows = {"train.micro_batch_size": world.from_leader(lambda: fit(unfitted, layout, world.device))}
        asked, config = with_changes(asked, rows), with_changes(config, rows)
        precompiler.start(config)
    plan = Plan.of(config)
    record = start.record
    if isinstance(corpus, Corpus) and config.data.has_conversations:
        record = record | {"overlong_conversations": corpus.overlong(plan.seq_len)}
    return Setup(
        asked,
        config,
        layout,
        corpus,
        samples_after(start.fork, corpus, config),
        corpus.validation_samples(plan.seq_len, plan.eval_tokens)
        if isinstance(corpus, Task)
        else ValidationSets.of(corpus, config.data, plan.seq_len, plan.eval_tokens, config.eval.sampling),
        _benchmarks(request, config, corpus.tokenizer, world) if config.eval.tasks else None,
        start.checkpoint,
        start.source,
        record,
        start.fork,
    )


def _fitted_layout(
    request: Request, asked: RunConfig, config: RunConfig, whole: Layout, world: World
) -> Layout:
    if asked.parallel.shard != "auto" or world.size == 1:
        return whole
    assert request.fit_layout is not None
    least = {"train.micro_batch_size": 1} if asked.train.micro_batch_size == "auto" else {}
    return request.fit_layout(with_changes(config, least), whole, world.device)


def _benchmarks(request: Request, config: RunConfig, tokenizer: Tokenizer, world: World) -> Benchmarks:
    """Only the leader loads the tasks, and only the leader calls what this returns."""
    open_benchmarks, opened = request.open_benchmarks, []
    assert open_benchmarks is not None
    world.from_leader(lambda: opened.append(open_benchmarks(config, tokenizer)))
    return lambda model, limit: opened[0](model, limit)


def _validate(config: RunConfig, device: torch.device) -> None:
    config.check()
    for key, experts in config.model.expert_settings().items():
        fix = f"would keep the experts random for ever; add init_from, or use {key}.weights=mxfp4"
        require(
            experts.weights != "mxfp4_frozen" or bool(config.init_from),
            f"{key}.weights",
            experts.weights,
            fix,
        )
        begins = experts.quantise_from_step
        fix = f"cannot run before {key}.quantise_from_step={begins}; use kernels.experts=auto"
        require(config.kernels.experts != "cuda" or begins == 0, "kernels.experts", "cuda", fix)
    meta_model(config.model, config.kernels, device).kernel_choices(device)
    for op in OPS.values():  # those that this model does not use, too
        choose(op.name, config.kernels.backend_of(op.name), device, dict.fromkeys(op.backends))


def _fitted_to_corpus(
    config: RunConfig, corpus: Corpus | Task, plan: Plan, overridden: Collection[str]
) -> RunConfig:
    """The embedding follows the tokenizer, and the default length stays within the default corpus."""
    vocab_size = corpus.tokenizer.vocab_size
    if config.data.tokenizer is not None and "model.vocab_size" in overridden:
        fix = f"differs from the tokenizer's {vocab_size}; leave it out, and the embedding follows"
        require(config.model.vocab_size == vocab_size, "model.vocab_size", config.model.vocab_size, fix)
    changes = {"model.vocab_size": vocab_size}
    epochs = corpus.epochs(plan.steps * plan.tokens_per_step)
    if epochs > 1 and not config.train.lengths and config.data.kind == "packages":
        changes["train.steps"] = max(1, int(plan.steps / epochs))
    return with_changes(config, changes)
