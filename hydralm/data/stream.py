"""Documents of a store, or pieces of them, end to end."""

import numpy as np

from hydralm.data.store import TokenStore


class TokenStream:
    """Piece i is `lengths[i]` tokens of `documents[i]`, from `offsets[i]` on."""

    def __init__(
        self, store: TokenStore, documents: np.ndarray, offsets: np.ndarray, lengths: np.ndarray
    ) -> None:
        self.store = store
        self.documents = documents
        self.offsets = offsets
        self.starts = np.append(0, np.cumsum(lengths))
        self.length = int(self.starts[-1])

    @classmethod
    def whole(cls, store: TokenStore, documents: np.ndarray) -> "TokenStream":
        return cls(store, documents, np.broadcast_to(0, len(documents)), store.lengths[documents])

    def piece_at(self, positions: np.ndarray | int) -> np.ndarray:
        return self.starts.searchsorted(positions, "right") - 1

    def copy(self, start: int, tokens: np.ndarray, targets: np.ndarray, opens: np.ndarray) -> None:
        """Fill `targets` from position `start`. `tokens` comes filled with eod; `opens` marks each piece."""
        position = int(self.piece_at(start))
        skipped, filled = start - int(self.starts[position]), 0
        while filled < len(targets):
            document = self.store.document(index := self.documents[position])
            offset = int(self.offsets[position]) + skipped
            count = min(
                int(self.starts[position + 1] - self.starts[position]) - skipped, len(targets) - filled
            )
            if count:
                targets[filled : filled + count] = self.store.targets(index, slice(offset, offset + count))
                tokens[filled + 1 : filled + count] = document[offset : offset + count - 1]
                opens[filled] = True
                if offset:
                    tokens[filled] = document[offset - 1]
            position, skipped, filled = position + 1, 0, filled + count

    def without_rows(self, rows: np.ndarray, seq_len: int) -> "TokenStream":
        """What is left once these rows of `seq_len` are cut out. Adjacent text stays in one piece."""
        kept = np.ones(self.length // seq_len + 1, bool)
        kept[rows] = False
        edges = np.union1d(self.starts, (np.flatnonzero(np.diff(kept)) + 1) * seq_len)
        wanted = kept[edges[:-1] // seq_len]
        firsts = edges[:-1][wanted]
        pieces = self.piece_at(firsts)
        offsets = self.offsets[pieces] + firsts - self.starts[pieces]
        return TokenStream(self.store, self.documents[pieces], offsets, np.diff(edges)[wanted])
