"""Packing documents into rows, for training and for validation.

A document t1 … tn eod gives the inputs eod t1 … tn and the targets t1 … tn eod. So every token
is scored once, the first from the `eod` that opens its document, and no target is in another document.
A conversation is never cut, so its row ends in padding, and only the assistant's tokens are targets.
"""

import copy
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from hydralm.data.order import RowOrder, Stage, rows_by_source
from hydralm.data.packing import PackedOrder, PackedRows
from hydralm.data.store import IGNORE_INDEX, TokenStore
from hydralm.data.stream import TokenStream
from hydralm.data.text_bytes import added_spaces
from hydralm.data.tokenizer import Tokenizer
from hydralm.kernels.documents import PADDING_ID


class Batch(NamedTuple):
    tokens: torch.Tensor  # int64 [batch, seq]
    targets: torch.Tensor  # int64 [batch, seq]; IGNORE_INDEX where there is no loss
    doc_ids: torch.Tensor  # int32 [batch, seq]; counts up from 0 in each row; PADDING_ID after conversations
    target_bytes: int  # the UTF-8 bytes that the scored targets stand for; 0 if unknown


class _Row(NamedTuple):
    stream: TokenStream
    start: int
    length: int  # the rest of the row is padding
    spaces: int | None  # of the bytes that it spells, those that are not in the text; None if unknown


def _pack(rows: Sequence[_Row], seq_len: int, tokenizer: Tokenizer) -> Batch:
    tokens = np.full((len(rows), seq_len), tokenizer.eod, np.int64)
    targets = np.full_like(tokens, IGNORE_INDEX)
    opens, padding = np.zeros((2, *tokens.shape), bool)
    for index, (stream, start, length, _) in enumerate(rows):
        stream.copy(start, tokens[index], targets[index, :length], opens[index])
        if stream.store.scored is None:
            # Token files may have an eod inside a document. Padding is one more document, however long.
            opens[index, : length + 1] |= tokens[index, : length + 1] == tokenizer.eod
        else:
            padding[index, length:] = True
    opens[:, 0] = False
    doc_ids = np.cumsum(opens, axis=1, dtype=np.int32)
    doc_ids[padding] = PADDING_ID
    target_bytes = 0
    if all(row.spaces is not None for row in rows):
        spelled = tokenizer.token_bytes[targets[targets != IGNORE_INDEX]]
        target_bytes = int(spelled.sum()) - sum(row.spaces or 0 for row in rows)
    return Batch(torch.from_numpy(tokens), torch.from_numpy(targets), torch.from_numpy(doc_ids), target_bytes)


def _unchecked_spaces(tokenizer: Tokenizer) -> int | None:
    return 0 if tokenizer.keeps_text and not tokenizer.adds_space else None


class TrainSamples:
    """An endless stream of rows. Row i depends only on the corpus, `seq_len`, `seed` and i.

    A branch numbers its rows from `first_row`, and goes on after the stages that were `read` of each source.
    """

    def __init__(
        self,
        stores: Sequence[TokenStore],
        shares: Sequence[Fraction],
        tokenizer: Tokenizer,
        seq_len: int,
        seed: int,
        read: Sequence[Sequence[Stage]] | None = None,
        first_row: int = 0,
    ) -> None:
        self.seq_len = seq_len
        self._tokenizer = tokenizer
        self._spaces = _unchecked_spaces(tokenizer)  # only validation pays for checking each document
        self._shares_of_rest = [share / sum(shares[source:]) for source, share in enumerate(shares)]
        self._first_row, self._dealt = first_row, rows_by_source(shares, first_row)
        read = read or [[Stage(seq_len, seed, place)] for place in range(len(stores))]
        self._orders = [
            RowOrder(store, stages) if store.scored is None else PackedOrder(store, stages)
            for store, stages in zip(stores, read, strict=True)
        ]

    def batch(self, indices: range) -> Batch:
        return _pack([self._row(index) for index in indices], self.seq_len, self._tokenizer)

    def _row(self, index: int) -> _Row:
        if index < self._first_row:
            raise IndexError(f"Samples are numbered from {self._first_row}, not {index}.")
        source, index = self._deal(index)
        return _Row(*self._orders[source].row(index - self._dealt[source]), self._spaces)

    def _deal(self, index: int) -> tuple[int, int]:
        """A row's source, and its number there, as `rows_by_source` counts them."""
        for source, share in enumerate(self._shares_of_rest[:-1]):
            taken_before = int(index * share)
            if int((index + 1) * share) > taken_before:
                return source, taken_before
            index -= taken_before
        return len(self._orders) - 1, index


class _Sample:
    """What validation scores of one source: up to `budget` tokens, in evenly spaced rows of `stream`."""

    def __init__(self, stream: TokenStream, budget: int, seq_len: int, tokenizer: Tokenizer) -> None:
        self.stream, self.budget = stream, budget
        total = math.ceil(stream.length / seq_len)
        count = min(total, math.ceil(budget / seq_len))
        starts = (2 * np.arange(count) + 1) * total // (2 * count) * seq_len
        lengths = np.minimum(stream.length - starts, np.minimum(seq_len, budget - np.arange(count) * seq_len))
        firsts, lasts = stream.piece_at(starts), stream.piece_at(starts + lengths - 1)
        pieces = np.unique(np.concatenate([np.arange(a, b + 1) for a, b in zip(firsts, lasts, strict=True)]))
        self.documents = len(pieces)
        spaces: list[int | None] = [None] * count
        if (added := added_spaces(stream.store, stream.documents[pieces], tokenizer)) is not None:
            at = stream.starts[pieces[added > 0]]
            spaces = (at.searchsorted(starts + lengths) - at.searchsorted(starts)).tolist()
        self.rows = [
            _Row(stream, *row) for row in zip(starts.tolist(), lengths.tolist(), spaces, strict=True)
        ]
        self.tokens = int(lengths.sum())


class _Conversations:
    """What validation scores of a source of conversations: whole ones, as they fit `budget`."""

    def __init__(self, store: TokenStore, budget: int, seq_len: int, tokenizer: Tokenizer) -> None:
        fitting = store.validation_documents[store.lengths[store.validation_documents] <= seq_len]
        packed = PackedRows(store, _documents_within(store, fitting, budget), seq_len)
        self.stream, self.budget = packed.stream, packed.stream.length
        self.rows = [
            _Row(self.stream, start, end - start, _unchecked_spaces(tokenizer))
            for start, end in pairwise(packed.bounds.tolist())
        ]
        self.documents = len(self.stream.documents)
        targets = (store.targets(index, slice(None)) for index in self.stream.documents)
        self.tokens = sum(int((each != IGNORE_INDEX).sum()) for each in targets)


class ValidationSamples:
    """Held-out documents with no token scored twice. A source's last row is padded.

    Where they exceed `max_tokens`, `spread` takes rows from all over them, and not whole ones as they fit.
    """

    def __init__(
        self,
        stores: Sequence[TokenStore],
        shares: Sequence[Fraction],
        tokenizer: Tokenizer,
        seq_len: int,
        max_tokens: int | None,
        spread: bool = False,
    ) -> None:
        self.seq_len = seq_len
        self._tokenizer = tokenizer
        samples: list[_Sample | _Conversations] = []
        for store, share in zip(stores, shares, strict=True):
            budget = store.validation_tokens if max_tokens is None else max(1, int(max_tokens * share))
            if store.scored is not None:
                samples.append(_Conversations(store, budget, seq_len, tokenizer))
                continue
            if spread:
                stream = TokenStream.whole(store, store.validation_documents)
            else:
                documents = _documents_within(store, store.validation_documents, budget)
                lengths = np.minimum(store.lengths[documents], budget)
                stream = TokenStream(store, documents, np.zeros_like(documents), lengths)
            samples.append(_Sample(stream, budget, seq_len, tokenizer))
        self._take(samples)

    def __len__(self) -> int:
        return len(self._rows)

    def batch(self, indices: range) -> Batch:
        batch = _pack([self._rows[index] for index in indices], self.seq_len, self._tokenizer)
        return batch if self._bytes_known else batch._replace(target_bytes=0)

    def by_source(self) -> list["ValidationSamples"]:
        parts = [copy.copy(self) for _ in self._samples]
        for part, sample in zip(parts, self._samples, strict=True):
            part._take([sample])
        return parts

    def beginnings(self, length: int) -> Iterator[np.ndarray]:
        """Up to `length` pairs of a token and its target from each document, until the budget is spent."""
        for sample in self._samples:
            left, store = sample.budget, sample.stream.store
            for index in sample.stream.documents:
                targets = store.targets(index, slice(min(length, left)))
                yield np.stack([store.document(index)[: len(targets)], targets], axis=1)
                if not (left := left - len(targets)):
                    break

    def _take(self, samples: list[_Sample | _Conversations]) -> None:
        self._samples, self._rows = samples, [row for sample in samples for row in sample.rows]
        self._bytes_known = all(row.spaces is not None for row in self._rows)
        self.tokens = sum(sample.tokens for sample in samples)
        self.documents = sum(sample.documents for sample in samples)


def _documents_within(store: TokenStore, documents: np.ndarray, budget: int) -> np.ndarray:
    """Whole held-out documents, taken in order as they fit. If none does, the first has to be cut."""
    taken = []
    for position, length in enumerate(store.lengths[documents].tolist()):
        if length <= budget:
            taken.append(position)
            budget -= length
    return documents[taken or [0]]
