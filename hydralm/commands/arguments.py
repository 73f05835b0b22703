"""The arguments that several commands share."""

import argparse
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from hydralm.common.settings import SettingError

if TYPE_CHECKING:
    from hydralm.config.schema import RunConfig

MODEL_KEYS = ("device", "kernels", "plugins")
CORPUS_KEYS = ("data", "eval.tokens", "eval.sampling")


def new_parser(command: str, description: str | None, *, takes_run: bool = False) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"hydralm {command}", description=description)
    if takes_run:
        parser.add_argument("run", metavar="RUN", help="the folder of a run, a checkpoint or an export")
    add_config_dir(parser)
    return parser


def add_config_dir(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config-dir", "-cd", type=Path, metavar="DIR", help="a folder of your own presets")


def parse(
    parser: argparse.ArgumentParser, arguments: Sequence[str], keys: Collection[str] = ()
) -> argparse.Namespace:
    """The options, with `overrides`. If `keys` are given, only they and the keys under them may be set."""
    allowed = ", ".join(keys)
    parser.add_argument(
        "overrides", nargs="*", metavar="KEY=VALUE", help=f"as for train: {allowed or 'any setting'}"
    )
    options = parser.parse_intermixed_args(arguments)
    if keys:
        from hydralm.config.overrides import overridden_keys

        for override in options.overrides:
            if "=" not in override:
                parser.error(f"{override!r} is neither an option nor KEY=VALUE")
        for key in sorted(overridden_keys(options.overrides)):
            if key not in keys and key.partition(".")[0] not in keys:
                raise SettingError(f"{key} has no effect on `{parser.prog}`, which takes: {allowed}.")
    return options


def config_of(options: argparse.Namespace) -> "RunConfig":
    """Call it after the command's other checks: once the settings have passed, it may import PyTorch."""
    from hydralm.config.overrides import load_config

    return load_config(options.overrides, options.config_dir)
