"""From a checked config to all that a run needs. Every refusal comes here, the cheap ones first."""

import secrets
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import torch

from hydralm.common.errors import UserError
from hydralm.common.settings import require
from hydralm.config.defaults import Plan, fill_defaults
from hydralm.config.schema import RunConfig
from hydralm.data import Corpus, Tokenizer, TrainSamples, ValidationSamples, prepare
from hydralm.kernels.backend import choose
from hydralm.model.stack import meta_model
from hydralm.parallel.layout import Layout, plan_layout
from hydralm.parallel.world import World
from hydralm.runs.checkpoint import Checkpoint
from hydralm.runs.folder import RunFolder
from hydralm.runs.resume import inherit_defaults, refusal, require_same_run
from hydralm.runs.source import Source, adopt_architecture, open_source
from hydralm.tasks import HeldOutSamples, Task, TaskSamples
from hydralm.training.precompile import Precompiler


@dataclass
class Setup:
    config: RunConfig  # with every default filled in
    plan: Plan
    layout: Layout
    corpus: Corpus | Task
    train_samples: TrainSamples | TaskSamples
    validation_samples: ValidationSamples | HeldOutSamples
    checkpoint: Checkpoint | None  # to resume from
    source: Source | None  # or else to take the first weights from
    record: dict[str, Any]  # for run.json


def set_up(
    config: RunConfig,
    overridden: Collection[str],
    checkpoint: Checkpoint | None,
    world: World,
    precompiler: Precompiler,
) -> Setup:
    """`overridden` holds the keys that the user set. Nothing is written to the run folder."""
    source = tokenizer = recorded = None
    record: dict[str, Any] = {"wandb_id": secrets.token_hex(6)}
    if checkpoint:
        folder = RunFolder(checkpoint.path.parents[1])
        recorded, record, tokenizer = folder.read_config(), folder.read_record(), Tokenizer.load(folder.path)
        inherit_defaults(config, recorded)
        if config.init_from:
            config = adopt_architecture(config, recorded.model, overridden)
        elif config.model.vocab_size == record["asked_vocab_size"]:
            config.model.vocab_size = recorded.model.vocab_size
    elif config.init_from:
        source = open_source(config.init_from)
        config, tokenizer = adopt_architecture(config, source.config, overridden), source.tokenizer
        fix = f"conflicts with init_from={config.init_from}, which brings its own tokenizer"
        require(config.data.tokenizer is None, "data.tokenizer", config.data.tokenizer, fix)
    record.setdefault("asked_vocab_size", config.model.vocab_size)

    fit_micro_batch = config.train.micro_batch_size == "auto"
    layout = plan_layout(config, world.size)
    plan = fill_defaults(config, world.device, world.size)
    if recorded:
        require_same_run(config, recorded)
    _check_model(config, world.device)
    if not fit_micro_batch:
        precompiler.start(config, plan)

    corpus: Corpus | Task = (
        Task(config.task, tokenizer)
        if config.task.name
        else prepare(config.data, config.model.vocab_size, tokenizer)
    )
    _follow_tokenizer(config, corpus.tokenizer, overridden)
    if record.setdefault("corpus", corpus.fingerprint) != corpus.fingerprint:
        raise refusal(config, {"the corpus (data.*, or its files)": (record["corpus"], corpus.fingerprint)})
    if world.any(world.from_leader(lambda: corpus.fingerprint) != corpus.fingerprint)[0]:
        raise UserError(
            "The ranks read different corpora. Give every node the same files, or one shared folder."
        )
    if fit_micro_batch:
        from hydralm.planning.fitting import fitting_micro_batch  # slow to import

        rows = world.from_leader(lambda: fitting_micro_batch(config, layout, world.device))
        config.train.micro_batch_size, plan = rows, replace(plan, micro_batch_size=rows)
        precompiler.start(config, plan)
    train_samples = corpus.train_samples(plan.seq_len, config.seed)
    validation_samples = corpus.validation_samples(plan.seq_len, plan.eval_tokens)
    return Setup(config, plan, layout, corpus, train_samples, validation_samples, checkpoint, source, record)


def _check_model(config: RunConfig, device: torch.device) -> None:
    config.check()
    frozen = config.model.moe.weights == "mxfp4_frozen" and "E" in config.model.pattern
    fix = "would keep the experts random for ever; add init_from, or use model.moe.weights=mxfp4"
    require(not frozen or bool(config.init_from), "model.moe.weights", "mxfp4_frozen", fix)
    begins = config.model.moe.quantise_from_step
    fix = f"cannot run before model.moe.quantise_from_step={begins}; use kernels.experts=auto"
    require(config.kernels.experts != "cuda" or begins == 0, "kernels.experts", "cuda", fix)
    meta_model(config.model, config.kernels, device).kernel_choices(device)
    for op, backend in vars(config.kernels).items():  # the ops that this model does not use, too
        choose(op, backend, device, {"triton": None, "cuda": None})


def _follow_tokenizer(config: RunConfig, tokenizer: Tokenizer, overridden: Collection[str]) -> None:
    if config.data.tokenizer is not None and "model.vocab_size" in overridden:
        fix = f"differs from the tokenizer's {tokenizer.vocab_size}; leave it out, and the embedding follows"
        require(
            config.model.vocab_size == tokenizer.vocab_size, "model.vocab_size", config.model.vocab_size, fix
        )
    config.model.vocab_size = tokenizer.vocab_size
