"""The parts of a step as CUDA graphs. Launched from the host, they would set a small model's pace."""

from collections.abc import Callable

import torch
from torch import Tensor

from hydralm.common.cuda_graphs import Captured
from hydralm.parallel.world import World

Values = dict[str, Tensor]


class Replayer:
    """Runs functions of tensors. On one GPU, each becomes a graph for each shape of input that it gets."""

    def __init__(self, world: World, cuda_graphs: bool) -> None:
        # FSDP's hooks and the experts' dispatch run on the host, which a replay would leave out.
        capturable = cuda_graphs and world.device.type == "cuda" and not world.distributed
        self._stream = torch.cuda.Stream() if capturable else None
        self.forget()

    def forget(self) -> None:
        self._graphs: dict[object, tuple[Captured[Values], list[Tensor]]] = {}
        self._pool = None if self._stream is None else torch.cuda.graph_pool_handle()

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
