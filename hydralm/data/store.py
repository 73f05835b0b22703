"""The tokens of one source, split into training and held-out documents."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from hydralm.data.flat import FlatFile
from hydralm.data.indexed import IndexedFile
from hydralm.data.split import held_out

COUNTS_FILE = "counts.npy"
IGNORE_INDEX = -100


@dataclass(frozen=True)
class Shard:
    """A token file, and what the cache knows about it."""

    file: IndexedFile | FlatFile
    counts: np.ndarray  # how often each id occurs
    content: str  # a hash of the tokens and their division into documents

    @classmethod
    def open(cls, file: IndexedFile | FlatFile, entry: Path, content: str) -> "Shard":
        return cls(file, np.load(entry / COUNTS_FILE), content)


@dataclass(frozen=True)
class TokenStore:
    """Documents are numbered through the shards, in order."""

    name: str
    shards: Sequence[Shard]
    keys: np.ndarray
    validation_fraction: float
    skipped: Mapping[str, int]
    hashed_documents: int  # the keys of this many first documents are hashes of their whole text
    scored: np.ndarray | None = None  # of conversations, which have one shard: is each token a target?

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.concatenate([np.diff(shard.file.bounds) for shard in self.shards])

    @cached_property
    def train_documents(self) -> np.ndarray:
        return np.flatnonzero(~self._held_out)

    @cached_property
    def validation_documents(self) -> np.ndarray:
        """In the order of their keys, so that any number of the first ones is a fair sample."""
        documents = np.flatnonzero(self._held_out)
        return documents[np.argsort(self.keys[documents], kind="stable")]

    @cached_property
    def validation_tokens(self) -> int:
        return int(self.lengths[self._held_out].sum())

    @cached_property
    def train_tokens(self) -> int:
        return int(self.lengths.sum()) - self.validation_tokens

    def document(self, index: int) -> np.ndarray:
        shard = int(self._first_documents.searchsorted(index, "right")) - 1
        file, local = self.shards[shard].file, index - self._first_documents[shard]
        return file.tokens[file.bounds[local] : file.bounds[local + 1]]

    def targets(self, index: int, span: slice) -> np.ndarray:
        """Part of a document, with IGNORE_INDEX for the tokens that are not scored."""
        tokens = self.document(index)[span].astype(np.int64)
        if self.scored is not None:
            start, end = self.shards[0].file.bounds[index : index + 2]
            tokens[~self.scored[start:end][span]] = IGNORE_INDEX
        return tokens

    def frequencies(self, vocab_size: int) -> np.ndarray:
        counts = sum(np.pad(shard.counts, (0, vocab_size - len(shard.counts))) for shard in self.shards)
        return counts / np.sum(counts)

    @cached_property
    def _held_out(self) -> np.ndarray:
        return held_out(self.keys, self.validation_fraction)

    @cached_property
    def _first_documents(self) -> np.ndarray:
        return np.cumsum([0] + [len(shard.file.bounds) - 1 for shard in self.shards[:-1]])
