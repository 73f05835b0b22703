"""From the last residual streams to logits or, given targets, straight to their summed loss."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hydralm.kernels.loss import head_cross_entropy
from hydralm.model.config import KernelConfig, ModelConfig
from hydralm.model.norm import Norm
from hydralm.model.roles import Role
from hydralm.model.streams import PendingWrite, Streams, make_collapse

__all__ = ["Head"]


class Head(nn.Module):
    def __init__(self, config: ModelConfig, kernels: KernelConfig) -> None:
        super().__init__()
        self.backend, self.cap, self.std = kernels.loss, config.logit_cap, config.init.head_std
        norm = Norm(config.width, config.norm)
        self.collapse = make_collapse(config.width, config.streams, norm, backend=kernels.mhc)
        tied = config.embedding.tied
        self.weight = None if tied else nn.Parameter(torch.empty(config.vocab_size, config.width))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.collapse.reset_parameters()
        if self.weight is not None:
            nn.init.normal_(self.weight, std=self.std)

    def parameter_roles(self) -> dict[str, Role]:
        return {} if self.weight is None else {"weight": Role("head")}

    def forward(self, streams: Streams, targets: Tensor | None = None, table: Tensor | None = None) -> Tensor:
        """`table` is the embedding's, if the two are tied."""
        hidden = (
            self.collapse.write_and_collapse(streams)
            if isinstance(streams, PendingWrite)
            else self.collapse(streams)
        )
        weight = self.weight if table is None else table
        assert weight is not None
        if targets is not None:
            return head_cross_entropy(
                hidden.flatten(0, 1), weight, targets.flatten(), self.backend, cap=self.cap
            )
        logits = F.linear(hidden, weight.to(hidden.dtype))
        if self.cap is None:
            return logits
        wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return (self.cap * torch.tanh(wide / self.cap)).to(logits.dtype)
