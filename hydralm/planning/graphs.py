"""From a traced graph to the kernels that it would launch and the buffers that they would hold."""

import math
import operator
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.multiprocessing.reductions import StorageWeakRef

from hydralm.common.torch_internals import tree_leaves, tree_map_only
from hydralm.kernels.description import Work
from hydralm.planning.operators import is_opaque, work_of

Buffers = dict[StorageWeakRef, int]  # bytes, by storage: all the views of a tensor are one buffer


class Scale(NamedTuple):
    """Turns traced sizes into those of another micro-batch.

    `traced_rows` is a prime that divides no size of the model, so its multiples are exactly the sizes
    that grow with the micro-batch.
    """

    traced_rows: int
    rows: int

    def size(self, traced: int) -> int:
        return traced if traced % self.traced_rows else traced // self.traced_rows * self.rows

    def tensor(self, traced: Tensor) -> Tensor:
        return torch.empty([self.size(size) for size in traced.shape], dtype=traced.dtype, device="meta")

    def buffers(self, nodes: Iterable[fx.Node]) -> Buffers:
        storages = (tensor.untyped_storage() for node in nodes for tensor in _tensors(node))
        return {StorageWeakRef(storage): self.size(storage.nbytes()) for storage in storages}


class Kernel(NamedTuple):
    work: Work
    traffic: int  # bytes read and written


class Schedule(NamedTuple):
    kernels: list[Kernel]
    peak: int  # bytes, with the graph's inputs and without what is resident


def inputs_of(graph: fx.Graph) -> list[fx.Node]:
    return graph.find_nodes(op="placeholder")


def outputs_of(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in tree_leaves(graph.output_node().args) if isinstance(node, fx.Node)]


def schedule(graph: fx.Graph, scale: Scale, resident: Collection[StorageWeakRef], fused: bool) -> Schedule:
    """Run the graph on paper. A buffer is freed after its last reader, unless it is resident or an output.

    If `fused`, a value is written to memory only when it is a reduction's result, or when an opaque op or
    the caller needs it. Any other is computed inside its readers' kernels, as Inductor does.
    """
    calls = [node for node in graph.nodes if node.op == "call_function" and not _is_view(node, scale)]
    needed = [source for node in calls if is_opaque(node.target) for source in node.all_input_nodes]
    in_memory = scale.buffers([*outputs_of(graph), *needed])

    inlined: dict[StorageWeakRef, Buffers] = {}  # for each value that is not written, what it is made from
    launches: list[tuple[Work, Buffers, Buffers]] = []
    for node in calls:
        reads, writes = _reads(node, scale, inlined), scale.buffers([node])
        if is_opaque(node.target):
            operands = fx.map_arg((node.args, node.kwargs, node), lambda source: source.meta["val"])
            launches.append(
                (work_of(node.target, *tree_map_only(Tensor, scale.tensor, operands)), reads, writes)
            )
        elif not fused or writes.keys() & in_memory.keys() or _reduces(node):
            launches.append((Work(), reads, writes))
        else:
            inlined |= dict.fromkeys(writes, reads)

    last_use = {key: index for index, (_, reads, writes) in enumerate(launches) for key in reads | writes}
    kept = scale.buffers(outputs_of(graph))
    live = {key: size for key, size in scale.buffers(inputs_of(graph)).items() if key not in resident}
    peak = sum(live.values())
    for index, (work, _, writes) in enumerate(launches):
        live |= writes
        peak = max(peak, sum(live.values()) + work.scratch)
        live = {key: size for key, size in live.items() if key in kept or last_use.get(key, math.inf) > index}
    kernels = [Kernel(work, sum(reads.values()) + sum(writes.values())) for work, reads, writes in launches]
    return Schedule(kernels, peak)


def _tensors(node: fx.Node) -> list[Tensor]:
    return [value for value in tree_leaves(node.meta.get("val")) if isinstance(value, Tensor)]


def _is_view(node: fx.Node, scale: Scale) -> bool:
    own: Any = scale.buffers([node]).keys()
    return node.target is operator.getitem or own <= scale.buffers(node.all_input_nodes).keys()


def _reduces(node: fx.Node) -> bool:
    sources = (tensor.numel() for source in node.all_input_nodes for tensor in _tensors(source))
    return _tensors(node)[0].numel() < max(sources, default=0)


def _reads(node: fx.Node, scale: Scale, inlined: dict[StorageWeakRef, Buffers]) -> Buffers:
    """How many bytes of each buffer: a slice is less than its storage, and a broadcast no more."""
    reads: Buffers = {}
    for tensor in (tensor for source in node.all_input_nodes for tensor in _tensors(source)):
        storage = tensor.untyped_storage()
        key = StorageWeakRef(storage)
        if key in inlined:
            reads = inlined[key] | reads
        else:
            reads[key] = min(reads.get(key, 0) + scale.size(tensor.nbytes), scale.size(storage.nbytes()))
    return reads
