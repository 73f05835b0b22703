"""How many rows each MoE layer sends to each rank. Work that needed more is done again, so none is dropped.

A training step is checked once, after its last micro-batch. Any other forward pass, such as validation's,
is checked after each layer.
"""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from hydralm.common.torch_internals import foreach_zero_
from hydralm.model.stack import HydraLM
from hydralm.parallel.experts import CAPACITY_MULTIPLE, ShardedBank
from hydralm.parallel.world import World

HEADROOM = 1.2  # over the most that a layer has needed
# Routing evens out as a run goes on. Capacities are cut after this many steps, if that saves this share.
REVIEW_STEPS, LEAST_SAVING = 50, 0.1


class Capacities:
    """Build it before the first forward pass. All ranks have the same capacities at all times."""

    def __init__(self, model: HydraLM, world: World) -> None:
        self._world, self._later = world, False
        self._banks: list[ShardedBank] = []
        for layer in model.layers:
            if banks := [
                bank for bank in layer.modules() if isinstance(bank, ShardedBank) and bank.exchanges
            ]:
                self._banks += banks
                # Ahead of FSDP's hook, which frees the layer's weights.
                layer.register_forward_hook(
                    functools.partial(self._check, banks), with_kwargs=True, prepend=True
                )
        self._steps, self._peaks = 0, [0] * len(self._banks)  # since the last review

    @property
    def sizes(self) -> list[int]:
        return [bank.exchange_capacity for bank in self._banks]

    @contextmanager
    def checked_later(self) -> Iterator[None]:
        """For the micro-batches of a step, after which `sufficed` must be called."""
        self._later = True
        try:
            yield
        finally:
            self._later = False

    def sufficed(self) -> bool:
        """If not, the step's micro-batches must be run again. Either way, `sizes` may have changed."""
        if not self._banks:
            return True
        needs, sizes = self._take_needs(self._banks), self.sizes
        self._peaks = list(map(max, self._peaks, needs))
        fitted = [_rounded(HEADROOM * peak) for peak in self._peaks]
        if any(need > size for need, size in zip(needs, sizes, strict=True)):
            # All at once, since every change costs a capture of the CUDA graphs.
            _resize(self._banks, list(map(max, sizes, fitted)))
            return False
        self._steps += 1
        if self._steps == REVIEW_STEPS:
            if sum(fitted) < (1 - LEAST_SAVING) * sum(sizes):
                _resize(self._banks, fitted)
            self._steps, self._peaks = 0, [0] * len(sizes)
        return True

    def _check(
        self, banks: list[ShardedBank], layer: nn.Module, arguments: Any, options: Any, output: Any
    ) -> Any:
        if self._later:
            return output
        usual = sizes = [bank.exchange_capacity for bank in banks]
        while (larger := list(map(max, sizes, map(_rounded, self._take_needs(banks))))) != sizes:
            _resize(banks, sizes := larger)
            output = layer.forward(*arguments, **options)
        _resize(banks, usual)
        return output

    def _take_needs(self, banks: list[ShardedBank]) -> list[int]:
        """The most that each has needed on any rank since the last call. It waits for the GPU."""
        needs = torch.stack([bank.needed_capacity for bank in banks])
        foreach_zero_([bank.needed_capacity for bank in banks])
        return self._world.max_(needs).tolist()


def _resize(banks: list[ShardedBank], sizes: list[int]) -> None:
    for bank, size in zip(banks, sizes, strict=True):
        bank.exchange_capacity = size


def _rounded(rows: float) -> int:
    return math.ceil(rows / CAPACITY_MULTIPLE) * CAPACITY_MULTIPLE
