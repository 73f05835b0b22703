"""Forward and backward passes over micro-batches, replayed as CUDA graphs where that is possible."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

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


class Accumulator:
    """Adds up the gradient of the summed loss, and the step's totals over all ranks."""

    def __init__(self, model: HydraLM, world: World, cuda_graphs: bool) -> None:
        self.model = model
        self._world = world
        routers, experts = len(model.modules_of(Router)), model.config.moe.experts
        self._totals = torch.zeros(4 + routers * experts, device=world.device)
        self.loss, self.tokens, self.aux_loss, self.entropy = self._totals[:4]
        self.load = self._totals[4:].view(routers, experts)
        # FSDP's hooks and the experts' dispatch run on the host, which a replay would leave out.
        capturable = cuda_graphs and world.device.type == "cuda" and not world.distributed
        self._graphs = CudaGraphs(self._pass) if capturable else None

    def run(self, parts: list[MicroBatch]) -> None:
        self._totals.zero_()
        for part in parts:
            with micro_batch_of(self.model, last=part is parts[-1]):
                (self._graphs or self._pass)(part)
        self._world.sum_(self._totals)

    def forget_graphs(self) -> None:
        if self._graphs:
            self._graphs = CudaGraphs(self._pass)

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


class CudaGraphs:
    """Runs a function once for each shape of input, then captures it and replays it from there on."""

    def __init__(self, function: Callable[[MicroBatch], None]) -> None:
        self._function = function
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()
        self._captured: dict[torch.Size, tuple[torch.cuda.CUDAGraph, MicroBatch]] = {}

    def __call__(self, part: MicroBatch) -> None:
        if part.tokens.shape not in self._captured:
            self._run_and_capture(MicroBatch(*(tensor.clone() for tensor in part)))
            return
        graph, inputs = self._captured[part.tokens.shape]
        for slot, tensor in zip(inputs, part, strict=True):
            slot.copy_(tensor)
        graph.replay()

    def _run_and_capture(self, inputs: MicroBatch) -> None:
        # The real run compiles, and makes the libraries' workspaces on the stream that is captured.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            self._function(inputs)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"):
            self._function(inputs)
        self._captured[inputs.tokens.shape] = graph, inputs
