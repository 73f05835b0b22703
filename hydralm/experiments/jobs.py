"""A job's folder: a run folder that is found by its settings, and that records even a failure to start."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hydralm.common.errors import UserError
from hydralm.common.files import digest, require_known_format, to_json, write_atomically
from hydralm.common.version import __version__
from hydralm.runs.folder import COMPLETE, RunFolder

FORMAT_VERSION = 1
JOB_FILE = "job.json"
MAX_LABEL = 80
# These say where things are kept or when they run, and so do not make one job differ from another.
BOOKKEEPING = (
    "run_dir",
    "data.cache_dir",
    "logger.project",
    "logger.entity",
    "logger.group",
    "train.take_turns",
)


class Job(RunFolder):
    @classmethod
    def find(cls, sweep: Path, identity: object, overrides: Sequence[str]) -> "Job":
        """The folder with this identity. A new one is labelled with `overrides`, for people to read."""
        suffix = f"_{digest(identity)}"
        return cls(min(sweep.glob(f"*{suffix}"), default=sweep / (_label(overrides) + suffix)))

    def describe(self, number: int, overrides: Sequence[str], settings: Mapping[str, Any]) -> None:
        """`settings` are as they were asked for: before matching, and before the device's defaults."""
        record = {
            "version": __version__,
            "number": number,
            "overrides": list(overrides),
            "settings": dict(settings),
        }
        if self.read_description() is None:
            write_atomically(self.path / JOB_FILE, to_json({"format_version": FORMAT_VERSION, **record}, 2))

    def read_description(self) -> dict[str, Any] | None:
        """None for a run that no sweep started."""
        description = _read_object(self.path / JOB_FILE, "format_version", "overrides", "settings")
        if description is not None:
            require_known_format(self.path / JOB_FILE, description["format_version"], FORMAT_VERSION)
        return description

    def read_summary(self) -> dict[str, Any]:
        """The status is `unfinished` while a job runs, and after its whole sweep was killed."""
        return _read_object(self.summary, "status") or {"status": "unfinished"}

    @property
    def finished(self) -> bool:
        return self.read_summary()["status"] in COMPLETE

    def record_end(self, status: str, error: str | None = None) -> None:
        """For a job whose trainer never started, or was killed. The trainer's own summary says more."""
        if not self.summary.exists():
            self.write_summary({"status": status} | ({"error": error} if error else {}))


def jobs_in(folder: Path) -> list[Job]:
    """Every job or run in `folder`, at any depth."""
    paths = {file.parent for name in (JOB_FILE, "run.json") for file in folder.rglob(name)}
    return [Job(path) for path in sorted(paths)]


def _read_object(path: Path, *keys: str) -> dict[str, Any] | None:
    try:
        content = dict(json.loads(path.read_text(encoding="utf-8")))
        if missing := [key for key in keys if key not in content]:
            raise ValueError(f"it lacks the key {missing[0]}")
        return content
    except FileNotFoundError:
        return None
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged: {error}. Delete it, and run the sweep again.") from None


def _label(overrides: Sequence[str]) -> str:
    """Safe in a shell and in a Hydra value. Attention's `*` becomes A."""
    parts = []
    for override in overrides:
        key, _, value = override.partition("=")
        words = re.findall(r"[A-Za-z0-9.]+", f"{key.rpartition('.')[2]} {value.replace('*', 'A')}")
        parts.append("-".join(words))
    return "_".join(parts)[:MAX_LABEL] or "job"
