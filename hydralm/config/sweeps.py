"""The jobs of a Hydra multirun, listed without starting it."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from hydralm.common.console import console
from hydralm.common.settings import SettingError
from hydralm.config.overrides import (
    check_before_loading,
    check_overrides,
    checked,
    composed,
    overridden_keys,
    parse_overrides,
    resolved,
    searching,
    to_run_config,
)
from hydralm.config.quoting import quoted
from hydralm.config.schema import RunConfig

# Beside -m, these may make a command a sweep.
SWEEPING = ("hydra.mode=MULTIRUN", "experiment=")


class Grid(NamedTuple):
    fixed: list[str]  # the overrides that all jobs share
    arms: list[list[list[str]]]  # each job's own, with the jobs that differ only in their seed together


class Arm(NamedTuple):
    """Jobs that differ only in their seed."""

    overrides: list[str]  # those that set it apart
    jobs: int
    overridden: set[str]
    config: RunConfig | SettingError
    reference: RunConfig | None  # for `match`


def as_typed(overrides: Any) -> list[str]:
    """Reading Hydra's list item by item would resolve any ${...} in it."""
    return cast(list[str], OmegaConf.to_container(overrides))


def without(lines: Sequence[str], keys: Collection[str]) -> list[str]:
    overrides = zip(lines, parse_overrides(lines), strict=True)
    return [line for line, override in overrides if override.key_or_group not in keys]


def swept_keys(lines: Sequence[str]) -> set[str]:
    return {override.key_or_group for override in parse_overrides(lines) if override.is_sweep_override()}


def has_grid(hydra: DictConfig) -> bool:
    """Other sweepers choose their jobs as they go."""
    return hydra.sweeper._target_.endswith(f".{BasicSweeper.__name__}")


def grid_of(hydra: DictConfig, lines: Sequence[str]) -> Grid:
    """From the `hydra` section of a config, which holds an experiment's lists, and the user's overrides."""
    listed = [f"{key}={values}" for key, values in (hydra.sweeper.params or {}).items()]
    fixed = without(lines, swept_keys(lines) | {each.key_or_group for each in parse_overrides(listed)})
    parser = OverridesParser.create(GlobalHydra.instance().config_loader())
    try:
        overrides = parser.parse_overrides([*listed, *(line for line in lines if line not in fixed)])
        (jobs,) = BasicSweeper.split_arguments(overrides, max_batch_size=None)
    except HydraException as error:
        raise SettingError(str(error).splitlines()[0]) from None
    if not jobs:
        raise SettingError("The sweep has no jobs, since one of its lists of values is empty.")
    arms: dict[tuple[str, ...], list[list[str]]] = {}
    for own in jobs:
        arms.setdefault(tuple(line for line in own if not line.startswith("seed=")), []).append(own)
    return Grid(fixed, list(arms.values()))


def match_reference(
    settings: DictConfig, fixed: Sequence[str], name: str | None = "config"
) -> RunConfig | None:
    """The config whose cost `match` aims for: that of the sweep without the swept settings."""
    if settings.match.by in ("none", "time") or settings.match.target is not None:
        return None
    return to_run_config(resolved(composed(fixed, name)))


def require_a_sound_arm(grid: Grid, name: str = "config") -> None:
    """A sweep goes on past a job with bad settings, but does not start if all have them."""
    causes = set()
    for own, *_ in grid.arms:
        lines = [*grid.fixed, *own]
        try:
            check_before_loading(composed(lines, name), lines)
            return
        except SettingError as error:
            if str(error) not in causes:  # at once, since Hydra is slow to compose all the arms
                console.print(f"error: {error}")
            causes.add(str(error))
    raise SettingError("No arm of the sweep can run with these settings.")


def load_run_or_sweep(
    arguments: Sequence[str], config_dir: Path | None, *, multirun: bool
) -> RunConfig | list[Arm]:
    """What `hydralm train` would make of these overrides: one run, or the arms of a sweep."""
    lines = list(map(quoted, arguments))
    check_overrides(lines, config_dir, sweeping=multirun or any(line.startswith(SWEEPING) for line in lines))
    with searching(config_dir):
        settings = composed(without(lines, swept_keys(lines)), with_hydra=True)
        with open_dict(settings):
            hydra = settings.pop("hydra")
        if not (multirun or hydra.mode == RunMode.MULTIRUN or swept_keys(lines)):
            return checked(settings, lines)
        if not has_grid(hydra):
            raise SettingError(
                f"{hydra.sweeper._target_} chooses its jobs as it goes, so they cannot be listed."
            )
        grid = grid_of(hydra, lines)
        require_a_sound_arm(grid)
        return [_load_arm(jobs, grid.fixed) for jobs in grid.arms]


def _load_arm(jobs: list[list[str]], fixed: list[str]) -> Arm:
    lines = [*fixed, *jobs[0]]
    described = without(jobs[0], ("seed",)), len(jobs), overridden_keys(lines)
    try:
        settings = composed(lines)
        return Arm(*described, checked(settings, lines), match_reference(settings, fixed))
    except SettingError as error:
        return Arm(*described, error, None)
