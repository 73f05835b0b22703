"""`profile=true`: a trace of two steps, and a table of where a micro-batch's time goes."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from rich.table import Table
from torch.autograd import DeviceType
from torch.profiler import profile

from hydralm.common.console import console
from hydralm.common.torch_internals import tree_leaves
from hydralm.data import Batch
from hydralm.model.regions import find_regions
from hydralm.model.stack import HydraLM
from hydralm.model.sublayer import Context, run_sublayer
from hydralm.training.batches import MicroBatch, micro_batches
from hydralm.training.setup import Setup
from hydralm.training.trainer import Trainer

WARM_STEPS = 3  # compilation and graph capture are over by then
TRACED_STEPS = 2
OPS_SHOWN = 8


class Profiler:
    def __init__(self, setup: Setup, trainer: Trainer) -> None:
        self._trainer = trainer
        self._trace_path = Path(setup.config.run_dir or ".") / "trace.json"
        self._trace: Any = None
        remaining = setup.plan.steps - trainer.steps_done
        self._wanted = setup.config.profile and remaining > 0
        self._first = trainer.steps_done + max(0, min(WARM_STEPS, remaining - TRACED_STEPS))
        self._last = min(self._first + TRACED_STEPS, setup.plan.steps)

    def __enter__(self) -> "Profiler":
        self._start_if_due()
        return self

    def __exit__(self, *_: object) -> None:
        if self._trace is not None:
            self._trace.stop()

    def after_step(self, batch: Batch) -> None:
        trainer = self._trainer
        self._start_if_due()
        if self._trace is not None and trainer.steps_done == self._last:
            trace, self._trace = self._trace, None
            trace.stop()
            if trainer.world.leads:
                trace.export_chrome_trace(str(self._trace_path))
            part = micro_batches(batch, trainer.plan.micro_batch_size, trainer.model.device)[0]
            step = op_times(trace.events(), trainer.model.device)
            # A layer of a sharded model cannot run its backward pass alone.
            regions = {} if trainer.world.distributed else region_times(trainer.model, part)
            show_profile(regions, step, self._last - self._first)
            console.print(f"The trace is {self._trace_path}; ui.perfetto.dev opens it.")
            trainer.clock.lap("time/profile")

    def _start_if_due(self) -> None:
        if self._wanted and self._trainer.steps_done == self._first:
            self._trace = profile(acc_events=True)
            self._trace.start()


def op_times(events: Iterable[Any], device: torch.device) -> Counter[str]:
    """Microseconds by GPU kernel or, on a CPU, by op."""
    times: Counter[str] = Counter()
    for event in events:
        if device.type == "cpu":
            times[event.name] += round(event.self_cpu_time_total)
        elif event.device_type == DeviceType.CUDA and not event.is_user_annotation:
            times[event.name] += round(event.device_time_total)
    return times


def region_times(model: HydraLM, part: MicroBatch) -> dict[str, Counter[str]]:
    """Forward and backward of each region's first member, alone, times the number of members.

    Inside a CUDA graph, kernels cannot be told apart by the layer that launched them.
    """
    times: dict[str, Counter[str]] = defaultdict(Counter)
    # Leaves that take gradients, as in training, so that nothing compiles again.
    embedded = model.embedding(part.tokens, part.doc_ids, None)
    streams = model.first_streams(embedded.streams.detach().requires_grad_())
    embedding, table = (None if each is None else each.detach().requires_grad_() for each in embedded[1:])
    context = Context(doc_ids=part.doc_ids, tokens=part.tokens, embedding=embedding)
    leaves = [each for each in tree_leaves(streams) if each.requires_grad]
    upstream = [torch.randn_like(each) for each in leaves]
    for name, members in find_regions(model).items():
        first = members[0]
        with profile(acc_events=True) as trace:
            if first is model.embedding:
                output = first(part.tokens, part.doc_ids, None).streams
            elif first is model.head:
                output = first(streams, part.targets, table)
            else:
                output = run_sublayer(first, streams, context).streams
            outputs = [each for each in tree_leaves(output) if each.requires_grad]
            d_outputs = None if first is model.head else upstream[: len(outputs)]
            torch.autograd.grad(outputs, [*leaves, *first.parameters()], d_outputs, allow_unused=True)
        for op, microseconds in op_times(trace.events(), model.device).items():
            times[name][op] = microseconds * len(members)
    return times


def show_profile(regions: dict[str, Counter[str]], traced: Counter[str], steps: int) -> None:
    table = Table(
        "region", "op", "ms", "share", box=None, title="One micro-batch, by region", title_justify="left"
    )
    total = sum(times.total() for times in regions.values())
    for name, times in sorted(regions.items(), key=lambda item: -item[1].total()):
        table.add_row(name, "", f"{times.total() / 1e3:.2f}", f"{times.total() / total:.1%}", style="bold")
        for op, microseconds in times.most_common(OPS_SHOWN):
            table.add_row("", op[:50], f"{microseconds / 1e3:.2f}", f"{microseconds / total:.1%}")
    if regions:
        console.print(table)
    table = Table("op", "ms", "share", box=None, title="One whole step, by op", title_justify="left")
    for op, microseconds in traced.most_common(2 * OPS_SHOWN):
        table.add_row(op[:60], f"{microseconds / steps / 1e3:.2f}", f"{microseconds / traced.total():.1%}")
    table.add_row("all", f"{traced.total() / steps / 1e3:.2f}", "", style="bold")
    console.print(table)
