"""Estimate the size, memory and speed of the run that `train` would make of these overrides. Needs no GPU."""

import argparse
import math
import sys
from collections.abc import Sequence

import torch

from hydralm.commands.arguments import parse
from hydralm.common.cards import CARDS
from hydralm.common.files import to_json

NETWORK_GB_PER_S = 50.0  # a card of 400 Gbit/s for each GPU


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="hydralm plan", description=__doc__)
    add = parser.add_argument
    add("--gpu", type=str.lower, choices=CARDS, help="default: this machine's if it is listed, or else h100")
    add("--ranks", type=int, default=1, metavar="N", help="how many GPUs (default: 1)")
    add("--node-size", type=int, default=8, metavar="N", help="the GPUs of a node (default: 8)")
    add("--link", type=float, metavar="GB/S", help="bandwidth between ranks (default: the card's)")
    add("--network", type=float, metavar="GB/S", help="that of a rank between nodes (default: --link, or 50)")
    options, config = parse(parser, arguments)
    for name in ("ranks", "node_size", "link", "network"):
        if (value := getattr(options, name)) is not None and not 0 < value < math.inf:
            parser.error(f"--{name.replace('_', '-')} must be greater than 0, not {value}")

    # Megatron takes seconds to import: mistakes come first.
    from hydralm.planning.display import describe
    from hydralm.planning.estimate import estimate
    from hydralm.planning.traffic import Links

    gpu = options.gpu or _local_gpu()
    link, network = (
        options.link or CARDS[gpu].link_gb_per_s,
        options.network or options.link or NETWORK_GB_PER_S,
    )
    plan = estimate(config, gpu, options.ranks, Links(options.node_size, link, network))
    sys.stdout.write(to_json(plan, indent=2) if options.json else describe(plan) + "\n")


def _local_gpu() -> str:
    name = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    return next((gpu for gpu, card in CARDS.items() if card.driver_name == name), "h100")
