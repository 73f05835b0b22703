"""One rank of a larger job on one GPU. The other ranks are PyTorch's fake process group.

Nothing is sent, so the values computed mean nothing. Under expert parallelism the rank is given back the rows
that it sends, as if every rank routed as it does.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest import mock

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from hydralm.common.torch_internals import fake_world
from hydralm.config.defaults import pick_device, with_defaults
from hydralm.config.overrides import load_config
from hydralm.config.schema import with_changes
from hydralm.data import Batch
from hydralm.model.stack import meta_model
from hydralm.parallel import collectives
from hydralm.parallel.layout import Layout, plan_layout
from hydralm.parallel.world import join_world
from hydralm.training.trainer import Trainer, build_trainer

# A GPU multiplies zeros faster, and the other ranks' weights never leave their initial values here. So no
# weight starts at zero, and none moves far, in a rank or in the plain process that it is compared with.
STEADY = ("model.init.output_scale=1", "optim.lr=1e-7")
WARM_STEPS = 2


@dataclass
class Rank:
    trainer: Trainer
    layout: Layout
    batch: Batch
    state_bytes: int  # weights, gradients and optimizer state

    def run(self, steps: int) -> float:
        """The mean seconds of a step."""
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(steps):
            self.trainer.step(self.batch)
            self.trainer.clock.take()
        torch.cuda.synchronize()
        return (time.perf_counter() - began) / steps

    def busy_share(self, steps: int) -> float:
        """The share of the time in which a kernel or a copy runs, under the profiler."""
        with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as trace:
            self.run(steps)
        on_gpu = (event for event in trace.events() if event.device_type == DeviceType.CUDA)
        spans = sorted((e.time_range.start, e.time_range.end) for e in on_gpu if not e.is_user_annotation)
        busy, reached = 0.0, spans[0][0]
        for start, end in spans:
            busy += max(0.0, end - max(start, reached))
            reached = max(reached, end)
        return busy / (reached - spans[0][0])


@contextmanager
def one_rank(ranks: int, overrides: Sequence[str], *, plain: bool = False) -> Iterator[Rank]:
    """Compiled and captured. With `plain`, an ordinary process that takes as many rows per step instead."""
    config, device = load_config([*STEADY, *overrides]), pick_device("cuda")
    layout = plan_layout(config, 1 if plain else ranks)
    config = with_defaults(config, device, ranks)
    assert config.train.batch_size and config.train.seq_len
    rows = config.train.batch_size // ranks
    tokens, targets = torch.randint(config.model.vocab_size, (2, rows, config.train.seq_len))
    batch = Batch(tokens, targets, torch.zeros_like(tokens, dtype=torch.int32), 0)
    with ExitStack() as stack:
        if plain:
            config = with_changes(config, {"train.batch_size": rows})
        else:
            stack.enter_context(fake_world(ranks))
        world = stack.enter_context(join_world(device))
        torch.cuda.empty_cache()
        trainer = build_trainer(meta_model(config.model, config.kernels, device), config, layout, world)
        rank = Rank(trainer, layout, batch, torch.cuda.memory_allocated())
        # The fake one would copy this rank's weights over those of the others.
        stack.enter_context(mock.patch.object(collectives, "all_gather"))
        rank.run(WARM_STEPS)
        yield rank
