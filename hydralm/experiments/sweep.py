"""What a Hydra multirun does with each job."""

import sys
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from hydralm.common.console import console
from hydralm.common.files import digest
from hydralm.common.locks import Lock, file_lock
from hydralm.common.settings import SettingError
from hydralm.common.version import __version__
from hydralm.config.overrides import (
    flatten,
    from_hydra,
    is_overridden,
    overridden_keys,
    to_run_config,
)
from hydralm.config.schema import RUNS_CODE, RunConfig, with_changes
from hydralm.config.sweeps import as_typed, match_reference, without
from hydralm.experiments.group import SweepGroup
from hydralm.experiments.jobs import BOOKKEEPING, Job, jobs_in
from hydralm.experiments.tally import Tally as Tally  # copies of release 0.1's config.yaml name it here
from hydralm.experiments.worker import JobSpec, run_apart

# A preset is known by its name, since its values may improve.
PRESET_NAMES = {"model": "model.name", "optim": "optim.name", "data": "data.kind"}


def run_job(settings: DictConfig, swept_by_user: Collection[str]) -> None:
    """Run the current Hydra job, unless it is done or another process has it. A failure is only recorded."""
    hydra = HydraConfig.get()
    overrides = as_typed(hydra.overrides.task)
    swept = {*swept_by_user, *(key.lstrip("+") for key in hydra.sweeper.get("params") or ())}
    fixed = without(overrides, swept)
    own = [line for line in overrides if line not in fixed]
    reference = match_reference(settings, [*as_typed(hydra.overrides.hydra), *fixed], hydra.job.config_name)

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


def _settings(config: object) -> dict[str, Any]:
    return {key: value for key, value in flatten(config).items() if key not in BOOKKEEPING}


def _unusual(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are not at their defaults, so that a release that adds a setting still finds the job."""
    defaults = flatten(RunConfig())
    return {key: value for key, value in settings.items() if key not in defaults or value != defaults[key]}
