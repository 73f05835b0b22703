"""Capturing a function's GPU work, so that it can be replayed without the host."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

Result = TypeVar("Result")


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
