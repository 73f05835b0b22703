"""From tokens to the first residual streams."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hydralm.common.settings import require, require_positive
from hydralm.kernels.documents import check_doc_ids, document_starts
from hydralm.kernels.gradients import lookup
from hydralm.model.ngrams import MatchEmbedding, NGramEmbedding
from hydralm.model.roles import Role
from hydralm.model.states import clear_at_boundary, tracking_documents
from hydralm.model.streams import StreamsConfig, expand_streams

__all__ = ["Embedded", "Embedding", "EmbeddingConfig"]

MAX_ORDER = 8
MAX_MATCH_WINDOW = 2**21


@dataclass
class EmbeddingConfig:
    norm: bool = False  # an RMS norm without a gain, after the lookup
    tied: bool = False  # the head uses the embedding table
    skip: str = ""  # the letters that add a learned share of the embedding to their output
    ngram_orders: list[int] = field(default_factory=list)  # a hashed table for each: 2 is a bigram table
    ngram_rows: int = 65_536
    ngram_width: int = 64
    match_window: int = 0  # how far back to look for a match of the last tokens; 0 for no match embedding

    def check(self) -> None:
        known = all(2 <= order <= MAX_ORDER for order in self.ngram_orders)
        require(known, "model.embedding.ngram_orders", self.ngram_orders, f"must lie from 2 to {MAX_ORDER}")
        require_positive("model.embedding.ngram_rows", self.ngram_rows)
        require_positive("model.embedding.ngram_width", self.ngram_width)
        fits, fix = 0 <= self.match_window <= MAX_MATCH_WINDOW, f"must be from 0 to {MAX_MATCH_WINDOW:,}"
        require(fits, "model.embedding.match_window", self.match_window, fix)

    @property
    def reach(self) -> int:
        """How many earlier tokens a token's embedding depends on."""
        return max(self.match_window, max(self.ngram_orders, default=1) - 1)


class Embedded(NamedTuple):
    streams: Tensor  # [batch, seq, n, width]
    vectors: Tensor | None  # [batch, seq, width], for the embedding skip
    table: Tensor | None  # for a tied head


class NGramState(NamedTuple):
    history: Tensor  # [batch, reach]: the last tokens plus 1, and 0 before the document


class TrackedNGramState(NGramState):
    """Also holds `last_doc_ids`: see model/states.py."""


def _with_history(tokens: Tensor, doc_ids: Tensor | None, state: NGramState | None) -> tuple[Tensor, Tensor]:
    """The `symbols` and `starts` of model/ngrams.py. `state` is moved on to the end of `tokens`."""
    symbols, starts = tokens + 1, document_starts(doc_ids, tokens).long()
    if state is None:
        return symbols, starts
    clear_at_boundary(state, doc_ids)
    history, length = state.history, tokens.shape[1]
    symbols = torch.cat([history, symbols], dim=1)
    # The first document goes on from the history.
    starts = torch.where(starts == 0, (history == 0).sum(1, keepdim=True), starts + history.shape[1])
    kept = torch.arange(length, symbols.shape[1], device=tokens.device)
    history.copy_(symbols[:, length:] * (kept >= starts[:, -1:]))
    return symbols, starts


class Embedding(nn.Module):
    def __init__(
        self,
        vocab_size: int,
        width: int,
        config: EmbeddingConfig,
        streams: StreamsConfig,
        dtype: torch.dtype,
        std: float,
    ) -> None:
        super().__init__()
        self.config, self.streams, self.dtype, self.std = config, streams, dtype, std
        self.weight = nn.Parameter(torch.empty(vocab_size, width))
        tables = config.ngram_orders, config.ngram_rows, config.ngram_width
        self.ngrams = NGramEmbedding(width, *tables) if config.ngram_orders else None
        self.matches = MatchEmbedding(vocab_size, width, config.match_window) if config.match_window else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.std)
        for part in (self.ngrams, self.matches):
            if part is not None:
                part.reset_parameters()

    def parameter_roles(self) -> dict[str, Role]:
        return {"weight": Role("head" if self.config.tied else "embedding")}

    def new_state(self, batch_size: int) -> NGramState | None:
        if not self.config.reach:
            return None
        history = torch.zeros(batch_size, self.config.reach, dtype=torch.int64, device=self.weight.device)
        return tracking_documents(TrackedNGramState(history))

    def forward(
        self, tokens: Tensor, doc_ids: Tensor | None = None, state: NGramState | None = None
    ) -> Embedded:
        if tokens.dim() != 2:
            raise ValueError(f"tokens must be [batch, seq], not {list(tokens.shape)}")
        check_doc_ids(doc_ids, tokens)
        x = lookup(tokens, self.weight, self.weight.dtype)
        if self.config.norm:
            x = F.rms_norm(x.to(torch.promote_types(x.dtype, torch.float32)), x.shape[-1:], eps=1e-10)
        x = x.to(self.dtype)
        if self.config.reach:
            symbols, starts = _with_history(tokens, doc_ids, state)
            for part in (self.ngrams, self.matches):
                if part is not None:
                    x = x + part(symbols, starts, self.dtype)
        table = None
        if self.config.tied:
            # In training a copy, since FSDP frees the gathered table as soon as this returns.
            table = self.weight.clone() if self.training else self.weight
        return Embedded(expand_streams(x, self.streams), x if self.config.skip else None, table)
