"""From logits to tokens, in static shapes and with no random state: a CUDA graph can hold it."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from hydralm.common.settings import require, require_non_negative, require_positive

MAX_TOKENS = 256  # unless the caller says otherwise
MAX_TOKENS_LIMIT = 1_000_000  # the key/value cache and the random numbers are allocated up front
NO_TOKEN = -1  # what a row of logits that are not finite gives


@dataclass(frozen=True)
class Sampling:
    """How each token is chosen. The temperature applies first, then top-k, then top-p."""

    temperature: float = 1.0  # 0 always takes the likeliest token
    top_k: int | None = None  # keep only this many of the likeliest
    top_p: float = 1.0  # keep only the fewest whose probabilities add up to this
    seed: int | None = None  # None gives new text every time

    def __post_init__(self) -> None:
        require_non_negative("temperature", self.temperature)
        require(self.top_k is None or self.top_k >= 1, "top_k", self.top_k, "must be at least 1")
        require(0 < self.top_p <= 1, "top_p", self.top_p, "must be above 0 and at most 1")
        require_non_negative("seed", self.seed or 0)


@dataclass(frozen=True)
class ConstrainedSampling(Sampling):
    """Never chooses a banned token. Change `banned` in place: a CUDA graph holds its address."""

    banned: Tensor = field(kw_only=True)  # bool [batch, vocabulary]


def check_max_tokens(max_tokens: int) -> None:
    require_positive("max_tokens", max_tokens)
    require(max_tokens <= MAX_TOKENS_LIMIT, "max_tokens", max_tokens, f"must be at most {MAX_TOKENS_LIMIT:,}")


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
