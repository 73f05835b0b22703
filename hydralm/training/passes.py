"""Forward and backward passes over micro-batches, replayed as CUDA graphs where that is possible."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from hydralm.data import Batch
from hydralm.model.router import Router
from hydralm.model.stack import HydraLM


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


@contextmanager
def forward_only() -> Iterator[None]:
    """Like `no_grad` in memory, but compiled regions run their training graphs and need no others."""
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: None):  # type: ignore
        yield


class Accumulator:
    """Adds the gradient of the summed loss to each parameter's, and keeps the step's totals."""

    def __init__(self, model: HydraLM, cuda_graphs: bool) -> None:
        self.model = model
        routers = len(model.modules_of(Router))
        self.loss = torch.zeros((), device=model.device)
        self.aux_loss = torch.zeros((), device=model.device)
        self.load = torch.zeros(routers, model.config.moe.experts, device=model.device)
        self.entropy = torch.zeros(routers, device=model.device)
        self._graphs = CudaGraphs(self._pass) if cuda_graphs and model.device.type == "cuda" else None

    def run(self, parts: list[MicroBatch]) -> None:
        torch._foreach_zero_([self.loss, self.aux_loss, self.load, self.entropy])
        for part in parts:
            (self._graphs or self._pass)(part)

    def forget_graphs(self) -> None:
        if self._graphs:
            self._graphs = CudaGraphs(self._pass)

    def _pass(self, part: MicroBatch) -> None:
        loss, routing = self.model.loss(*part)
        self.loss += loss.detach()
        if routing:
            aux_loss, load, entropy = (torch.stack(values) for values in zip(*routing, strict=True))
            loss = loss + aux_loss.sum()
            self.aux_loss += aux_loss.detach().sum()
            self.load += load.detach()
            self.entropy += entropy.detach()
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
