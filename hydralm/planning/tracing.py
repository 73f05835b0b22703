"""Tracing one member of a region into the forward and backward graphs that training would run."""

import functools
import itertools
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, fx, nn

from hydralm.common.torch_internals import trace_training, tree_leaves
from hydralm.model.stack import HydraLM
from hydralm.model.sublayer import Context, mixer_of, run_sublayer
from hydralm.planning.autocast import meta_autocast
from hydralm.planning.graphs import Kernel, Scale, Schedule, inputs_of, outputs_of, schedule
from hydralm.planning.weights import expert_banks


class Cost(NamedTuple):
    """Of one member, for one micro-batch. Sizes are in bytes."""

    forward: Schedule
    backward: Schedule  # its peak includes what was saved, and the gradient that comes in
    streams: int  # the streams that it is given
    saves_streams: bool
    saved: int  # all else that it keeps for the backward pass
    results: int  # its update and maps, from which its streams can be written again
    rewrite: int  # those of them that it does not save anyway
    routed: int  # the rows that it hands to routed experts
    routed_hidden: int  # what those keep of their hidden layer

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
    pending: int  # the tensors of a pending write, which follow the streams
    rows: int
    fused: bool
    routed: int
    routed_hidden: int

    def cost(self, rows: int) -> Cost:
        scale = Scale(self.rows, rows)
        inputs, outputs = inputs_of(self.forward), outputs_of(self.forward)
        streams = scale.buffers(inputs[:1])
        given = streams | scale.buffers(inputs[1 + self.pending :])
        results, saved = scale.buffers(outputs[1 : self.results]), scale.buffers(outputs[self.results :])
        return Cost(
            forward=schedule(self.forward, scale, given, self.fused),
            backward=schedule(self.backward, scale, given.keys() - streams.keys(), self.fused),
            streams=sum(streams.values()),
            saves_streams=streams.keys() <= saved.keys(),
            saved=sum(size for key, size in saved.items() if key not in given),
            results=sum(results.values()),
            rewrite=0 if self.pending else sum(size for key, size in results.items() if key not in saved),
            routed=scale.size(self.routed),
            routed_hidden=scale.size(self.routed_hidden),
        )


def trace(
    model: HydraLM, member: nn.Module, rows: int, seq_len: int, *, compiled: bool, ep: int = 1
) -> Trace:
    """`member` is the embedding, a layer or the head of `model`, which is on the meta device."""
    config = model.config
    routed: dict[nn.Module, int] = {}  # each bank's slots

    def run(hidden: Any, given: dict[str, Tensor], weights: dict[str, Tensor]) -> Any:
        def call(*arguments: Any, **options: Any) -> Any:
            return torch.func.functional_call(member, weights, arguments, options)

        if member is model.embedding:
            return [output for output in call(hidden, given["doc_ids"]) if output is not None]
        if member is model.head:
            return call(hidden, given["tokens"], given["table"] if config.embedding.tied else None)
        context = Context(doc_ids=given["doc_ids"], tokens=given["tokens"], embedding=given["embedding"])
        output = run_sublayer(call, hidden, context)
        return tree_leaves((output.streams, () if output.update is None else output[2:], output.stats or ()))

    def note_routing(bank: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        routed[bank] = arguments[1].numel()

    empty = functools.partial(torch.empty, rows, seq_len, device="meta")
    given = {
        "tokens": empty(dtype=torch.int64),
        "doc_ids": empty(dtype=torch.int32),
        "embedding": empty(config.width, dtype=model.dtype, requires_grad=True),
        "table": torch.empty_like(model.embedding.weight, requires_grad=True),
    }
    streams = empty(config.streams.count, config.width, dtype=model.dtype, requires_grad=True)
    hidden = empty(dtype=torch.int64) if member is model.embedding else model.first_streams(streams)
    with ExitStack() as patches:
        for bank in expert_banks(member):
            patches.enter_context(bank.register_forward_pre_hook(note_routing))
        if member in model.layers and (mixer := mixer_of(member)).autocast:
            casting = meta_autocast(model.dtype == torch.bfloat16)(mixer.forward)
            patches.enter_context(mock.patch.object(mixer, "forward", casting))
        graphs = trace_training(run, hidden, given, _weights(member, model.dtype, ep), compiled=compiled)
    slots = [
        (routed.get(bank, 0) * model.dtype.itemsize, bank.shapes["down_proj"])
        for bank in expert_banks(member)
    ]
    return Trace(
        *graphs,
        rows=rows,
        fused=compiled,
        pending=len(tree_leaves(hidden)) - 1,
        routed=sum(size * width for size, (_, width, _) in slots),
        routed_hidden=sum(size * 3 * hidden for size, (_, _, hidden) in slots),  # gate, up and their product
    )


def _weights(member: nn.Module, dtype: torch.dtype, ep: int) -> dict[str, Tensor]:
    """Of a bank, the experts that one rank runs, with the bf16 copies that it makes only on a real GPU."""
    weights, paths = _tensors_of(member), {module: path for path, module in member.named_modules()}
    for bank in expert_banks(member):
        tensors = _tensors_of(bank)
        if not bank.quantised and dtype == torch.bfloat16:
            tensors |= {f"{name}_bf16": tensors[name].detach().to(dtype) for name in bank.shapes}
        for name, whole in tensors.items():
            share = whole.detach()[: len(whole) // ep].clone()
            weights[f"{paths[bank]}.{name}"] = share.requires_grad_(whole.requires_grad)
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
