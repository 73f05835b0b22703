"""A trained model on disk, as `init_from` and loading see it."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from torch import Tensor

from hydralm.common.errors import UserError
from hydralm.config.overrides import flatten, nest, to_run_config
from hydralm.config.schema import RunConfig
from hydralm.data import Tokenizer
from hydralm.model.config import ModelConfig
from hydralm.runs.checkpoint import latest_checkpoint
from hydralm.runs.export import is_export, read_export
from hydralm.runs.folder import RunFolder

MODEL_PREFIX = "model."

# Model settings that say how to train or store the weights, and not what the weights mean.
ADJUSTABLE = (
    "model.name",
    "model.streams.recompute",
    "model.m2rnn.clip",
    "model.m2rnn.clip_rule",
    "model.moe.weights",
    "model.moe.scale_rule",
    "model.moe.quantise_from_step",
    "model.moe.balance",
    "model.moe.bias_rate",
    "model.moe.aux_weight",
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


def open_source(path: str | Path) -> Source:
    """An export, or a run at its newest sound checkpoint."""
    folder = RunFolder(path)
    if folder.started:
        return _open_run(folder)
    if is_export(folder.path):
        export = read_export(folder.path)
        tokenizer = Tokenizer.load(export.path)
        return Source(export.path, export.config, tokenizer, export.seq_len, export.read_weights)
    if not folder.path.exists():
        raise UserError(f"{folder.path} does not exist. Name the folder of a run or of an export.")
    raise UserError(
        f"{folder.path} is not a hydralm run or export. Name the folder that holds run.json or config.json."
    )


def _open_run(folder: RunFolder) -> Source:
    config = folder.read_config()
    checkpoint = latest_checkpoint(folder.checkpoints)
    if checkpoint is None:
        raise UserError(f"{folder.path} has no checkpoint yet.")
    model = config.model
    # The weights come as they were last used: quantised if the run got that far, and if not, not.
    if checkpoint.step < model.moe.quantise_from_step and model.moe.weights == "mxfp4":
        model.moe.weights = "bf16"
    model.moe.quantise_from_step = 0
    assert config.train.seq_len is not None
    tokenizer = Tokenizer.load(folder.path)

    def read_weights(prefix: str = "") -> dict[str, Tensor]:
        return checkpoint.read(MODEL_PREFIX + prefix)

    return Source(folder.path, model, tokenizer, config.train.seq_len, read_weights, config)


def adopt_architecture(config: RunConfig, source: ModelConfig, overridden: Collection[str]) -> RunConfig:
    """`config` with the source's model. Of the keys that the user overridden, only adjustable ones may differ."""
    asked, adopted = flatten(config.model, "model."), flatten(source, "model.")
    conflicts = []
    for key, value in asked.items():
        # A preset is a claim about the architecture, but does not choose how to train it.
        by_preset = "model" in overridden and key not in (*ADJUSTABLE, "model.vocab_size")
        if key in overridden and key in ADJUSTABLE:
            adopted[key] = value
        elif (key in overridden or by_preset) and value != adopted[key]:
            conflicts.append(f"\n  {key} is {adopted[key]} there, not {value}")
    if conflicts:
        raise UserError(
            f"init_from={config.init_from} brings its own architecture:{''.join(conflicts)}\n"
            "Leave those overrides out."
        )
    return replace(config, model=to_run_config(nest(adopted)).model)
