"""Gradient accumulation: the forward and backward pass of each micro-batch of a step."""

from typing import Any

import torch
from torch import Tensor

from hydralm.common.cuda_graphs import CUDAGraphRunner, Values
from hydralm.data import IGNORE_INDEX
from hydralm.kernels.documents import PADDING_ID
from hydralm.kernels.gradients import accumulate_in_place
from hydralm.model.mixer import Mixer
from hydralm.model.stack import HydraLM
from hydralm.parallel.sharding import begin_micro_batch
from hydralm.parallel.world import World
from hydralm.training.batches import MicroBatch


class GradientAccumulator:
    """Adds up the gradient of the summed loss, and the step's totals over all ranks.

    The loss is later divided by the scored tokens, but an auxiliary loss sums over all real ones. So where
    targets are `masked`, it is scaled by the scored share of the whole step.
    """

    def __init__(self, model: HydraLM, world: World, graphs: CUDAGraphRunner, masked: bool = False) -> None:
        self.model = model
        self._world = world
        self._graphs = graphs
        self._scored_share = torch.ones((), device=world.device) if masked else None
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
        if self._scored_share is not None:
            marks = [torch.stack([p.targets != IGNORE_INDEX, p.doc_ids != PADDING_ID]) for p in parts]
            scored, real = self._world.sum_(torch.cat(marks, dim=1).sum((1, 2)))
            self._scored_share.copy_(scored / real)
        for part in parts:
            begin_micro_batch(self.model, last=part is parts[-1])
            self._graphs.run(self._forward_and_backward, *part)
        self._world.sum_(self._totals)

    def _forward_and_backward(self, tokens: Tensor, targets: Tensor, doc_ids: Tensor) -> Values:
        loss, all_stats = self.model.loss(tokens, targets, doc_ids)
        if self._scored_share is not None:
            all_stats = [_scaled(stats, self._scored_share) for stats in all_stats]
        counts = [loss, (targets != IGNORE_INDEX).sum(), *(field for stats in all_stats for field in stats)]
        self._totals += torch.cat([count.detach().flatten().float() for count in counts])
        with_aux_losses(loss, all_stats).backward()
        return {}


def _scaled(stats: Any, factor: Tensor) -> Any:
    return stats._replace(aux_loss=stats.aux_loss * factor) if hasattr(stats, "aux_loss") else stats


def with_aux_losses(loss: Tensor, all_stats: list[Any]) -> Tensor:
    return sum((stats.aux_loss for stats in all_stats if hasattr(stats, "aux_loss")), loss)
