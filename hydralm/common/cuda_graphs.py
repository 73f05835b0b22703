"""Capturing a function's GPU work, so that it can be replayed without the host."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")
Values = dict[str, Tensor]


class Captured(Generic[Result]):
    """Making one runs the function once, which gives `first`. Capturing runs nothing."""

    def __init__(
        self, function: Callable[[], Result], stream: torch.cuda.Stream | None = None, pool: Any = None
    ) -> None:
        # The real run compiles, and makes the libraries' workspaces on the stream that is captured.
        stream = stream or torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self.first = function()
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
            self._result = function()

    def replay(self) -> Result:
        """The result's tensors are overwritten by the next replay of any graph in the same pool."""
        self._graph.replay()
        return self._result


class CUDAGraphRunner:
    """Runs functions of tensors. If `enabled`, each becomes a graph for each shape of input that it gets."""

    def __init__(self, enabled: bool) -> None:
        self._stream = torch.cuda.Stream() if enabled else None
        self._graphs: dict[object, tuple[Captured[Values], list[Tensor]]] = {}
        self._pool = torch.cuda.graph_pool_handle() if enabled else None

    def forget(self) -> None:
        if self._graphs:
            self._graphs, self._pool = {}, torch.cuda.graph_pool_handle()
            torch.cuda.empty_cache()  # their memory would stay reserved beside that of the next ones

    def run(self, function: Callable[..., Values], *inputs: Tensor) -> Values:
        if self._stream is None:
            return function(*inputs)
        if (key := (function, *(tensor.shape for tensor in inputs))) not in self._graphs:
            slots = [tensor.clone() for tensor in inputs]
            graph = Captured(lambda: function(*slots), self._stream, self._pool)
            self._graphs[key] = graph, slots
            return graph.first
        graph, slots = self._graphs[key]
        for slot, tensor in zip(slots, inputs, strict=True):
            slot.copy_(tensor)
        # Copies, since the graphs share their memory and the next one would write over them.
        return {name: value.clone() for name, value in graph.replay().items()}
