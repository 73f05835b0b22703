"""Train a model, or resume a run. With -m, or with an experiment, it runs a sweep."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from hydralm.commands.arguments import add_config_dir
from hydralm.commands.manual import describe_settings
from hydralm.common.console import console, output
from hydralm.common.process import exit_on_user_error
from hydralm.common.version import __version__
from hydralm.config.presets import CONFIG_PACKAGE

if TYPE_CHECKING:
    from omegaconf import DictConfig

SEARCH_FLAGS = ("-cp", "--config-path", "hydra.searchpath")
# With these Hydra answers a question, and starts no run.
QUERY_FLAGS = ("-c", "--cfg", "-i", "--info", "--hydra-help", "--version")
COMPLETION_FLAGS = ("-sc", "--shell-completion")
USAGE = f"""usage: hydralm train [OPTION ...] [GROUP=PRESET ...] [KEY=VALUE ...]

{__doc__}

Options
  -h, --help             show this page
  -m, --multirun         run every combination of the listed values, as in seed=0,1
  -cd, --config-dir DIR  a folder of your own presets
  -c, --cfg job          print the value of every setting, and start no run
  -sc install=bash       print the script for tab completion. To turn it on:
                         eval "$(hydralm train -sc install=bash)"
  --hydra-help           show Hydra's other options
"""


def main(arguments: Sequence[str]) -> None:
    flags = {argument.partition("=")[0] for argument in arguments if argument.startswith("-")}
    if flags & {"-h", "--help"}:
        output.print(USAGE + describe_settings())
        return

    import hydra
    from hydra.core.hydra_config import HydraConfig
    from hydra.types import RunMode

    import hydralm.experiments.tally  # noqa: F401  (it registers a resolver that config.yaml calls)
    from hydralm.config.quoting import quoted
    from hydralm.config.sweeps import swept_keys

    arguments = [argument if argument.startswith("-") else quoted(argument) for argument in arguments]
    swept = set() if flags.intersection(COMPLETION_FLAGS) else swept_keys(_checked_overrides(arguments))
    if not flags.intersection(QUERY_FLAGS + COMPLETION_FLAGS) and os.environ.get("RANK", "0") == "0":
        console.print(f"Starting hydralm {__version__}.")

    def job(settings: "DictConfig") -> None:
        with exit_on_user_error():
            if HydraConfig.get().mode == RunMode.MULTIRUN:
                from hydralm.experiments.sweep import run_job

                run_job(settings, swept)
            else:
                _run_alone(settings, HydraConfig.get().overrides.task)

    # Hydra installs tab completion for the program that is named here.
    sys.argv = [sys.argv[0] if Path(sys.argv[0]).name == "train.py" else "hydralm", *arguments]
    hydra.main(f"pkg://{CONFIG_PACKAGE}", "config", version_base="1.3")(job)()


def _checked_overrides(arguments: Sequence[str]) -> list[str]:
    from hydralm.config.overrides import check_overrides
    from hydralm.config.sweeps import SWEEPING

    parser = argparse.ArgumentParser("hydralm train", add_help=False, allow_abbrev=False)
    add_config_dir(parser)
    parser.add_argument("-c")  # or it would pass for the start of -cd
    options, rest = parser.parse_known_args(arguments)
    overrides = [argument for argument in rest if "=" in argument and not argument.startswith("-")]
    check_overrides(
        overrides,
        options.config_dir,
        sweeping=any(argument.startswith(("-m", "--multirun", *SWEEPING)) for argument in rest),
        own_presets=any(argument.startswith(SEARCH_FLAGS) for argument in arguments),
    )
    return overrides


def _run_alone(settings: "DictConfig", overrides: Sequence[str]) -> None:
    from hydralm.config.overrides import check_before_loading, from_hydra, overridden_keys

    check_before_loading(settings, overrides)

    from hydralm.experiments.worker import JobSpec

    summary = JobSpec(from_hydra(settings, overrides), overridden_keys(overrides)).train()
    if summary["status"] == "interrupted":
        sys.exit(128 + summary["signal"])
    if summary["status"] == "diverged":
        sys.exit(1)
