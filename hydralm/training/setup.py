"""From the settings that were asked for to all that a run needs. It validates them, then loads the data."""

import secrets
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch

from hydralm.common.errors import UserError
from hydralm.common.settings import require
from hydralm.config.defaults import Plan, with_defaults
from hydralm.config.schema import RunConfig, with_changes
from hydralm.data import Corpus, Tokenizer, TrainSamples, ValidationSamples, prepare
from hydralm.kernels.backend import choose
from hydralm.kernels.registry import OPS
from hydralm.model.stack import meta_model
from hydralm.parallel.layout import Layout, plan_layout
from hydralm.parallel.world import World
from hydralm.runs.checkpoint import Checkpoint
from hydralm.runs.folder import RunFolder
from hydralm.runs.resume import refusal, require_no_shorter, resumed
from hydralm.runs.source import Source, adopt_architecture, open_source
from hydralm.tasks import HeldOutSamples, Task, TaskSamples
from hydralm.training.precompile import Precompiler


class FitMicroBatch(Protocol):
    """The planner's answer to `train.micro_batch_size=auto`. It is passed in, since it builds on training."""

    def __call__(self, config: RunConfig, layout: Layout, device: torch.device) -> int: ...


@dataclass(frozen=True)
class Request:
    config: RunConfig
    overridden: Collection[str] = ()  # the keys and groups that the user set
    fit_micro_batch: FitMicroBatch | None = None


@dataclass(frozen=True)
class Setup:
    asked: RunConfig  # before the defaults
    config: RunConfig  # with every default filled in
    layout: Layout
    corpus: Corpus | Task
    train_samples: TrainSamples | TaskSamples
    validation_samples: ValidationSamples | HeldOutSamples
    checkpoint: Checkpoint | None  # to resume from
    source: Source | None  # or else to take the first weights from
    record: dict[str, Any]  # for run.json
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
    asked, source, tokenizer, recorded = request.config, None, None, None
    record: dict[str, Any] = {"wandb_id": secrets.token_hex(6), "seconds": asked.train.seconds}
    if checkpoint:
        folder = RunFolder(checkpoint.path.parents[1])
        recorded, record, tokenizer = folder.read_config(), folder.read_record(), Tokenizer.load(folder.path)
        asked = resumed(asked, recorded, record, request.overridden)
    elif asked.init_from:
        source = open_source(asked.init_from)
        asked, tokenizer = adopt_architecture(asked, source.config, request.overridden), source.tokenizer
        fix = f"conflicts with init_from={asked.init_from}, which brings its own tokenizer"
        require(asked.data.tokenizer is None, "data.tokenizer", asked.data.tokenizer, fix)
    record.setdefault("asked_vocab_size", asked.model.vocab_size)

    _validate(asked, world.device)
    asked = replace(asked, model=asked.model.with_plugins_recorded())
    layout = plan_layout(asked, world.size)
    config = with_defaults(asked, world.device, world.size)
    if recorded:
        require_no_shorter(config, recorded)
    if asked.train.micro_batch_size != "auto":
        precompiler.start(config)

    corpus = (
        Task(asked.task, tokenizer)
        if asked.task.name
        else prepare(asked.data, asked.model.vocab_size, tokenizer)
    )
    if record.setdefault("corpus", corpus.fingerprint) != corpus.fingerprint:
        raise refusal(asked, {"the corpus (data.*, or its files)": (record["corpus"], corpus.fingerprint)})
    if world.any(world.from_leader(lambda: corpus.fingerprint) != corpus.fingerprint)[0]:
        raise UserError(
            "The ranks read different corpora. Give every node the same files, or one shared folder."
        )

    asked = _fitted_to_corpus(asked, corpus, Plan.of(config), request.overridden)
    config = with_defaults(asked, world.device, world.size)
    if asked.train.micro_batch_size == "auto":
        fit, unfitted = request.fit_micro_batch, config
        assert fit is not None
        rows = {"train.micro_batch_size": world.from_leader(lambda: fit(unfitted, layout, world.device))}
        asked, config = with_changes(asked, rows), with_changes(config, rows)
        precompiler.start(config)
    plan = Plan.of(config)
    train_samples = corpus.train_samples(plan.seq_len, config.seed)
    validation_samples = corpus.validation_samples(plan.seq_len, plan.eval_tokens)
    return Setup(asked, config, layout, corpus, train_samples, validation_samples, checkpoint, source, record)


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
