"""`hydralm train [KEY=VALUE ...]`, and with `-m` a sweep."""

import sys
from collections.abc import Sequence

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from hydralm.common.process import exit_on_user_error
from hydralm.config.overrides import (
    CONFIG_PACKAGE,
    check_overrides,
    from_hydra,
    overridden_keys,
    parse_overrides,
)
from hydralm.config.quoting import quoted
from hydralm.experiments.sweep import run_job
from hydralm.experiments.worker import JobSpec

SWEEP_FLAGS = ("-m", "--multirun", "hydra.mode=MULTIRUN", "experiment=")
OWN_CONFIG_FLAGS = ("-cd", "--config-dir", "-cp", "--config-path", "hydra.searchpath")


def main(arguments: Sequence[str]) -> None:
    arguments = [argument if argument.startswith("-") else quoted(argument) for argument in arguments]
    overrides = [argument for argument in arguments if "=" in argument and not argument.startswith("-")]
    check_overrides(
        overrides,
        sweeping=any(argument.startswith(SWEEP_FLAGS) for argument in arguments),
        own_presets=any(argument.startswith(OWN_CONFIG_FLAGS) for argument in arguments),
    )
    swept = {override.key_or_group for override in parse_overrides(overrides) if override.is_sweep_override()}

    def job(settings: DictConfig) -> None:
        with exit_on_user_error():
            if HydraConfig.get().mode == RunMode.MULTIRUN:
                run_job(settings, swept)
            else:
                _run_alone(settings)

    sys.argv = ["hydralm train", *arguments]
    hydra.main(f"pkg://{CONFIG_PACKAGE}", "config", version_base="1.3")(job)()


def _run_alone(settings: DictConfig) -> None:
    overrides = HydraConfig.get().overrides.task
    summary = JobSpec(from_hydra(settings, overrides), overridden_keys(overrides)).train()
    if summary["status"] == "interrupted":
        sys.exit(128 + summary["signal"])
    if summary["status"] == "diverged":
        sys.exit(1)
