"""Create a throughput workspace in a wandb project."""

import argparse
import json
from collections.abc import Sequence

from hydralm.config.schema import LoggerConfig


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("hydralm dashboard", description=__doc__)
    parser.add_argument("--project", help=f"default: wandb's own setting, else {LoggerConfig.project}")
    parser.add_argument(
        "--entity", help="a user or a team (default: wandb's own setting, else your account's)"
    )
    parser.add_argument("--group", help="show only this sweep's runs; a sweep's group is its folder's name")
    parser.add_argument("--name", default="Throughput", help="default: %(default)s")
    parser.add_argument("--print", action="store_true", help="print the definition as JSON, with no server")
    options = parser.parse_args(arguments)

    from hydralm.experiments.dashboard import create, definition

    dashboard = definition(options.name, options.project, options.entity, options.group)
    print(json.dumps(dashboard, indent=2) if options.print else create(dashboard))
