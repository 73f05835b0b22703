"""From logits to tokens, in static shapes and with no random state: a CUDA graph can hold it."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from hydralm.inference.options import Sampling

NO_TOKEN = -1  # what a row of logits that are not finite gives


@dataclass(frozen=True)
class ConstrainedSampling(Sampling):
    """Never chooses a banned token. Change `banned` in place: a CUDA graph holds its address."""

    banned: Tensor = field(kw_only=True)  # bool [batch, vocabulary]


def choose_tokens(logits: Tensor, draws: Tensor, sampling: Sampling) -> Tensor:
    """One token for each row of logits [batch, vocabulary], given float64 `draws` [batch] from [0, 1)."""
    if isinstance(sampling, ConstrainedSampling):
        logits = logits.masked_fill(sampling.banned, -math.inf)
    best, likeliest = logits.max(-1, keepdim=True)
    tokens = likeliest if sampling.temperature == 0 else _draw(logits, best, draws[:, None], sampling)
    return tokens.where(best.abs() < math.inf, NO_TOKEN).squeeze(1)


def _draw(logits: Tensor, best: Tensor, draws: Tensor, sampling: Sampling) -> Tensor:
    """The token at which the running total of the probabilities passes the draw."""
    order = None
    if sampling.top_k is not None and sampling.top_k < logits.shape[1]:
        logits, order = logits.topk(sampling.top_k)
    elif sampling.top_p < 1:
        logits, order = logits.sort(descending=True, stable=True)
    totals = ((logits.double() - best) / sampling.temperature).exp().cumsum(-1)
    last = totals.shape[1] - 1
    kept = totals[:, last:]
    if sampling.top_p < 1:
        kept = totals.gather(1, torch.searchsorted(totals, sampling.top_p * kept).clamp(max=last))
    picked = torch.searchsorted(totals, draws * kept, right=True).clamp(max=last)
    return picked if order is None else order.gather(1, picked)
