"""Estimate the size, memory and speed of the run that `train` would make of these overrides. Needs no GPU."""

import argparse
import math
import sys
from collections.abc import Sequence

import torch

from hydralm.commands.arguments import parse
from hydralm.common.cards import CARDS
from hydralm.common.files import to_json
from hydralm.config.schema import with_changes


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="hydralm plan", description=__doc__)
    add = parser.add_argument
    add("--gpu", type=str.lower, choices=CARDS, help="default: this machine's if it is listed, or else h100")
    add("--ranks", type=int, default=1, metavar="N", help="how many GPUs (default: 1)")
    add("--node-size", type=int, default=8, metavar="N", help="for parallel.shard=node (default: 8)")
    add("--link", type=float, metavar="GB/S", help="bandwidth between ranks (default: that within a node)")
    options, config = parse(parser, arguments)
    for name in ("ranks", "node_size", "link"):
        if (value := getattr(options, name)) is not None and not 0 < value < math.inf:
            parser.error(f"--{name.replace('_', '-')} must be greater than 0, not {value}")
    if config.parallel.shard == "node":
        config = with_changes(config, {"parallel.shard": min(options.node_size, options.ranks)})

    # Megatron takes seconds to import: mistakes come first.
    from hydralm.planning.display import describe
    from hydralm.planning.estimate import estimate

    plan = estimate(config, options.gpu or _local_gpu(), options.ranks, options.link)
    sys.stdout.write(to_json(plan, indent=2) if options.json else describe(plan) + "\n")


def _local_gpu() -> str:
    name = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    return next((gpu for gpu, card in CARDS.items() if card.driver_name == name), "h100")
