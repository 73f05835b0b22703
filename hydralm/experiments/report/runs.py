"""What a report needs of each run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hydralm.common.errors import UserError
from hydralm.config.overrides import flatten
from hydralm.config.schema import RunConfig
from hydralm.experiments.jobs import BOOKKEEPING, Job, jobs_in

CURVES = ("tokens", "step_time", "loss", "val_loss")


@dataclass(eq=False)
class Run:
    name: str  # its path inside the reported folder
    number: int  # its place in the sweep
    settings: dict[str, Any]  # those that tell arms apart
    resolved: dict[str, Any]  # all that it ran with; empty if it never started
    record: dict[str, Any]  # run.json
    summary: dict[str, Any]  # summary.json, with dotted keys
    curves: dict[str, np.ndarray]  # a value for each step; NaN where there is none

    @property
    def seed(self) -> int:
        return self.settings["seed"]

    @property
    def lr(self) -> float | None:
        """None if the run failed before it had one."""
        lr = self.resolved.get("optim.lr", self.settings["optim.lr"])
        return lr if isinstance(lr, float | int) else None

    @property
    def status(self) -> str:
        return self.summary["status"]

    @property
    def finished(self) -> bool:
        return self.status == "finished"


def read_runs(folder: Path) -> list[Run]:
    jobs = jobs_in(folder)
    if not jobs:
        problem = "holds no runs" if folder.is_dir() else "is not a folder"
        raise UserError(f"{folder} {problem}. Name the folder of a sweep, or one with run folders in it.")
    descriptions = [job.read_description() or {} for job in jobs]
    runs = [_read(job, folder, description) for job, description in zip(jobs, descriptions, strict=True)]
    if not all(descriptions):
        # A lone run keeps only its resolved settings, which must not be compared with unresolved ones.
        for run in runs:
            run.settings = run.resolved or run.settings
    return sorted(runs, key=lambda run: run.number)


def _read(job: Job, folder: Path, description: dict[str, Any]) -> Run:
    resolved = _complete(flatten(job.read_resolved())) if job.started else {}
    summary = flatten(job.read_summary())
    if summary["status"] == "finished" and summary.get("val_loss") is None:
        summary |= {"status": "failed", "error": "Its validation loss is not finite."}
    steps = job.read_metrics()
    if steps:
        summary["first_step_time"] = steps[0]["step_time"]
    return Run(
        name=str(job.path.relative_to(folder)),
        number=description.get("number", 0),
        settings=_complete(description.get("settings", {})),
        resolved=resolved,
        record=job.read_record() if job.started else {},
        summary=summary,
        curves={key: np.array([step.get(key) for step in steps], float) for key in CURVES},
    )


def _complete(settings: dict[str, Any]) -> dict[str, Any]:
    """With the settings that later releases have added, and without those that tell no arms apart."""
    return {key: value for key, value in (flatten(RunConfig()) | settings).items() if key not in BOOKKEEPING}
