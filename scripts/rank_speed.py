"""The speed of one rank of a larger job, measured on one GPU, with collectives that take no time.

    python scripts/rank_speed.py 8 model=hydra_large parallel.ep=8
    python scripts/rank_speed.py 8 model=hydra_base
    python scripts/rank_speed.py 8 model=hydra_base --plain

The other ranks are PyTorch's fake process group, and are taken to route their tokens as this one does.
"""

import argparse
import math
import statistics
import sys
from pathlib import Path

# A checkout that is not installed works too.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.one_rank import Rank, one_rank

ROUNDS, ROUND_SECONDS = 3, 0.5
PROFILED_STEPS = 3


def report(rank: Rank) -> None:
    steps = math.ceil(ROUND_SECONDS / rank.run(1))
    seconds = statistics.median(rank.run(steps) for _ in range(ROUNDS))
    rows, length = rank.batch.tokens.shape
    print(f"step: {rows} × {length} tokens, in micro-batches of {rank.trainer.plan.micro_batch_size}")
    print(f"speed: {1e3 * seconds:,.2f} ms per step, {rows * length / seconds:,.0f} tokens/s on this GPU")
    print(f"kernels run in {rank.busy_share(PROFILED_STEPS):.1%} of a step")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("ranks", type=int)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--plain", action="store_true", help="one process at a rank's rows per step instead")
    args = parser.parse_intermixed_args()
    with one_rank(args.ranks, args.overrides, plain=args.plain) as rank:
        print(f"ranks: {'one plain process' if args.plain else rank.layout.describe()}")
        report(rank)


if __name__ == "__main__":
    main()
