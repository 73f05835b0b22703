"""What a Hydra multirun does with each job, and at its start and end."""

import sys
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from hydra import compose
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, ListConfig, OmegaConf

from hydralm.common.console import console
from hydralm.common.errors import UserError
from hydralm.common.locks import Lock, file_lock
from hydralm.common.process import exit_on_user_error
from hydralm.common.settings import SettingError
from hydralm.common.version import __version__
from hydralm.config.overrides import (
    flatten,
    from_hydra,
    is_overridden,
    overridden_keys,
    parse_overrides,
    resolved,
    to_run_config,
)
from hydralm.config.schema import RUNS_CODE, RunConfig, with_changes
from hydralm.experiments.group import SweepGroup, leads
from hydralm.experiments.jobs import BOOKKEEPING, JOB_FILE, Job, digest, jobs_in
from hydralm.experiments.worker import JobSpec, run_apart

# More seeds, a wider grid of learning rates or more processes add to a sweep, and do not start another.
EXTENDING = ("seed", "optim.lr", "train.take_turns")
# A preset is known by its name, since its values may improve.
PRESET_NAMES = {"model": "model.name", "optim": "optim.name", "data": "data.kind"}


def sweep_dir(run_dir: object, experiment: str | None, overrides: ListConfig) -> str:
    """Without `run_dir` the folder follows from the command, so that the same command finds it again."""
    if run_dir is not None:
        return str(Path(str(run_dir)).expanduser())
    name, lines = experiment or "sweep", _without(_lines(overrides), ("experiment", *EXTENDING))
    return f"runs/{name}-{digest(sorted(lines))}" if lines else f"runs/{name}"


# Hydra hands the cached value on to each job, whose own overrides would give another.
OmegaConf.register_new_resolver("sweep_dir", sweep_dir, use_cache=True, replace=True)


def run_job(settings: DictConfig, swept_by_user: Collection[str]) -> None:
    """Run the current Hydra job, unless it is done or another process has it. A failure is only recorded."""
    hydra = HydraConfig.get()
    overrides = _lines(hydra.overrides.task)
    swept = {*swept_by_user, *(key.lstrip("+") for key in hydra.sweeper.get("params") or ())}
    fixed = _without(overrides, swept)
    own = [line for line in overrides if line not in fixed]
    reference = None
    if settings.match.by not in ("none", "time") and settings.match.target is None:
        reference = to_run_config(
            resolved(compose(hydra.job.config_name, [*_lines(hydra.overrides.hydra), *fixed]))
        )

    spec: JobSpec | SettingError
    try:
        spec = JobSpec(from_hydra(settings, overrides), overridden_keys(overrides), reference)
        asked = _settings(spec.config)
    except SettingError as error:
        spec, asked = error, _settings(OmegaConf.to_container(settings))
    if reference is not None:
        asked["match.reference"] = digest(_unusual(flatten(reference.model, "model.")))
    sweep = Path(hydra.runtime.output_dir)
    job = Job.find(sweep, _unusual(asked), own)
    if isinstance(spec, JobSpec) and not job.path.exists():
        job, spec = _from_earlier_release(sweep, own, spec) or (job, spec)

    group = SweepGroup(hydra.job.num)
    console.quiet = not group.leads
    title = f"job {hydra.job.num + 1}: {' '.join(own)}"
    with ExitStack() as locks:
        skip_reason = group.from_leader("skip_reason", _claim(job, locks) if group.leads else None)
        console.print(f"{title} is skipped: {skip_reason}." if skip_reason else f"\n{title}")
        if not skip_reason:
            if group.leads:
                job.describe(hydra.job.num, own, asked)
                job.summary.unlink(missing_ok=True)
            _attempt(job, spec, group)
        group.finish()


def _from_earlier_release(sweep: Path, own: list[str], spec: JobSpec) -> tuple[Job, JobSpec] | None:
    """The job that the same command made under other presets, with the settings that it asked for then."""
    asked = _settings(spec.config)
    given = [key for key in asked if is_overridden(key, spec.overridden)]
    presets = [key for group, key in PRESET_NAMES.items() if group in spec.overridden]
    for job in jobs_in(sweep):
        stored = job.read_description()
        if stored is None or stored.get("version") == __version__ or stored["overrides"] != own:
            continue
        settings = stored["settings"]
        if all(key in settings and settings[key] == asked[key] for key in (*given, *presets)):
            kept = {key: value for key, value in settings.items() if key in asked}
            current = {key: spec.config.get(key) for key in (*BOOKKEEPING, *RUNS_CODE)}
            config = to_run_config(_nested(kept | current))
            return job, replace(spec, config=config)
    return None


def _nested(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `flatten`. OmegaConf would read a stored ${...} as an interpolation."""
    nested: dict[str, Any] = {}
    for key, value in settings.items():
        *sections, name = key.split(".")
        place = nested
        for section in sections:
            place = place.setdefault(section, {})
        place[name] = value
    return nested


def _claim(job: Job, locks: ExitStack) -> str | None:
    """Take the job for as long as `locks` is open, or say why not."""
    job.path.mkdir(exist_ok=True)
    # Where there are no locks, the job's trainer gives the warning.
    if locks.enter_context(file_lock(job.path / ".job.lock")) is Lock.BUSY:
        return "another process is running it"
    return f"it has {job.read_summary()['status']} with these settings" if job.finished else None


def _attempt(job: Job, spec: JobSpec | SettingError, group: SweepGroup) -> None:
    sweep = job.path.parent
    try:
        if isinstance(spec, SettingError):
            raise spec
        place = {"run_dir": str(job.path), "logger.group": spec.config.logger.group or sweep.name}
        spec = replace(spec, config=with_changes(spec.config, place))
        spec.check()
    except SettingError as error:
        console.print(f"error: {error}")
        if group.leads:
            job.record_end("failed", str(error))
        return
    if (stop_signal := run_apart(job, spec, group)) is not None:
        console.print(f"The sweep in {sweep} is stopped. The same command resumes it.")
        sys.exit(128 + stop_signal)


def _lines(overrides: Any) -> list[str]:
    """As they were typed: reading Hydra's list item by item would resolve any ${...} in them."""
    return cast(list[str], OmegaConf.to_container(overrides))


def _without(lines: list[str], keys: Collection[str]) -> list[str]:
    overrides = zip(lines, parse_overrides(lines), strict=True)
    return [line for line, override in overrides if override.key_or_group not in keys]


def _settings(config: object) -> dict[str, Any]:
    return {key: value for key, value in flatten(config).items() if key not in BOOKKEEPING}


def _unusual(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are not at their defaults, so that a release that adds a setting still finds the job."""
    defaults = flatten(RunConfig())
    return {key: value for key, value in settings.items() if key not in defaults or value != defaults[key]}


def _require_own(path: Path) -> None:
    """Hydra replaces this file. Ours names hydralm, or is empty while another process writes it."""
    if path.exists() and (content := path.read_bytes()) and b"hydralm" not in content:
        raise UserError(f"{path} is not from a hydralm sweep, and would be overwritten. Change run_dir.")


class Tally(Callback):
    """Ends a sweep with what became of its jobs, and exits with 1 if one of this launch's fell short."""

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        self._folder = Path(config.hydra.sweep.dir)
        self._ended_before = self._endings()
        with exit_on_user_error():  # Hydra would turn any other exception into a warning
            _require_own(self._folder / "multirun.yaml")
            if leads():
                console.print(f"The sweep is in {self._folder}.")

    def on_multirun_end(self, config: DictConfig, **_: Any) -> None:
        if leads():
            with exit_on_user_error():
                self._report()

    def _report(self) -> None:
        jobs = [job for job in jobs_in(self._folder) if (job.path / JOB_FILE).exists()]
        summaries = {job.path: job.read_summary() for job in jobs}
        counts = Counter(summary["status"] for summary in summaries.values())
        console.print(
            f"\n{self._folder}: " + ", ".join(f"{n} {status}" for status, n in counts.items()) + "."
        )
        ended_now = sorted(path for path, _ in self._endings() - self._ended_before)
        broken = [path for path in ended_now if path in summaries and summaries[path]["status"] != "finished"]
        for path in broken:
            summary = summaries[path]
            console.print(f"  {path.name}: {summary.get('error') or summary['status']}")
        console.print(f"To compare the arms: hydralm report {self._folder}")
        # A grid of learning rates is meant to reach those that diverge.
        if any(summaries[path]["status"] != "diverged" for path in broken):
            sys.exit(1)

    def _endings(self) -> set[tuple[Path, int]]:
        return {(path.parent, path.stat().st_mtime_ns) for path in self._folder.glob("*/summary.json")}
