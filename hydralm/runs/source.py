"""A trained model on disk, as `init_from` and loading see it."""

import re
import weakref
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from hydralm.common.errors import UserError
from hydralm.config.overrides import flatten, is_overridden
from hydralm.config.schema import RunConfig, with_changes
from hydralm.data import Tokenizer
from hydralm.data.hub import is_hub_name
from hydralm.model.config import ModelConfig
from hydralm.model.mixers.moe import MoEConfig
from hydralm.model.registry import load_plugins
from hydralm.parallel.world import World
from hydralm.runs.checkpoint import (
    ALONE,
    MANIFEST,
    Checkpoint,
    is_checkpoint,
    latest_checkpoint,
    list_checkpoints,
)
from hydralm.runs.export import is_export, read_export
from hydralm.runs.folder import RunFolder
from hydralm.runs.pretrained import download, is_pretrained, read_pretrained

MODEL_PREFIX = "model."

# Model settings that say how to train or store the weights, and not what the weights mean.
ADJUSTABLE = re.compile(
    r"model\.(name|streams\.recompute|init\..*|(m2rnn|moe|mixers\..)\."
    r"(clip|clip_rule|weights|scale_rule|quantise_from_step|balance|bias_rate|aux_weight))"
)


class WeightReader(Protocol):
    def __call__(self, prefix: str = "") -> dict[str, Tensor]:
        """The part of the model's state dict under `prefix`, on the CPU and without the prefix."""


@dataclass(frozen=True)
class Source:
    path: Path
    config: ModelConfig
    tokenizer: Tokenizer
    seq_len: int  # the length it was trained at
    read_weights: WeightReader
    run: RunConfig | None = None  # how it was trained, which an export does not say
    corpus: str | None = None  # the fingerprint of what the run was trained and validated on
    checkpoint: Checkpoint | None = None
    step: int | None = None  # after which the weights were saved, where the folder says

    @property
    def name(self) -> str:
        return f"{self.path}" + ("" if self.step is None else f" at step {self.step:,}")


def open_source(path: str | Path, world: World = ALONE) -> Source:
    """An export, a checkpoint, or a run at its newest sound checkpoint, which the ranks verify together."""
    load_plugins()
    if is_hub_name(path):
        path = download(str(path))
    folder, checkpoint = _run_and_checkpoint(Path(path).expanduser())
    if folder.started:
        with ExitStack() as holding:
            source = _open_run(folder, checkpoint, holding, world)
            # The run may still be training. It keeps the checkpoint while the weights can be asked for.
            weakref.finalize(source.read_weights, holding.pop_all().close)
        return source
    if is_pretrained(folder.path):
        saved = read_pretrained(folder.path)
        return Source(folder.path, saved.config, saved.tokenizer, saved.seq_len, saved.read_weights)
    if is_export(folder.path):
        export = read_export(folder.path)
        export.config.check()
        tokenizer = Tokenizer.load(export.path)
        return Source(
            export.path, export.config, tokenizer, export.seq_len, export.read_weights, step=export.step
        )
    if not folder.path.exists():
        raise UserError(f"{folder.path} does not exist. Name the folder of a run or of an export.")
    raise UserError(
        f"{folder.path} is not a hydralm run or export. Name the folder that holds run.json or config.json."
    )


def _run_and_checkpoint(path: Path) -> tuple[RunFolder, Checkpoint | None]:
    for each in (path, path.resolve()):  # a link to a checkpoint, or its name alone, does not show the run
        if is_checkpoint(each) and (folder := RunFolder(each.parent.parent)).started:
            return folder, Checkpoint(each)
    if is_checkpoint(path) and (path / MANIFEST).exists():
        raise UserError(f"{path} is a checkpoint without its run, which holds the config and the tokenizer.")
    return RunFolder(path), None


def _open_run(folder: RunFolder, checkpoint: Checkpoint | None, holding: ExitStack, world: World) -> Source:
    config = folder.read_config()
    if checkpoint is not None:
        checkpoint.hold(holding)
        if not world.from_leader(checkpoint.path.exists):
            names = ", ".join(each.path.name for each in reversed(list_checkpoints(folder.checkpoints)))
            raise UserError(
                f"{checkpoint.path} does not exist. The run's checkpoints are: {names or 'none'}."
            )
        if damage := checkpoint.damage(world):
            raise UserError(f"The checkpoint {checkpoint.path} is damaged: {damage}.")
    checkpoint = checkpoint or latest_checkpoint(folder.checkpoints, holding, world)
    if checkpoint is None:
        raise UserError(f"{folder.path} has no checkpoint yet.")
    config.model.check()
    model = model_at(config.model, checkpoint.step)
    assert config.train.seq_len is not None
    tokenizer = Tokenizer.load(folder.path)

    def read_weights(prefix: str = "") -> dict[str, Tensor]:
        return checkpoint.read(MODEL_PREFIX + prefix)

    corpus = folder.read_record()["corpus"]
    return Source(
        folder.path,
        model,
        tokenizer,
        config.train.seq_len,
        read_weights,
        config,
        corpus,
        checkpoint,
        checkpoint.step,
    )


def model_at(config: ModelConfig, step: int) -> ModelConfig:
    """With its experts quantised if a run had got that far by `step`, and if not, not."""

    def as_last_used(experts: MoEConfig) -> dict[str, Any]:
        waiting = step < experts.quantise_from_step and experts.weights == "mxfp4"
        return {"quantise_from_step": 0, "weights": "bf16" if waiting else experts.weights}

    return config.with_experts(as_last_used)


def adopt_architecture(config: RunConfig, source: ModelConfig, overridden: Collection[str]) -> RunConfig:
    """`config` with the source's model. Of the overridden keys, only adjustable ones may differ from it."""
    asked, stored = flatten(config.model, "model."), flatten(source, "model.")
    # A preset is known by its name, since its values may improve. It does not choose how to train.
    other_preset = "model" in overridden and config.model.name != source.name
    changes, conflicts = {}, []
    for key, value in asked.items():
        if ADJUSTABLE.fullmatch(key):
            if is_overridden(key, overridden):
                changes[key] = value
        elif value != stored.get(key) and (
            is_overridden(key, overridden) or (other_preset and key != "model.vocab_size")
        ):
            conflicts.append(f"\n  {key} is {stored.get(key)} there, not {value}")
    if conflicts:
        raise UserError(
            f"init_from={config.init_from} brings its own architecture:{''.join(conflicts)}\n"
            "Leave those overrides out."
        )
    return with_changes(replace(config, model=source), changes)
