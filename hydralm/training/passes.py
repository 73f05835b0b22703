"""Forward and backward passes over micro-batches, replayed as CUDA graphs where that is possible."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hydralm.cuda_graphs import Captured, Result
from hydralm.data import IGNORE_INDEX, Batch
from hydralm.model.router import Router
from hydralm.model.stack import HydraLM
from hydralm.parallel.sharding import micro_batch_of
from hydralm.parallel.world import World


class MicroBatch(NamedTuple):
    tokens: Tensor
    targets: Tensor
    doc_ids: Tensor


def micro_batches(batch: Batch, size: int, device: torch.device) -> list[MicroBatch]:
    """The last one is smaller if `size` does not divide the batch."""
    tensors = (batch.tokens, batch.targets, batch.doc_ids)
    if device.type == "cuda":
        tensors = tuple(t.pin_memory().to(device, non_blocking=True) for t in tensors)  # type: ignore[assignment]
    return [MicroBatch(*parts) for parts in zip(*(tensor.split(size) for tensor in tensors), strict=True)]


class Replayer:
    """Runs functions of a micro-batch. On one GPU, each becomes a CUDA graph for each shape that it gets."""

    def __init__(self, world: World, cuda_graphs: bool) -> None:
        # FSDP's hooks and the experts' dispatch run on the host, which a replay would leave out.
        capturable = cuda_graphs and world.device.type == "cuda" and not world.distributed
        self._stream = torch.cuda.Stream() if capturable else None
        self.forget()

    def forget(self) -> None:
        self._graphs: dict[tuple[object, torch.Size], tuple[Captured[Any], MicroBatch]] = {}
        self._pool = torch.cuda.graph_pool_handle() if self._stream else None

    def run(self, function: Callable[[MicroBatch], Result], part: MicroBatch) -> Result:
        """The graphs share their memory, so a result lasts only until the next call."""
        if self._stream is None:
            return function(part)
        if (key := (function, part.tokens.shape)) not in self._graphs:
            inputs = MicroBatch(*(tensor.clone() for tensor in part))
            graph = Captured(lambda: function(inputs), self._stream, self._pool)
            self._graphs[key] = graph, inputs
            return graph.first
        graph, inputs = self._graphs[key]
        for slot, tensor in zip(inputs, part, strict=True):
            slot.copy_(tensor)
        return graph.replay()


class Accumulator:
    """Adds up the gradient of the summed loss, and the step's totals over all ranks."""

    def __init__(self, model: HydraLM, world: World, replayer: Replayer) -> None:
        self.model = model
        self._world = world
        self._replayer = replayer
        routers, experts = len(model.modules_of(Router)), model.config.moe.experts
        self._totals = torch.zeros(4 + routers * experts, device=world.device)
        self.loss, self.tokens, self.aux_loss, self.entropy = self._totals[:4]
        self.load = self._totals[4:].view(routers, experts)

    def run(self, parts: list[MicroBatch]) -> None:
        self._totals.zero_()
        for part in parts:
            with micro_batch_of(self.model, last=part is parts[-1]):
                self._replayer.run(self._pass, part)
        self._world.sum_(self._totals)

    def _pass(self, part: MicroBatch) -> None:
        loss, routing = self.model.loss(*part)
        self.loss += loss.detach()
        self.tokens += (part.targets != IGNORE_INDEX).sum()
        if routing:
            aux_loss, load, entropy = (torch.stack(values) for values in zip(*routing, strict=True))
            loss = loss + aux_loss.sum()
            self.aux_loss += aux_loss.detach().sum()
            self.load += load.detach()
            self.entropy += entropy.detach().mean()
        loss.backward()
