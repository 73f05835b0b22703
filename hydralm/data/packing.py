"""Packing conversations into rows whole, and the order in which training reads those rows."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from hydralm.data.order import Stage
from hydralm.data.store import TokenStore
from hydralm.data.stream import TokenStream


class PackedRows:
    """Row i is `stream` from `bounds[i]` to `bounds[i + 1]`. Documents longer than a row are left out."""

    def __init__(self, store: TokenStore, documents: np.ndarray, seq_len: int) -> None:
        documents = documents[store.lengths[documents] <= seq_len]
        rows = _best_fit(store.lengths[documents], seq_len)
        order = np.argsort(rows, kind="stable")
        self._rows = rows[order]
        self.stream = TokenStream.whole(store, documents[order])
        self.bounds = self.stream.starts[np.append(0, np.cumsum(np.bincount(rows)))]

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def documents_in(self, rows: np.ndarray) -> np.ndarray:
        return self.stream.documents[np.isin(self._rows, rows)]


def _best_fit(lengths: np.ndarray, seq_len: int) -> np.ndarray:
    """Each document's row. From the longest down, each goes to the fullest row that has room for it."""
    rows, count = np.empty(len(lengths), np.int64), 0
    rows_with_room: dict[int, list[int]] = defaultdict(list)
    rooms: list[int] = []  # the keys that have rows, sorted
    order = np.argsort(-lengths, kind="stable")
    for index, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        if (place := bisect_left(rooms, length)) == len(rooms):
            row, room, count = count, seq_len, count + 1
        else:
            row = rows_with_room[room := rooms[place]].pop()
            if not rows_with_room[room]:
                del rooms[place]
        if not rows_with_room[room - length]:
            insort(rooms, room - length)
        rows_with_room[room - length].append(row)
        rows[index] = row
    return rows


class PackedOrder:
    """As `RowOrder`. Documents are isolated, so rows are packed once and each epoch only shuffles them."""

    def __init__(self, store: TokenStore, stages: Sequence[Stage]) -> None:
        *earlier, self._stage = stages
        self._all = self._first = PackedRows(store, store.train_documents, self._stage.seq_len)
        self._epoch = lru_cache(maxsize=2)(self._shuffle)
        self._first_epoch = 0
        if earlier:
            self._first_epoch, unread = PackedOrder(store, earlier)._left_over()
            self._first = PackedRows(store, unread, self._stage.seq_len)

    def row(self, index: int) -> tuple[TokenStream, int, int]:
        """A stream, and the row's start and length in it."""
        epoch, index = self._locate(index)
        rows, order = self._epoch(epoch)
        start, end = rows.bounds[order[index] :][:2].tolist()
        return rows.stream, start, end - start

    def _locate(self, index: int) -> tuple[int, int]:
        index += self._stage.tokens // self._stage.seq_len
        if index < len(self._first):
            return self._first_epoch, index
        epochs, index = divmod(index - len(self._first), len(self._all))
        return self._first_epoch + 1 + epochs, index

    def _left_over(self) -> tuple[int, np.ndarray]:
        epoch, read = self._locate(0)
        rows, order = self._epoch(epoch)
        return epoch, rows.documents_in(order[read:])

    def _shuffle(self, epoch: int) -> tuple[PackedRows, np.ndarray]:
        rows = self._first if epoch == self._first_epoch else self._all
        return rows, self._stage.random(epoch).permutation(len(rows))
