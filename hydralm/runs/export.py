"""The export format: one safetensors file, config.json and the tokenizer. docs/inference.md describes it."""

import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from hydralm.common.errors import UserError
from hydralm.common.files import checksum, require_known_format, sync, to_json
from hydralm.common.settings import parse_settings
from hydralm.common.version import __version__
from hydralm.data import Tokenizer
from hydralm.model.config import ModelConfig

FORMAT_VERSION = 1
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"

# The stored names leave out the Megatron slots that hold each part of a layer.
STORED_NAMES = {"mixer.module.": "mixer.", "norm.junction.": "junction.", "mixer.": ""}
OWN_NAMES = {stored: own for own, stored in STORED_NAMES.items()}


class Export(NamedTuple):
    path: Path
    config: ModelConfig
    seq_len: int
    step: int | None

    def read_weights(self, prefix: str = "") -> dict[str, Tensor]:
        """The tensors whose names in the model start with `prefix`, on the CPU and without it."""
        with safe_open(self.path / WEIGHTS_FILE, "pt") as file:
            names = {_renamed(stored, OWN_NAMES): stored for stored in file.keys()}  # noqa: SIM118
            return {
                name.removeprefix(prefix): file.get_tensor(stored)
                for name, stored in names.items()
                if name.startswith(prefix)
            }


def is_export(path: Path) -> bool:
    return (path / CONFIG_FILE).is_file()


def read_export(path: Path) -> Export:
    file = path / CONFIG_FILE
    try:
        saved = json.loads(file.read_bytes())
        require_known_format(file, saved["format_version"], FORMAT_VERSION)
        config = parse_settings(ModelConfig, saved["model"], "model.")
        seq_len, expected = int(saved["seq_len"]), saved["sha256"]
        step = None if saved.get("step") is None else int(saved["step"])
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{file} is damaged, or is not from a hydralm export: {error!r}.") from None
    weights = path / WEIGHTS_FILE
    if not weights.is_file() or checksum(weights) != expected:
        problem = "fails its checksum" if weights.is_file() else "is missing"
        raise UserError(f"{weights} {problem}. Copy the export again, or export its run again.")
    return Export(path, config, seq_len, step)


def require_vacant(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{path} already exists, and an export overwrites nothing. Name a new folder.")


def write_export(
    path: Path,
    config: ModelConfig,
    tokenizer: Tokenizer,
    seq_len: int,
    weights: Mapping[str, Tensor],
    step: int | None = None,
) -> None:
    with new_folder(path) as draft:
        tokenizer.save(draft)
        save_weights({_renamed(name, STORED_NAMES): tensor for name, tensor in weights.items()}, draft)
        saved = {
            "format_version": FORMAT_VERSION,
            "version": __version__,
            "seq_len": seq_len,
            "step": step,
            "sha256": checksum(draft / WEIGHTS_FILE),
            "model": asdict(config),
        }
        (draft / CONFIG_FILE).write_text(to_json(saved, indent=2), encoding="utf-8")


def save_weights(weights: dict[str, Tensor], folder: Path) -> None:
    save_file(weights, folder / WEIGHTS_FILE, {"format": "pt"})


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A draft to write an export in. It then appears at `path`, whole or not at all."""
    require_vacant(path)
    path = path.resolve()
    draft = path.with_name(f".{path.name}.partial-{os.getpid()}")
    try:
        yield draft
        # safetensors leaves its file readable by the owner alone.
        shutil.copymode(draft / CONFIG_FILE, draft / WEIGHTS_FILE)
        for written in (*draft.iterdir(), draft):
            sync(written)
        draft.rename(path)
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot write {path}: {error}.") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _renamed(name: str, changes: Mapping[str, str]) -> str:
    """Within a layer, the first of `changes` that fits."""
    slots = "|".join(map(re.escape, changes))
    return re.sub(rf"^(layers\.\d+\.)({slots})", lambda found: found[1] + changes[found[2]], name)
