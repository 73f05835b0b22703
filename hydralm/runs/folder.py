"""A run folder and the files in it."""

import fcntl
import itertools
import json
import re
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

from hydralm.common.errors import UserError
from hydralm.common.files import require_known_format, to_json, write_atomically
from hydralm.common.version import __version__
from hydralm.config.overrides import to_run_config
from hydralm.config.schema import RunConfig

FORMAT_VERSION = 1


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
        stem = time.strftime("%Y%m%d-%H%M%S-") + re.sub(r"[^\w.-]", "_", name)  # the name may be a stored one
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
        """Hold the folder against other processes. The system lets go if this one is killed."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"run_dir={self.path} is a file. Name a folder.")
        self._require_nothing_foreign()
        taken = UserError(f"Another process is training in {self.path}. Stop it, or change run_dir.")
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / ".lock").open("w") as lock:
            try:
                # Unlike flock, this lock is not inherited by forked workers that might outlive us.
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                raise taken from None
            if must_be_new and self.started:
                raise taken
            yield

    @property
    def started(self) -> bool:
        return self._record.exists()

    @property
    def finished(self) -> bool:
        with suppress(OSError, ValueError):
            return json.loads(self.summary.read_text(encoding="utf-8")).get("status") == "finished"
        return False

    def _require_nothing_foreign(self) -> None:
        """A folder that is not a run may hold files under the names that a run writes."""
        if not self.started:
            for path in (
                self._config,
                self.metrics,
                self.summary,
                self.checkpoints,
                self.path / "tokenizer.json",
            ):
                if path.exists():
                    raise UserError(
                        f"{self.path} is not a hydralm run, and its {path.name} would be overwritten. "
                        "Change run_dir."
                    )

    def write(self, config: RunConfig, record: Mapping[str, Any]) -> None:
        """Store the resolved config, and in run.json what else a later launch must know."""
        versions = {"version": __version__, "commit": _commit(), "torch": str(torch.__version__)}
        write_atomically(
            self._record, to_json({**record, "format_version": FORMAT_VERSION, **versions}, indent=2)
        )
        write_atomically(self._config, yaml.safe_dump(asdict(config), sort_keys=False, allow_unicode=True))

    def read_record(self) -> dict[str, Any]:
        try:
            record = json.loads(self._record.read_text(encoding="utf-8"))
            require_known_format(self._record, record["format_version"], FORMAT_VERSION)
        except (FileNotFoundError, NotADirectoryError):
            raise UserError(f"{self.path} is not a hydralm run: it has no run.json.") from None
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{self._record} is damaged: {error!r}.") from None
        return record

    def read_config(self) -> RunConfig:
        self.read_record()
        try:
            return to_run_config(dict(yaml.safe_load(self._config.read_bytes())))
        except (OSError, TypeError, ValueError, yaml.YAMLError) as error:
            raise UserError(f"{self._config} cannot be read: {error}") from None

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        write_atomically(self.summary, to_json(summary, indent=2))

    def read_metrics(self) -> list[dict[str, Any]]:
        """Every whole line: a crash may have cut the last one short."""
        lines = self.metrics.read_text(encoding="utf-8").split("\n")[:-1] if self.metrics.exists() else []
        return [json.loads(line) for line in lines if line.startswith("{") and line.endswith("}")]

    def rewind_metrics(self, step: int) -> None:
        """Drop the steps after `step`, which are about to be run again."""
        kept = [record for record in self.read_metrics() if record["step"] <= step]
        write_atomically(self.metrics, "".join(map(to_json, kept)))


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
