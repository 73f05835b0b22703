"""What a report needs of each run."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hydralm.common.errors import UserError
from hydralm.config.defaults import with_defaults
from hydralm.config.overrides import flatten
from hydralm.config.schema import RunConfig, with_changes
from hydralm.experiments.jobs import BOOKKEEPING, Job, jobs_in
from hydralm.runs.branch import Fork
from hydralm.runs.divergence import divergence

CURVES = ("step", "tokens", "step_time", "loss", "val_loss", "val_bits_per_byte")
SCORES = ("val_", "tasks/")  # how the other curves' keys begin
# These do not change what a run learns, so they tell arms apart only if they were swept.
INCIDENTAL = (
    "logger.",
    "checkpoint.",
    "data.validation.",
    "eval.every",
    "eval.sample",
    "eval.tasks",
    "eval.include_path",
    "train.memory_cap_gib",
)


@dataclass(eq=False)
class Run:
    name: str  # its path inside the reported folder
    summary: dict[str, Any]  # summary.json, with dotted keys
    number: int = 0  # its place in the sweep
    swept: dict[str, str] = field(default_factory=dict)  # the sweep's overrides, as they were typed
    settings: dict[str, Any] = field(default_factory=dict)  # those that tell arms apart
    has_defaults: bool = False  # whether `settings` are after matching and defaults, or as asked for
    resolved: dict[str, Any] = field(default_factory=dict)  # all that it ran with; empty if it never started
    record: dict[str, Any] = field(default_factory=dict)  # run.json
    curves: dict[str, np.ndarray] = field(default_factory=dict)  # a value per logged step, or NaN
    damaged_lines: int = 0  # of metrics.jsonl
    fork: Fork = field(default_factory=Fork)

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

    @property
    def time_budget(self) -> float | None:
        """`train.seconds`, which config.yaml has turned into steps."""
        return self.record.get("seconds")

    @property
    def device_seconds(self) -> np.ndarray:
        """The time in training steps up to each logged step, summed over the ranks, with a trunk's."""
        steps, times = self.curves["step"], self.curves["step_time"]
        if not len(steps):
            return times
        pace = np.median(times)
        if self.time_budget:  # it compiled in a trial step. A step whose line is lost counts as a median one
            seconds = np.cumsum(times) + pace * (steps - np.arange(1, len(steps) + 1))
        else:  # the steps' sum would charge the run that found the compiler's caches cold
            seconds = pace * (steps - self.fork.step)
        return self.fork.device_seconds + seconds * self.summary.get("ranks", 1)


def read_runs(folder: Path) -> list[Run]:
    """A run that cannot be read has the status `damaged`, and no settings."""
    jobs = jobs_in(folder)
    if not jobs:
        problem = "holds no runs" if folder.is_dir() else "is not a folder"
        raise UserError(f"{folder} {problem}. Name the folder of a sweep, or one with run folders in it.")
    runs = list(_read_each(jobs, folder))
    readable = [run for run in runs if run.settings]
    if not readable:
        raise UserError(f"No run in {folder} can be read. {runs[0].summary['error']}")
    if any(run.has_defaults for run in readable):
        # A lone run keeps only its resolved settings, which must not be compared with unresolved ones.
        for run in readable:
            run.settings, run.has_defaults = (run.resolved or run.settings) | run.fork.asked, True
        _restore_time_budgets([run for run in readable if run.time_budget])
    swept = {key for run in readable for key in run.swept}
    for run in readable:
        run.settings = {
            key: value
            for key, value in run.settings.items()
            if not key.startswith(INCIDENTAL) or swept & {key, key.partition(".")[0]}
        }
    return sorted(runs, key=lambda run: run.number)


def _read_each(jobs: list[Job], folder: Path) -> Iterator[Run]:
    for job in jobs:
        name = str(job.path.relative_to(folder))
        try:
            yield _read(job, name)
        except (UserError, OSError) as error:
            yield Run(name, {"status": "damaged", "error": str(error)})
        except KeyError as error:
            yield Run(name, {"status": "damaged", "error": f"A file in {job.path} lacks the key {error}."})


def _read(job: Job, name: str) -> Run:
    description = job.read_description() or {}
    record = job.read_record() if job.started else {}
    resolved = flatten(job.read_resolved()) if job.started else {}
    if job.started and "train.steps" not in resolved:
        raise UserError(f"{job.path / 'config.yaml'} does not hold a run's settings.")
    steps, damaged_lines = _read_metrics(job.metrics)
    named_sets = sorted({key for step in steps for key in step if key.startswith(SCORES)} - set(CURVES))
    overrides = (line.lstrip("+").partition("=") for line in description.get("overrides", ()))
    run = Run(
        name,
        summary=flatten(job.read_summary()),
        number=description.get("number", 0),
        swept={key: value for key, _, value in overrides},
        settings=_complete(description.get("settings", {})),
        has_defaults=not description,
        resolved=resolved and _complete(resolved),
        record=record,
        curves={key: np.array([step.get(key) for step in steps], float) for key in (*CURVES, *named_sets)},
        damaged_lines=damaged_lines,
        fork=Fork.of(record),
    )
    if steps and steps[0]["step"] == 1:
        run.summary["first_step_time"] = steps[0]["step_time"]
    if run.finished:
        run.summary |= _divergence(run)
    return run


def _read_metrics(path: Path) -> tuple[list[dict[str, Any]], int]:
    """The steps, and how many lines are damaged. A last line without its end is still being written."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    steps = []
    for line in lines:
        try:
            step = json.loads(line.decode())
        except ValueError:
            continue
        if isinstance(step, dict) and step.keys() >= {"step", "step_time"}:
            steps.append(step)
    return steps, len(lines) - len(steps)


def _divergence(run: Run) -> dict[str, str]:
    """Version 0.1 called any run `finished` that reached its last step."""
    loss = run.summary.get("val_loss")
    if loss is None:
        return {"status": "failed", "error": "Its validation loss is not finite."}
    cause = divergence(loss, run.resolved["model.vocab_size"], run.curves["loss"][run.curves["step"] == 1])
    return {"status": "diverged", "error": cause} if cause else {}


def _restore_time_budgets(runs: list[Run]) -> None:
    """Seeds of one arm fit different numbers of steps into their time, and the default warm-up follows."""
    key = "optim.warmup_steps"
    chosen = {run.settings[key] for run in runs if run.settings[key] != _default_warmup(run)}
    for run in runs:
        warmup = run.settings[key] if run.settings[key] in chosen else None
        run.settings = run.settings | {"train.steps": None, "train.seconds": run.time_budget, key: warmup}


def _default_warmup(run: Run) -> int | None:
    config = with_changes(RunConfig(), {key: run.resolved[key] for key in ("train.steps", "optim.schedule")})
    return with_defaults(config, torch.device("cpu")).optim.warmup_steps


def _complete(settings: dict[str, Any]) -> dict[str, Any]:
    """With the settings that later releases have added, and without those that tell no arms apart."""
    return {key: value for key, value in (flatten(RunConfig()) | settings).items() if key not in BOOKKEEPING}
