"""Dropless top-k routing, balanced by a bias or by an auxiliary loss."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hydralm.common.torch_internals import UnroundedBuffers
from hydralm.kernels.documents import PADDING_ID
from hydralm.model.roles import Role

__all__ = ["Router", "Routing"]


class Routing(NamedTuple):
    """What a forward pass tells the trainer. Every field is a sum over sequences, so micro-batches add up."""

    aux_loss: Tensor  # in units of summed token loss
    load: Tensor  # [experts], slots routed to each
    entropy: Tensor  # of the router's distribution, summed over tokens


class Router(UnroundedBuffers):
    bias: Tensor  # fp32 even after `.bfloat16()`, in which most of its small steps would round away

    def __init__(self, width: int, experts: int, top_k: int, *, aux_weight: float, bias_rate: float) -> None:
        super().__init__()
        self.top_k = top_k
        self.aux_weight = aux_weight
        self.bias_rate = bias_rate
        self.weight = nn.Parameter(torch.empty(experts, width))
        self.register_buffer("bias", torch.empty(experts))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.5 * self.weight.shape[1] ** -0.5)
        self.bias.zero_()

    def parameter_roles(self) -> dict[str, Role]:
        return {"weight": Role("router")}

    def forward(self, x: Tensor, doc_ids: Tensor | None = None) -> tuple[Tensor, Tensor, Routing | None]:
        """Expert ids and gates, both [batch, seq, top_k], for x [batch, seq, width]."""
        logits = F.linear(x, self.weight.to(x.dtype))
        scores = logits.to(torch.promote_types(x.dtype, torch.float32)).sigmoid()
        # The bias only picks the experts. Their gates come from the unbiased scores.
        expert_ids = (scores.detach() + self.bias).topk(self.top_k, sorted=False).indices
        gates = scores.gather(-1, expert_ids)
        if self.top_k > 1:  # a lone gate would always be 1, and its router would never learn
            gates = _normalise(gates)
        if not self.training:  # nothing is balanced then, and in decoding every launch counts
            return expert_ids, gates, None

        picked = expert_ids[..., None] == torch.arange(len(self.bias), device=x.device)
        shares = _normalise(scores)
        if doc_ids is not None:
            real = (doc_ids != PADDING_ID)[..., None]
            picked, shares = picked & real[..., None], shares * real
        load = picked.sum((1, 2), dtype=scores.dtype)
        aux_loss = scores.new_zeros(())
        if self.aux_weight:
            # Each sequence is balanced alone, so the loss does not depend on who shares its micro-batch.
            excess = load * (len(self.bias) / load.sum(1, keepdim=True).clamp(min=1))
            aux_loss = self.aux_weight * (excess * shares.sum(1)).sum()
        return expert_ids, gates, Routing(aux_loss, load.sum(0), torch.special.entr(shares.detach()).sum())

    def rebalance(self, load: Tensor) -> None:
        """Nudge the bias toward idle experts, given a whole optimizer step's load."""
        self.bias.add_((load.mean() - load).sign(), alpha=self.bias_rate)


def _normalise(scores: Tensor) -> Tensor:
    return scores / (scores.sum(-1, keepdim=True) + 1e-20)
