"""From tokens to the first residual streams."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hydralm.common.settings import require, require_positive
from hydralm.kernels.documents import check_doc_ids, document_starts
from hydralm.kernels.gradients import lookup
from hydralm.model.linear import Linear
from hydralm.model.roles import Role
from hydralm.model.states import clear_at_boundary, tracking_documents
from hydralm.model.streams import StreamsConfig, expand_streams

__all__ = ["Embedded", "Embedding", "EmbeddingConfig"]

MAX_ORDER = 8
# The hash is a polynomial in the tokens modulo this prime. Stored tables depend on both numbers.
HASH_MODULUS = 2**31 - 1
HASH_BASE = 1_103_515_245


@dataclass
class EmbeddingConfig:
    norm: bool = False  # an RMS norm without a gain, after the lookup
    tied: bool = False  # the head uses the embedding table
    skip: str = ""  # the letters that add a learned share of the embedding to their output
    ngram_orders: list[int] = field(default_factory=list)  # a hashed table for each: 2 is a bigram table
    ngram_rows: int = 65_536
    ngram_width: int = 64

    def check(self) -> None:
        known = all(2 <= order <= MAX_ORDER for order in self.ngram_orders)
        require(known, "model.embedding.ngram_orders", self.ngram_orders, f"must lie from 2 to {MAX_ORDER}")
        require_positive("model.embedding.ngram_rows", self.ngram_rows)
        require_positive("model.embedding.ngram_width", self.ngram_width)


class Embedded(NamedTuple):
    streams: Tensor  # [batch, seq, n, width]
    vectors: Tensor | None  # [batch, seq, width], for the embedding skip
    table: Tensor | None  # for a tied head


class NGramState(NamedTuple):
    history: Tensor  # [batch, reach]: the last tokens plus 1, and 0 before the document


class TrackedNGramState(NGramState):
    """Also holds `last_doc_ids`: see model/states.py."""


class NGramEmbedding(nn.Module):
    """Each table is looked up by a hash of the last few tokens of the document, and they are projected."""

    def __init__(self, width: int, config: EmbeddingConfig) -> None:
        super().__init__()
        self.orders, self.rows = tuple(config.ngram_orders), config.ngram_rows
        self.reach = max(self.orders) - 1
        self.weight = nn.Parameter(torch.empty(len(self.orders) * self.rows, config.ngram_width))
        self.projection = Linear(len(self.orders) * config.ngram_width, width)

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        self.projection.reset_parameters()

    def parameter_roles(self) -> dict[str, Role]:
        return {"weight": Role("table")}

    def forward(
        self, tokens: Tensor, doc_ids: Tensor | None, state: NGramState | None, dtype: torch.dtype
    ) -> Tensor:
        """`state` holds the symbols before `tokens`, and is moved on to their end."""
        clear_at_boundary(state, doc_ids)
        history = None if state is None else state.history
        length, reach = tokens.shape[1], self.reach
        symbols = tokens + 1  # 0 stands for anything before the document
        symbols = F.pad(symbols, (reach, 0)) if history is None else torch.cat([history, symbols], dim=1)
        starts = document_starts(doc_ids, tokens)
        # The first document goes on from the history.
        seen = torch.where(starts == 0, reach, torch.arange(length, device=tokens.device) - starts)
        earlier = [symbols[:, reach - back :][:, :length] * (seen >= back) for back in range(reach + 1)]
        if history is not None:
            history.copy_(torch.stack([each[:, -1] for each in reversed(earlier[:reach])], dim=1))

        rows = []
        for table, order in enumerate(self.orders):
            code = torch.zeros_like(tokens)
            for symbol in earlier[:order]:
                code = (code + symbol) * (HASH_BASE + 2 * table) % HASH_MODULUS
            rows.append(code % self.rows + table * self.rows)
        return self.projection(lookup(torch.stack(rows, dim=-1), self.weight, dtype).flatten(2))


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
        self.ngrams = NGramEmbedding(width, config) if config.ngram_orders else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.std)
        if self.ngrams is not None:
            self.ngrams.reset_parameters()

    def parameter_roles(self) -> dict[str, Role]:
        return {"weight": Role("head" if self.config.tied else "embedding")}

    def new_state(self, batch_size: int) -> NGramState | None:
        if self.ngrams is None:
            return None
        history = torch.zeros(batch_size, self.ngrams.reach, dtype=torch.int64, device=self.weight.device)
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
        if self.ngrams is not None:
            x = x + self.ngrams(tokens, doc_ids, state, self.dtype)
        table = None
        if self.config.tied:
            # In training a copy, since FSDP frees the gathered table as soon as this returns.
            table = self.weight.clone() if self.training else self.weight
        return Embedded(expand_streams(x, self.streams), x if self.config.skip else None, table)
