"""Forward and backward passes over micro-batches."""

from typing import NamedTuple

import torch
from torch import Tensor

from hydralm.data import IGNORE_INDEX, Batch
from hydralm.model.router import Router
from hydralm.model.stack import HydraLM
from hydralm.parallel.sharding import micro_batch_of
from hydralm.parallel.world import World
from hydralm.training.replayer import Replayer, Values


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


class GradientAccumulator:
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
                self._replayer.run(self._pass, *part)
        self._world.sum_(self._totals)

    def _pass(self, tokens: Tensor, targets: Tensor, doc_ids: Tensor) -> Values:
        loss, routing = self.model.loss(tokens, targets, doc_ids)
        self.loss += loss.detach()
        self.tokens += (targets != IGNORE_INDEX).sum()
        if routing:
            aux_loss, load, entropy = (torch.stack(values) for values in zip(*routing, strict=True))
            loss = loss + aux_loss.sum()
            self.aux_loss += aux_loss.detach().sum()
            self.load += load.detach()
            self.entropy += entropy.detach().mean()
        loss.backward()
        return {}
