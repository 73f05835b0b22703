"""Tracing one member of a region into the forward and backward graphs that training would run."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from functorch.compile import aot_function, default_partition, min_cut_rematerialization_partition, nop
from torch import Tensor, fx, nn
from torch._dispatch.python import no_python_dispatcher
from torch._inductor.decomposition import select_decomp_table

from hydralm.model.expert_bank import PROJECTIONS, ExpertBank
from hydralm.model.stack import HydraLM
from hydralm.model.sublayer import Context, run_sublayer
from hydralm.planning.graphs import Kernel, Scale, Schedule, inputs_of, outputs_of, schedule


class Cost(NamedTuple):
    """Of one member, for one micro-batch. Sizes are in bytes."""

    forward: Schedule
    backward: Schedule  # its peak includes what was saved, and the gradient that comes in
    streams: int  # the streams that it is given
    saves_streams: bool
    saved: int  # all else that it keeps for the backward pass
    results: int  # its update and maps, from which its streams can be written again
    rewrite: int  # those of them that it does not save anyway

    @property
    def kernels(self) -> list[Kernel]:
        return self.forward.kernels + self.backward.kernels

    @property
    def flops(self) -> int:
        return sum(kernel.work.flops for kernel in self.kernels)


@dataclass(frozen=True)
class Trace:
    """The forward graph takes the streams first. It returns new ones, other results, and what it saves."""

    forward: fx.Graph
    backward: fx.Graph
    results: int
    rows: int
    fused: bool

    def cost(self, rows: int) -> Cost:
        scale = Scale(self.rows, rows)
        inputs, outputs = inputs_of(self.forward), outputs_of(self.forward)
        given, streams = scale.buffers(inputs), scale.buffers(inputs[:1])
        results, saved = scale.buffers(outputs[1 : self.results]), scale.buffers(outputs[self.results :])
        return Cost(
            forward=schedule(self.forward, scale, given, self.fused),
            backward=schedule(self.backward, scale, given.keys() - streams.keys(), self.fused),
            streams=sum(streams.values()),
            saves_streams=streams.keys() <= saved.keys(),
            saved=sum(size for key, size in saved.items() if key not in given),
            results=sum(results.values()),
            rewrite=sum(size for key, size in results.items() if key not in saved),
        )


def trace(
    model: HydraLM, member: nn.Module, rows: int, seq_len: int, *, compiled: bool, ep: int = 1
) -> Trace:
    """`member` is the embedding, a layer or the head of `model`, which is on the meta device.

    This is torch.compile's own front half, so the graphs save what the compiled ones would. It goes around
    Dynamo and Inductor, whose caches and counters belong to the run that may follow.
    """
    captured: list[Any] = []

    def partition(joint: fx.GraphModule, inputs: Any, *, num_fwd_outputs: int, **options: Any) -> Any:
        cut: Callable[..., Any] = min_cut_rematerialization_partition if compiled else default_partition
        halves = cut(joint, inputs, num_fwd_outputs=num_fwd_outputs, **options)
        captured.extend([*(half.graph for half in halves), num_fwd_outputs])
        return halves

    def run(hidden: Tensor, integers: Tensor, weights: dict[str, Tensor]) -> Any:
        def call(*arguments: Any, **options: Any) -> Any:
            # On the meta device, the Python dispatcher loses the gradient of `x.where(condition, 0)`.
            with no_python_dispatcher():
                return torch.func.functional_call(member, weights, arguments, options)

        if member is model.embedding:
            return call(hidden, integers).streams
        if member is model.head:
            return call(
                hidden, integers, torch.empty_like(model.embedding.weight) if member.weight is None else None
            )
        output = run_sublayer(
            call, hidden, Context(doc_ids=integers, tokens=integers, embedding=hidden[:, :, 0])
        )
        return output.streams, output.update, output.maps, output.stats or ()

    empty = functools.partial(torch.empty, rows, seq_len, device="meta")
    if member is model.embedding:
        hidden = empty(dtype=torch.int64)
    else:
        hidden = empty(model.config.streams.count, model.config.width, dtype=model.dtype, requires_grad=True)
    targets_or_doc_ids = empty(dtype=torch.int64 if member is model.head else torch.int32)
    decompositions = select_decomp_table() if compiled else None
    with torch.enable_grad():
        traced = aot_function(run, nop, partition_fn=partition, decompositions=decompositions)
        traced(hidden, targets_or_doc_ids, _weights(member, model.dtype, ep))
    return Trace(*captured, rows=rows, fused=compiled)  # type: ignore[misc]


def _weights(member: nn.Module, dtype: torch.dtype, ep: int) -> dict[str, Tensor]:
    """Of a bank, the experts that one rank runs, with the bf16 copies that it makes only on a real GPU."""
    weights = _tensors_of(member)
    for path, bank in member.named_modules():
        if isinstance(bank, ExpertBank):
            tensors = _tensors_of(bank)
            if not bank.quantised and dtype == torch.bfloat16:
                tensors |= {f"{name}_bf16": tensors[name].detach().to(dtype) for name in PROJECTIONS}
            for name, whole in tensors.items():
                share = whole.detach()[: len(whole) // ep].clone()
                weights[f"{path}.{name}"] = share.requires_grad_(whole.requires_grad)
    return weights


def _tensors_of(module: nn.Module) -> dict[str, Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def scalable_rows(model: HydraLM, seq_len: int) -> int:
    """A micro-batch whose trace gives the cost of any other: see `Scale`.

    A large prime is unlikely to divide a padded size either, and fake rows cost nothing.
    """
    sizes = {seq_len, *(parameter.numel() for parameter in model.parameters())}
    primes = (n for n in itertools.count(10_000) if all(n % factor for factor in range(2, n)))
    return next(prime for prime in primes if all(size % prime for size in sizes))
