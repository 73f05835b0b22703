"""A run folder and the files in it."""

import itertools
import json
import os
import re
import shutil
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
import yaml

from hydralm.common.console import console
from hydralm.common.errors import UserError
from hydralm.common.files import require_known_format, to_json, write_atomically
from hydralm.common.leases import lease
from hydralm.common.locks import Lock, file_lock
from hydralm.common.version import __version__
from hydralm.config.overrides import to_run_config
from hydralm.config.schema import RunConfig
from hydralm.data.tokenizer import SPEC_FILE, VOCABULARY_FILE
from hydralm.runs.checkpoint import is_checkpoint, list_checkpoints

FORMAT_VERSION = 1
LEASE = ".hydralm-lease"
MAX_NAME = 56  # characters of a folder's name, each of which may take 4 of the 255 bytes
# The statuses of a run that reached its last step.
COMPLETE = ("finished", "diverged")


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.checkpoints = self.path / "checkpoints"
        self.metrics = self.path / "metrics.jsonl"
        self.summary = self.path / "summary.json"
        self._config = self.path / "config.yaml"
        self._record = self.path / "run.json"

    @classmethod
    def fresh(cls, name: str) -> "RunFolder":
        """Claim a new folder under runs/, even when several launches share one second."""
        # The name may be a stored one.
        stem = time.strftime("%Y%m%d-%H%M%S-") + re.sub(r"[^\w.-]", "_", name[:MAX_NAME])
        for attempt in itertools.count(1):
            folder = cls(Path("runs") / (stem if attempt == 1 else f"{stem}-{attempt}"))
            try:
                folder.path.mkdir(parents=True)
                break
            except FileExistsError:
                continue
        return folder

    @contextmanager
    def locked(self, must_be_new: bool = False) -> Iterator[None]:
        """Hold the folder against other processes, on any node, until this one leaves or is killed."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"run_dir={self.path} is a file. Name a folder.")
        if is_checkpoint(self.path) and self.path.parent.name == self.checkpoints.name:
            raise UserError(f"run_dir={self.path} is a checkpoint. To go on from it, use branch_from.")
        self._require_nothing_foreign()
        taken = UserError(f"Another process is training in {self.path}. Stop it, or change run_dir.")
        self.path.mkdir(parents=True, exist_ok=True)
        with file_lock(self.path / ".lock", per_process=True) as lock:
            if lock is Lock.BUSY:
                raise taken
            with lease(self.path / LEASE, locked=lock is Lock.HELD) as held:
                if not held or (must_be_new and self.started):
                    raise taken
                yield

    @property
    def started(self) -> bool:
        return self._record.exists()

    @property
    def finished(self) -> bool:
        """Whether it reached its last step."""
        with suppress(OSError, ValueError, TypeError, KeyError):
            return json.loads(self.summary.read_bytes())["status"] in COMPLETE
        return False

    def require_free(self, *names: str) -> None:
        """Refuse to write under these names in a folder that is not a run yet."""
        for name in () if self.started else names:
            if os.path.lexists(self.path / name):
                raise UserError(
                    f"{self.path} is not a hydralm run, and its {name} would be overwritten. Change run_dir."
                )

    def _require_nothing_foreign(self) -> None:
        """Other programs use the same file names, run.json included."""
        if self.started:
            self.read_record()
        paths = self._record, self._config, self.metrics, self.summary, self.checkpoints
        self.require_free(*(path.name for path in paths), SPEC_FILE, VOCABULARY_FILE)

    def write(self, config: RunConfig, record: Mapping[str, Any]) -> None:
        """Store the resolved config, and in run.json what else a later launch must know."""
        versions = {"version": __version__, "commit": _commit(), "torch": str(torch.__version__)}
        write_atomically(
            self._record, to_json({**record, "format_version": FORMAT_VERSION, **versions}, indent=2)
        )
        write_atomically(self._config, yaml.safe_dump(asdict(config), sort_keys=False, allow_unicode=True))

    def read_record(self) -> dict[str, Any]:
        try:
            record = json.loads(self._record.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            raise UserError(f"{self.path} is not a hydralm run: it has no run.json.") from None
        except (ValueError, IsADirectoryError):
            record = None
        if not _is_record(record):
            raise UserError(
                f"{self._record} is damaged, or is not from a hydralm run. Restore it, or use another folder."
            )
        require_known_format(self._record, record["format_version"], FORMAT_VERSION)
        return record

    def read_resolved(self) -> dict[str, Any]:
        """config.yaml as plain data, in which a value like ${oc.env:X} is only text."""
        try:
            settings = yaml.safe_load(self._config.read_bytes())
        except (OSError, ValueError, yaml.YAMLError) as error:
            raise UserError(f"{self._config} is damaged or missing: {error}") from None
        # The schema would fill in what a truncated file lacks.
        for key in ("model", "train", "optim", "seed"):
            if not isinstance(settings, dict) or settings.get(key) is None:
                raise UserError(f"{self._config} is damaged: it lacks the key {key}. Restore it from a copy.")
        return settings

    def read_config(self) -> RunConfig:
        self.read_record()
        try:
            return to_run_config(self.read_resolved())
        except (TypeError, ValueError) as error:
            raise UserError(f"{self._config} cannot be read: {error}") from None

    def set_aside_after(self, step: int) -> "RunFolder":
        """Move the checkpoints after `step` into a copy of the run as it stands, inside this folder."""
        later = [checkpoint for checkpoint in list_checkpoints(self.checkpoints) if checkpoint.step > step]
        name = f"until-{later[0].path.name}"
        taken = len(list(self.path.glob(f"{name}*")))
        aside = RunFolder(self.path / (f"{name}-{taken + 1}" if taken else name))
        aside.checkpoints.mkdir(parents=True)
        tokenizer = self.path / SPEC_FILE, self.path / VOCABULARY_FILE
        for file in filter(Path.exists, (*tokenizer, self.metrics, self.summary, self._config, self._record)):
            shutil.copy(file, aside.path)
        for checkpoint in later:
            checkpoint.path.rename(aside.checkpoints / checkpoint.path.name)
        return aside

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        write_atomically(self.summary, to_json(summary, indent=2))

    def read_metrics(self) -> list[dict[str, Any]]:
        """Every sound line. A power cut may leave NULs in the file."""
        return [record for record in self._metrics_lines() if record is not None]

    def rewind_metrics(self, step: int) -> None:
        """Drop the steps after `step`, which are about to be run again."""
        lines = self._metrics_lines()
        if damaged := lines.count(None):
            console.print(f"warning: dropping {damaged} damaged line(s) of {self.metrics}.")
        kept = [record for record in lines if record is not None and record["step"] <= step]
        write_atomically(self.metrics, "".join(map(to_json, kept)))

    def _metrics_lines(self) -> list[dict[str, Any] | None]:
        """None stands for a damaged line. A last line without its end may still be being written."""
        lines = self.metrics.read_bytes().split(b"\n")[:-1] if self.metrics.exists() else []
        return [_parse_step(line) for line in lines]


def _parse_step(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line.decode())
    except ValueError:
        return None
    return record if isinstance(record, dict) and isinstance(record.get("step"), int) else None


def _is_record(record: Any) -> bool:
    return (
        isinstance(record, dict)
        and isinstance(record.get("format_version"), int)
        and (record["format_version"] > FORMAT_VERSION or record.keys() >= {"version", "corpus"})
        # wandb names a folder after the id.
        and bool(re.fullmatch(r"[\w-]*", str(record.get("wandb_id", ""))))
    )


def _commit() -> str | None:
    """The commit of a checkout or of an install from a git URL. A plain wheel has none."""
    root = Path(__file__).parents[2]
    try:
        if (root / ".git").exists():
            describe = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.run(
                describe, cwd=root, capture_output=True, text=True, check=True
            ).stdout.strip()
        origin = json.loads(metadata.distribution("hydralm").read_text("direct_url.json") or "{}")
    except (OSError, subprocess.CalledProcessError, metadata.PackageNotFoundError):
        return None
    return origin.get("vcs_info", {}).get("commit_id")
