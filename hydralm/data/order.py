"""The order in which training reads one source, and how a branch goes on with what is still unread."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache

import numpy as np

from hydralm.data.store import TokenStore
from hydralm.data.stream import TokenStream


@dataclass(frozen=True)
class Stage:
    """So many tokens of a source, read in one order."""

    seq_len: int
    seed: int
    place: int  # of the source in its blend
    tokens: int = 0

    def random(self, epoch: int) -> np.random.RandomState:
        # RandomState, because NumPy promises never to change its streams.
        return np.random.RandomState([*divmod(self.seed % 2**64, 2**32), self.place, epoch])


# For each source, by `Corpus.shares`' key, all that has been read of it.
Position = Mapping[str, Sequence[Stage]]


def rows_by_source(shares: Sequence[Fraction], rows: int) -> list[int]:
    """How many of a blend's first `rows` each source gives. Each takes evenly spaced rows of those left."""
    counts: list[int] = []
    for place, share in enumerate(shares):
        counts.append(int((rows - sum(counts)) * share / sum(shares[place:])))
    return counts


def advanced(
    position: Position, shares: Mapping[str, Fraction], rows: range, seq_len: int, seed: int
) -> dict[str, Sequence[Stage]]:
    """The position after these rows of a blend."""
    before, after = (rows_by_source(list(shares.values()), end) for end in (rows.start, rows.stop))
    return dict(position) | {
        key: _followed_by(position.get(key, ()), Stage(seq_len, seed, place, (stop - start) * seq_len))
        for place, (key, start, stop) in enumerate(zip(shares, before, after, strict=True))
    }


def _followed_by(stages: Sequence[Stage], stage: Stage) -> list[Stage]:
    """A stage in the same order as the last one just makes it longer."""
    stages = [each for each in stages if each.tokens]
    if stages and replace(stages[-1], tokens=stage.tokens) == stage:
        return [*stages[:-1], replace(stage, tokens=stages[-1].tokens + stage.tokens)]
    return [*stages, stage]


class RowOrder:
    """An endless sequence of rows. It finishes the epoch that `stages` began, and then starts new ones."""

    def __init__(self, store: TokenStore, stages: Sequence[Stage]) -> None:
        *earlier, self._stage = stages
        self._store = store
        # Two epochs, since a batch can straddle them.
        self._epoch = lru_cache(maxsize=2)(self._shuffle)
        self._unread: TokenStream | None
        self._first_epoch, self._unread = RowOrder(store, earlier)._left_over() if earlier else (0, None)

    def row(self, index: int) -> tuple[TokenStream, int, int]:
        """A stream, and the row's start and length in it. Row 0 is the first after the stages."""
        epoch, index = self._locate(index)
        stream, order = self._epoch(epoch)
        return stream, int(order[index]) * self._stage.seq_len, self._stage.seq_len

    def _locate(self, index: int) -> tuple[int, int]:
        seq_len = self._stage.seq_len
        index += self._stage.tokens // seq_len
        per_epoch = self._store.train_tokens // seq_len
        in_first = per_epoch if self._unread is None else self._unread.length // seq_len
        if index < in_first:
            return self._first_epoch, index
        epochs, index = divmod(index - in_first, per_epoch)
        return self._first_epoch + 1 + epochs, index

    def _left_over(self) -> tuple[int, TokenStream]:
        epoch, read = self._locate(0)
        stream, order = self._epoch(epoch)
        return epoch, stream.without_rows(order[:read], self._stage.seq_len)

    def _shuffle(self, epoch: int) -> tuple[TokenStream, np.ndarray]:
        """Shuffle the documents, then the rows cut from them, so that a long one does not fill a batch."""
        stage, stream = self._stage, self._unread
        random = stage.random(epoch)
        if stream is None or epoch != self._first_epoch:
            stream = TokenStream.whole(self._store, random.permutation(self._store.train_documents))
            return stream, random.permutation(stream.length // stage.seq_len)
        # Rows that were read have left gaps. Those with the fewest have the longest contexts, and come first.
        order = random.permutation(stream.length // stage.seq_len)
        rows, columns = np.divmod(stream.starts[:-1][stream.offsets > 0], stage.seq_len)
        gaps = np.bincount(rows[columns > 0], minlength=len(order))
        return stream, order[np.argsort(gaps[order], kind="stable")]
