"""Embeddings of a token's context: the n-grams that end in it, and what followed them earlier on.

Both read `symbols` [batch, history + seq], which are tokens plus 1, and give vectors for the last `seq`.
`starts` [batch, seq] are the indices in `symbols` at which those tokens' documents begin.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hydralm.kernels.gradients import lookup
from hydralm.model.linear import Linear
from hydralm.model.roles import Role

# The hashes are polynomials in the symbols. Stored tables depend on these numbers.
HASH_MODULUS = 2**31 - 1
HASH_BASE = 1_103_515_245
MATCH_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16)


def _shifted(symbols: Tensor, back: int) -> Tensor:
    return F.pad(symbols, (back, 0))[:, : symbols.shape[1]]


def _positions(symbols: Tensor, starts: Tensor) -> Tensor:
    return torch.arange(symbols.shape[1] - starts.shape[1], symbols.shape[1], device=symbols.device)


class NGramEmbedding(nn.Module):
    """Each table is looked up by a hash of the last few tokens of the document, and they are projected."""

    def __init__(self, width: int, orders: Sequence[int], rows: int, row_width: int) -> None:
        super().__init__()
        self.orders, self.rows = tuple(orders), rows
        self.weight = nn.Parameter(torch.empty(len(orders) * rows, row_width))
        self.projection = Linear(len(orders) * row_width, width)

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        self.projection.reset_parameters()

    def parameter_roles(self) -> dict[str, Role]:
        return {"weight": Role("table")}

    def forward(self, symbols: Tensor, starts: Tensor, dtype: torch.dtype) -> Tensor:
        seen, first = _positions(symbols, starts) - starts, symbols.shape[1] - starts.shape[1]
        earlier = [_shifted(symbols, back)[:, first:] * (seen >= back) for back in range(max(self.orders))]
        rows = []
        for table, order in enumerate(self.orders):
            code = torch.zeros_like(earlier[0])
            for symbol in earlier[:order]:
                code = (code + symbol) * (HASH_BASE + 2 * table) % HASH_MODULUS
            rows.append(code % self.rows + table * self.rows)
        return self.projection(lookup(torch.stack(rows, dim=-1), self.weight, dtype).flatten(2))


class MatchEmbedding(nn.Module):
    """The token that followed the longest earlier match of the last tokens: an induction head's answer.

    Its vector is scaled and shifted according to the kind of match: how long it is, and whether the latest
    match of one token agrees.
    """

    def __init__(self, vocab_size: int, width: int, window: int) -> None:
        super().__init__()
        self.window = window
        self.weight = nn.Parameter(torch.empty(vocab_size, width))
        self.gain, self.bias = (nn.Parameter(torch.empty(2 * len(MATCH_LENGTHS), width)) for _ in range(2))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.ones_(self.gain)
        nn.init.zeros_(self.bias)

    def parameter_roles(self) -> dict[str, Role]:
        return dict.fromkeys(("weight", "gain", "bias"), Role("table"))

    def forward(self, symbols: Tensor, starts: Tensor, dtype: torch.dtype) -> Tensor:
        followers = match_followers(symbols, starts, self.window)
        longest = (followers > 0).sum(-1, keepdim=True) - 1
        follower = followers.gather(-1, longest.clamp(min=0))
        kind = 2 * longest + (follower == followers[..., :1])
        # A product, since a lookup's gradient would send every token to the same few rows. No match is all 0.
        one_hot = (kind == torch.arange(len(self.gain), device=kind.device)).to(dtype)
        # For the same reason, tokens without a match take different rows, which the product then zeroes.
        unused = _positions(symbols, starts) % len(self.weight)
        vectors = lookup(torch.where(follower[..., 0] > 0, follower[..., 0] - 1, unused), self.weight, dtype)
        return vectors * (one_hot @ self.gain.to(dtype)) + one_hot @ self.bias.to(dtype)


def match_followers(symbols: Tensor, starts: Tensor, window: int) -> Tensor:
    """[batch, seq, lengths]: the symbol after the latest earlier match of each length, or 0 without one.

    A match lies within the document, and starts at most `window` tokens back.
    """
    code, codes = torch.zeros_like(symbols), []
    for back in range(max(MATCH_LENGTHS)):
        code = (
            code * HASH_BASE + _shifted(symbols, back)
        ) & HASH_MODULUS  # a mask is quicker than a division
        if back + 1 in MATCH_LENGTHS:
            codes.append(code.int())
    # A stable sort puts each n-gram right after its latest match.
    keys, order = torch.stack(codes, dim=1).sort(stable=True)
    ends = F.pad(order[..., :-1].where(keys[..., 1:] == keys[..., :-1], -1), (1, 0), value=-1)
    ends = torch.empty_like(ends).scatter(-1, order, ends)[..., symbols.shape[1] - starts.shape[1] :]
    earliest = starts.maximum(_positions(symbols, starts) - window)
    followers = [
        symbols.gather(1, end + 1) * (end + 1 - length >= earliest)
        for length, end in zip(MATCH_LENGTHS, ends.unbind(1), strict=True)
    ]
    return torch.stack(followers, dim=-1)
