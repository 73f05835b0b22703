"""Gradient accumulation: the forward and backward pass of each micro-batch of a step."""

from typing import Any

import torch
from torch import Tensor

from hydralm.common.cuda_graphs import CUDAGraphRunner, Values
from hydralm.data import IGNORE_INDEX
from hydralm.kernels.gradients import accumulate_in_place
from hydralm.model.mixer import Mixer
from hydralm.model.stack import HydraLM
from hydralm.parallel.sharding import begin_micro_batch
from hydralm.parallel.world import World
from hydralm.training.batches import MicroBatch


class GradientAccumulator:
    """Adds up the gradient of the summed loss, and the step's totals over all ranks."""

    def __init__(self, model: HydraLM, world: World, graphs: CUDAGraphRunner) -> None:
        self.model = model
        self._world = world
        self._graphs = graphs
        if not world.distributed:
            accumulate_in_place(model.parameters())
        blanks = {mixer: stats for mixer in model.mixers if (stats := mixer.new_stats()) is not None}
        sizes = [field.numel() for stats in blanks.values() for field in stats]
        # Views of one tensor, so that one all-reduce sums them all.
        self._totals = torch.zeros(2 + sum(sizes), device=world.device)
        self.loss, self.tokens = self._totals[:2]
        views = iter(self._totals[2:].split(sizes))
        self.stats: dict[Mixer, Any] = {
            mixer: type(stats)(*(next(views).view(field.shape) for field in stats))
            for mixer, stats in blanks.items()
        }

    def run(self, parts: list[MicroBatch]) -> None:
        self._totals.zero_()
        for part in parts:
            begin_micro_batch(self.model, last=part is parts[-1])
            self._graphs.run(self._forward_and_backward, *part)
        self._world.sum_(self._totals)

    def _forward_and_backward(self, tokens: Tensor, targets: Tensor, doc_ids: Tensor) -> Values:
        loss, all_stats = self.model.loss(tokens, targets, doc_ids)
        counts = [loss, (targets != IGNORE_INDEX).sum(), *(field for stats in all_stats for field in stats)]
        self._totals += torch.cat([count.detach().flatten().float() for count in counts])
        with_aux_losses(loss, all_stats).backward()
        return {}


def with_aux_losses(loss: Tensor, all_stats: list[Any]) -> Tensor:
    return sum((stats.aux_loss for stats in all_stats if hasattr(stats, "aux_loss")), loss)
