"""Whether the streams do anything, and what quantising costs."""

import torch
from torch import Tensor

from hydralm.model.expert_bank import ExpertBank
from hydralm.model.forward_only import forward_only
from hydralm.model.stack import HydraLM
from hydralm.model.streams import stream_health
from hydralm.training.accumulation import MicroBatch
from hydralm.training.replayer import Replayer, Values


class Health:
    """A reading takes one forward pass."""

    def __init__(self, model: HydraLM, replayer: Replayer) -> None:
        self._model = model
        self._replayer = replayer
        self._has_streams = model.config.streams.kind != "none"
        self._banks = model.modules_of(ExpertBank)

    def read(self, part: MicroBatch) -> Values:
        if not (self._has_streams or self._quantising()):
            return {}
        return self._replayer.run(self._measure, part.tokens, part.doc_ids)

    def _quantising(self) -> list[ExpertBank]:
        return [bank for bank in self._banks if bank.quantised and not bank.frozen]

    def _measure(self, tokens: Tensor, doc_ids: Tensor) -> Values:
        values: Values = {}
        if self._has_streams:
            with forward_only():
                trunk = self._model.trunk(tokens, doc_ids)
            health = stream_health(trunk.streams.detach(), trunk.maps)
            values |= {"streams/gain": health.gain, "streams/similarity": health.similarity}
        if errors := [bank.quantisation_error() for bank in self._quantising()]:
            error, clipped = (torch.stack(column).mean() for column in zip(*errors, strict=True))
            values |= {"mxfp4/error": error, "mxfp4/clipped": clipped}
        return values
