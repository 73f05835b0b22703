"""The GPU memory of one rank of a larger job, measured on one GPU.

    python scripts/rank_memory.py 8 model=hydra_large parallel.ep=8

The other ranks are PyTorch's fake process group, and are taken to route their tokens as this one does.
"""

import argparse
import sys
from pathlib import Path

import torch

# A checkout that is not installed works too.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.one_rank import one_rank


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("ranks", type=int)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    args = parser.parse_args()
    with one_rank(args.ranks, args.overrides) as rank:
        plan = rank.trainer.plan
        print(f"ranks: {rank.layout.describe()}")
        print(f"micro-batch: {plan.micro_batch_size} × {plan.seq_len} tokens")
        print(f"weights, gradients and optimizer: {rank.state_bytes / 2**20:,.0f} MiB")
        print(f"peak allocated: {torch.cuda.max_memory_allocated() / 2**20:,.0f} MiB")
        print(f"peak reserved: {torch.cuda.max_memory_reserved() / 2**20:,.0f} MiB")


if __name__ == "__main__":
    main()
