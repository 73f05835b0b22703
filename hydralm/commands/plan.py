"""Estimate the size, memory and time of the run or sweep that `train` would make of these overrides."""

import argparse
import math
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from hydralm.commands.arguments import new_parser, parse
from hydralm.common.cards import CARDS
from hydralm.common.console import output
from hydralm.common.files import to_json

if TYPE_CHECKING:
    from hydralm.config.schema import RunConfig

NETWORK_GB_PER_S = 50.0  # a card of 400 Gbit/s for each GPU


def main(arguments: Sequence[str]) -> None:
    parser = new_parser("plan", __doc__)
    add = parser.add_argument
    add("--gpu", type=str.lower, choices=CARDS, help="default: this machine's if it is listed, or else h100")
    add("--ranks", type=int, default=1, metavar="N", help="how many GPUs (default: 1)")
    add("--node-size", type=int, default=8, metavar="N", help="the GPUs of a node (default: 8)")
    add("--link", type=float, metavar="GB/S", help="bandwidth between ranks (default: the card's)")
    add("--network", type=float, metavar="GB/S", help="that of a rank between nodes (default: --link, or 50)")
    add("--multirun", "-m", action="store_true", help="price every combination of the listed values")
    add("--json", action="store_true", help="print one JSON object")
    options = parse(parser, arguments)
    for name in ("ranks", "node_size", "link", "network"):
        if (value := getattr(options, name)) is not None and not 0 < value < math.inf:
            parser.error(f"--{name.replace('_', '-')} must be greater than 0, not {value}")

    from hydralm.config.overrides import overridden_keys
    from hydralm.config.sweeps import load_run_or_sweep

    asked = load_run_or_sweep(options.overrides, options.config_dir, multirun=options.multirun)

    from hydralm.experiments.preview import as_trained
    from hydralm.experiments.pricing import describe_sweep, price_sweep
    from hydralm.planning.display import describe

    if isinstance(asked, list):
        plan = price_sweep(asked, _estimator(options))
    else:
        plan = _estimator(options)(as_trained(asked, overridden_keys(options.overrides)))
    if options.json:
        sys.stdout.write(to_json(plan, indent=2))
    else:
        output.print(describe_sweep(plan) if isinstance(asked, list) else describe(plan))


def _estimator(options: argparse.Namespace) -> Callable[["RunConfig"], dict[str, Any]]:
    import torch

    from hydralm.planning.estimate import estimate
    from hydralm.planning.traffic import Links

    local = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    gpu = options.gpu or next((name for name, card in CARDS.items() if card.driver_name == local), "h100")
    link, network = (
        options.link or CARDS[gpu].link_gb_per_s,
        options.network or options.link or NETWORK_GB_PER_S,
    )
    return lambda config: estimate(config, gpu, options.ranks, Links(options.node_size, link, network))
