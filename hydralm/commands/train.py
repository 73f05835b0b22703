"""`hydralm train [KEY=VALUE ...]`, and with `-m` a sweep."""

import sys
from collections.abc import Sequence

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from hydralm.cli import exit_on_user_error
from hydralm.config.overrides import CONFIG_PACKAGE, check_overrides, from_hydra, typed_keys

SWEEP_FLAGS = {"-m", "--multirun", "hydra.mode=MULTIRUN"}
OWN_CONFIG_FLAGS = ("-cd", "--config-dir", "-cp", "--config-path", "hydra.searchpath")


def main(arguments: Sequence[str]) -> None:
    check_overrides(
        [argument for argument in arguments if "=" in argument and not argument.startswith("-")],
        sweeping=bool(SWEEP_FLAGS & set(arguments)),
        own_presets=any(argument.startswith(OWN_CONFIG_FLAGS) for argument in arguments),
    )
    sys.argv = ["hydralm train", *arguments]
    hydra.main(f"pkg://{CONFIG_PACKAGE}", "config", version_base="1.3")(_job)()


def _job(settings: DictConfig) -> None:
    with exit_on_user_error():
        job = HydraConfig.get()
        config = from_hydra(settings, job.overrides.task)
        if job.mode == RunMode.MULTIRUN:
            config.run_dir = job.runtime.output_dir
        from hydralm.training.launch import train  # Megatron takes seconds to import: mistakes come first

        summary = train(config, typed_keys(job.overrides.task))
    if summary["status"] == "interrupted":
        sys.exit(128 + summary["signal"])
