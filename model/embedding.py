"""From tokens to the first residual streams."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hydralm.kernels.documents import check_doc_ids, document_starts
from hydralm.kernels.gradients import lookup
from hydralm.model.config import EmbeddingConfig
from hydralm.model.ngrams import MatchEmbedding, NGramEmbedding
from hydralm.model.roles import Role
from hydralm.model.states import clear_at_boundary, tracking_documents
from hydralm.model.streams import StreamsConfig, expand_streams

__all__ = ["Embedded", "Embedding", "EmbeddingConfig"]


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
