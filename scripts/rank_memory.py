"""The GPU memory of one rank of a larger job, measured on one GPU.

    python scripts/rank_memory.py 8 model=hydra_large parallel.ep=8

The other ranks are PyTorch's fake process group, so the values computed mean nothing. Routing is
taken to be balanced: the rank receives as many tokens as it sends, evenly over its experts.
"""

import argparse
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

# A checkout that is not installed works too.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from hydralm.common.torch_internals import join_fake_world
from hydralm.config.defaults import Plan, pick_device, with_defaults
from hydralm.config.overrides import load_config
from hydralm.data import Batch
from hydralm.model.stack import meta_model
from hydralm.parallel import dispatch
from hydralm.parallel.layout import plan_layout
from hydralm.parallel.world import join_world
from hydralm.training.trainer import build_trainer

STEPS = 2


def balanced_counts(leaving: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    return (leaving.sum() // len(leaving)).expand_as(leaving)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("ranks", type=int)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    args = parser.parse_args()
    config = load_config(args.overrides)
    join_fake_world(args.ranks)
    with (
        join_world(pick_device("cuda")) as world,
        mock.patch.object(dispatch, "exchange_counts", balanced_counts),
    ):
        config = with_defaults(config, world.device, world.size)
        plan = Plan.of(config)
        model = meta_model(config.model, config.kernels, world.device)
        trainer = build_trainer(model, config, plan_layout(config, world.size), world)
        held = torch.cuda.memory_allocated()
        tokens = torch.randint(config.model.vocab_size, (plan.batch_size // world.size, plan.seq_len))
        for _ in range(STEPS):
            trainer.step(Batch(tokens, tokens, torch.zeros_like(tokens, dtype=torch.int32), 0))
        print(f"micro-batch: {plan.micro_batch_size} × {plan.seq_len} tokens")
        print(f"weights, gradients and optimizer: {held / 2**20:,.0f} MiB")
        print(f"peak allocated: {torch.cuda.max_memory_allocated() / 2**20:,.0f} MiB")
        print(f"peak reserved: {torch.cuda.max_memory_reserved() / 2**20:,.0f} MiB")


if __name__ == "__main__":
    main()
