"""Packing documents into rows, and the order in which training sees them.

A document t1 … tn eod gives the inputs eod t1 … tn and the targets t1 … tn eod. So every token
is scored once, the first from the `eod` that opens its document, and no target is in another document.
"""

from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from hydralm.data.store import TokenStore
from hydralm.data.text_bytes import added_spaces
from hydralm.data.tokenizer import Tokenizer

IGNORE_INDEX = -100


class Batch(NamedTuple):
    tokens: torch.Tensor  # int64 [batch, seq]
    targets: torch.Tensor  # int64 [batch, seq]; IGNORE_INDEX where there is no loss
    doc_ids: torch.Tensor  # int32 [batch, seq]; counts up from 0 in each row
    target_bytes: int  # the UTF-8 bytes that the scored targets stand for; 0 if unknown


class _Run:
    """Some documents of a store, end to end, up to `limit` tokens."""

    def __init__(self, store: TokenStore, documents: np.ndarray, limit: int | None = None) -> None:
        self.store = store
        self.documents = documents
        self.starts = np.append(0, np.cumsum(store.lengths[documents]))
        self.length = min(int(self.starts[-1]), limit) if limit else int(self.starts[-1])

    def copy(self, start: int, tokens: np.ndarray, targets: np.ndarray) -> None:
        """Fill a row from position `start`, as far as the run goes. `tokens` comes filled with eod."""
        count = min(len(targets), self.length - start)
        position = int(self.starts.searchsorted(start, "right")) - 1
        offset, filled = start - int(self.starts[position]), 0
        while filled < count:
            document = self.store.document(self.documents[position])
            piece = document[offset : offset + count - filled]
            targets[filled : filled + len(piece)] = piece
            tokens[filled + 1 : filled + len(piece)] = piece[:-1]
            if offset:
                tokens[filled] = document[offset - 1]
            position, offset, filled = position + 1, 0, filled + len(piece)


def _pack(rows: Sequence[tuple[_Run, int]], seq_len: int, tokenizer: Tokenizer, spaces: int | None) -> Batch:
    """`spaces` of the bytes that the targets spell are not in the text. None leaves the bytes unknown."""
    tokens = np.full((len(rows), seq_len), tokenizer.eod, np.int64)
    targets = np.full_like(tokens, IGNORE_INDEX)
    for row, (run, start) in enumerate(rows):
        run.copy(start, tokens[row], targets[row])
    scored = targets != IGNORE_INDEX
    doc_ids = np.zeros(tokens.shape, np.int32)
    # Padding is one more document, however long it is.
    np.cumsum((tokens[:, 1:] == tokenizer.eod) & scored[:, :-1], axis=1, out=doc_ids[:, 1:])
    target_bytes = 0 if spaces is None else int(tokenizer.token_bytes[targets[scored]].sum()) - spaces
    return Batch(torch.from_numpy(tokens), torch.from_numpy(targets), torch.from_numpy(doc_ids), target_bytes)


class TrainSamples:
    """An endless stream of rows. Row i depends only on the corpus, `seq_len`, `seed` and i."""

    def __init__(
        self,
        stores: Sequence[TokenStore],
        shares: Sequence[Fraction],
        tokenizer: Tokenizer,
        seq_len: int,
        seed: int,
    ) -> None:
        self.seq_len = seq_len
        self._stores = stores
        self._tokenizer = tokenizer
        self._seed = seed
        # Only validation pays for checking each document against its text.
        self._spaces = 0 if tokenizer.keeps_text and not tokenizer.adds_space else None
        self._shares_of_rest = [share / sum(shares[source:]) for source, share in enumerate(shares)]
        # Two epochs per source, since a batch can straddle them.
        self._epoch = lru_cache(maxsize=2 * len(stores))(self._shuffle)

    def batch(self, indices: range) -> Batch:
        return _pack([self._row(index) for index in indices], self.seq_len, self._tokenizer, self._spaces)

    def _row(self, index: int) -> tuple[_Run, int]:
        if index < 0:
            raise IndexError(f"Samples are numbered from 0, not {index}.")
        source, index = self._deal(index)
        epoch, index = divmod(index, self._stores[source].train_tokens // self.seq_len)
        run, order = self._epoch(source, epoch)
        return run, int(order[index]) * self.seq_len

    def _deal(self, index: int) -> tuple[int, int]:
        """A row's source, and its number there. Each source takes evenly spaced rows of those left."""
        for source, share in enumerate(self._shares_of_rest[:-1]):
            taken_before = int(index * share)
            if int((index + 1) * share) > taken_before:
                return source, taken_before
            index -= taken_before
        return len(self._stores) - 1, index

    def _shuffle(self, source: int, epoch: int) -> tuple[_Run, np.ndarray]:
        """Shuffle the documents, then the rows cut from them, so that a long one does not fill a batch."""
        store = self._stores[source]
        # RandomState, because NumPy promises never to change its streams.
        random = np.random.RandomState([*divmod(self._seed % 2**64, 2**32), source, epoch])
        run = _Run(store, random.permutation(store.train_documents))
        return run, random.permutation(run.length // self.seq_len)


class ValidationSamples:
    """Held-out documents with each token scored once. A source's last row is padded."""

    def __init__(
        self,
        stores: Sequence[TokenStore],
        shares: Sequence[Fraction],
        tokenizer: Tokenizer,
        seq_len: int,
        max_tokens: int | None,
    ) -> None:
        self.seq_len = seq_len
        self._tokenizer = tokenizer
        self._rows: list[tuple[_Run, int]] = []
        self._spaces: list[int] = []  # that the tokenizer put before the documents that start in each row
        self._bytes_known = True
        for store, share in zip(stores, shares, strict=True):
            budget = store.validation_tokens if max_tokens is None else max(1, int(max_tokens * share))
            run = _Run(store, _documents_within(store, budget), budget)
            starts = range(0, run.length, seq_len)
            self._rows += [(run, start) for start in starts]
            spaces = added_spaces(store, run.documents, tokenizer) if self._bytes_known else None
            if spaces is None:
                self._bytes_known = False
            else:
                first_rows = run.starts[:-1][spaces > 0] // seq_len
                self._spaces += np.bincount(first_rows, minlength=len(starts)).tolist()

    def __len__(self) -> int:
        return len(self._rows)

    def batch(self, indices: range) -> Batch:
        spaces = sum(self._spaces[index] for index in indices) if self._bytes_known else None
        return _pack([self._rows[index] for index in indices], self.seq_len, self._tokenizer, spaces)


def _documents_within(store: TokenStore, budget: int) -> np.ndarray:
    """Whole held-out documents, taken in order as they fit. If none does, the first has to be cut."""
    documents = store.validation_documents
    taken = []
    for position, length in enumerate(store.lengths[documents].tolist()):
        if length <= budget:
            taken.append(position)
            budget -= length
    return documents[taken or [0]]
