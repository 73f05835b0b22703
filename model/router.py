"""Dropless top-k routing, balanced by a bias or by an auxiliary loss."""

from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hydralm.common.torch_internals import UnroundedBuffers
from hydralm.kernels.documents import PADDING_ID
from hydralm.kernels.gradients import linear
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
        # Without the auxiliary loss, only the chosen experts' logits have a gradient.
        sparse = torch.compiler.is_compiling() and self.training and not self.aux_weight
        logits = linear(x.detach() if sparse else x, self.weight, None, 0)
        logits = logits.to(torch.promote_types(x.dtype, torch.float32))
        scores = logits.sigmoid()
        # The bias only picks the experts. Their gates come from the unbiased scores.
        expert_ids = _top_k(scores.detach() + self.bias, self.top_k)
        if sparse:
            weight = self.weight.detach().to(x.dtype)
            gates = _ChosenLogits.apply(logits, expert_ids, x, weight).sigmoid()
        else:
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


class _ChosenLogits(torch.autograd.Function):
    """Gathers from `logits`, which are x.detach() @ weight.T, and gives x its gradient without a product.

    That is a sum of k rows of the weight, which the compiler adds to x's other gradients in their kernel.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, expert_ids: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(expert_ids, weight)
        return logits.gather(-1, expert_ids)

    @staticmethod
    def backward(ctx: Any, d_chosen: Tensor) -> tuple[Tensor | None, ...]:
        expert_ids, weight = ctx.saved_tensors
        each = torch.arange(len(weight), device=weight.device)
        choices = list(zip(expert_ids.unbind(-1), d_chosen[..., None].unbind(-2), strict=True))
        d_logits = reduce(torch.add, [d.where(ids[..., None] == each, 0) for ids, d in choices])
        d_x = reduce(torch.add, [d * weight[ids] for ids, d in choices])
        return d_logits, None, d_x.to(weight.dtype), None


def _top_k(keys: Tensor, k: int) -> Tensor:
    if not torch.compiler.is_compiling():
        return keys.topk(k, sorted=False).indices
    # `topk` is slow on short rows, and the compiler cannot fuse it. These steps become one kernel.
    each, picks = torch.arange(keys.shape[-1], device=keys.device), []
    for _ in range(k):
        picks.append(keys.argmax(-1, keepdim=True))
        keys = keys.where(each != picks[-1], -torch.inf)
    return torch.cat(picks, -1)


def _normalise(scores: Tensor) -> Tensor:
    return scores / (scores.sum(-1, keepdim=True) + 1e-20)
