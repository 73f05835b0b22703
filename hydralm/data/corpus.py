"""A prepared corpus: its sources' tokens, their shares, and the tokenizer."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from hydralm.common.errors import UserError
from hydralm.data.cache import digest
from hydralm.data.order import Position, advanced
from hydralm.data.packing import PackedRows
from hydralm.data.readers.reading import describe_skipped
from hydralm.data.samples import TrainSamples, ValidationSamples
from hydralm.data.store import TokenStore
from hydralm.data.tokenizer import Tokenizer

_TYPICAL_BYTES_PER_TOKEN = 4


class Corpus:
    """What `prepare` returns. Without `weights`, sources are blended by their size."""

    def __init__(
        self, stores: Sequence[TokenStore], weights: Sequence[float] | None, tokenizer: Tokenizer
    ) -> None:
        self.tokenizer = tokenizer
        self._stores = stores
        # Through str, 0.3 and 0.1 are exactly the blend that 3 and 1 are.
        parts = [Fraction(str(part)) for part in weights or [max(1, s.train_tokens) for s in stores]]
        self._shares = [part / sum(parts) for part in parts]

    @property
    def fingerprint(self) -> str:
        """Equal when the tokens, the tokenizer, the split and the blend are, wherever the files lie."""
        sources = [
            ([shard.content for shard in store.shards], float(store.validation_fraction), str(share))
            for store, share in zip(self._stores, self._shares, strict=True)
        ]
        return digest(self.tokenizer.fingerprint, sources)

    @property
    def shares(self) -> dict[str, Fraction]:
        """Each source's, under a key that follows its tokens and not its path or its place in the blend."""
        contents = [digest([shard.content for shard in store.shards]) for store in self._stores]
        keys = [f"{content}-{contents[:place].count(content)}" for place, content in enumerate(contents)]
        return dict(zip(keys, self._shares, strict=True))

    @property
    def train_tokens(self) -> int:
        return sum(store.train_tokens for store in self._stores)

    def describe(self) -> str:
        lines = []
        for store, share in zip(self._stores, self._shares, strict=True):
            name = store.name if len(self._stores) == 1 else f"{store.name} ({float(share):.1%} of the blend)"
            lines.append(
                f"{name}: {store.train_tokens:,} tokens in {len(store.train_documents):,} documents, and "
                f"{store.validation_tokens:,} in {len(store.validation_documents):,} held out."
                + (
                    ""
                    if store.scored is None
                    else f" The assistant wrote {store.scored.mean():.0%} of the tokens."
                )
                + describe_skipped(store.skipped)
            )
        vocabulary = f"Vocabulary of {self.tokenizer.vocab_size:,}, end of document {self.tokenizer.eod}"
        if not self.tokenizer.has_text:
            vocabulary += ", as the ids suggest. Set data.tokenizer to get text and bits per byte"
        return "\n".join([*lines, vocabulary + "."])

    def overlong(self, seq_len: int) -> int:
        """How many conversations are left out, because they do not fit in a row."""
        return sum(int((store.lengths > seq_len).sum()) for store in self._stores if store.scored is not None)

    def describe_packing(self, seq_len: int) -> str:
        """A line for each source of conversations."""
        lines = []
        for store in (store for store in self._stores if store.scored is not None):
            rows = PackedRows(store, store.train_documents, seq_len)
            fill = rows.stream.length / max(1, len(rows) * seq_len)
            lines.append(
                f"{store.name}: {len(rows):,} rows, {fill:.1%} full. Left out "
                f"{(store.lengths > seq_len).sum():,} of {len(store.lengths):,} conversations as overlong. "
                f"The longest has {store.lengths.max():,} tokens."
            )
        return "\n".join(lines)

    def unigram_entropy(self) -> float:
        """The loss, in nats, of predicting each token from its frequency in the blend."""
        frequencies = sum(
            float(share) * store.frequencies(self.tokenizer.vocab_size)
            for store, share in zip(self._stores, self._shares, strict=True)
        )
        seen = np.extract(frequencies > 0, frequencies)
        return float(-(seen * np.log(seen)).sum())

    def tokens_read(self, position: Position) -> list[int]:
        """Of each source."""
        return [sum(stage.tokens for stage in position.get(key, ())) for key in self.shares]

    def epochs(self, tokens: int, after: Position | None = None, seq_len: int | None = None) -> float:
        """How many times a run of `tokens` goes through its most repeated source.

        With `seq_len`, conversations count as the rows that they fill.
        """
        sizes = [
            len(PackedRows(store, store.train_documents, seq_len)) * seq_len
            if seq_len and store.scored is not None
            else store.train_tokens
            for store in self._stores
        ]
        return max(
            float((read + tokens * share) / size) if size else math.inf
            for size, share, read in zip(sizes, self._shares, self.tokens_read(after or {}), strict=True)
        )

    def train_samples(
        self, seq_len: int, seed: int, *, after: Position | None = None, first_row: int = 0
    ) -> TrainSamples:
        """A branch goes on `after` what its trunk has read, and numbers its rows from `first_row`."""
        for store in self._stores:
            if store.validation_fraction == 1:
                raise UserError("data.validation_fraction=1 leaves nothing to train on. Lower it.")
            if store.scored is not None:
                _require_a_conversation(store, store.train_documents, seq_len, "to train on")
            elif store.train_tokens < seq_len:
                missing = seq_len - store.train_tokens
                raise UserError(
                    f"{store.name} is too small: it has {store.train_tokens:,} tokens to train on, and one "
                    f"sequence takes {seq_len:,}. Add at least {missing:,} tokens (about "
                    f"{missing * _TYPICAL_BYTES_PER_TOKEN:,} bytes of text), or lower train.seq_len."
                )
        position = advanced(after or {}, self.shares, range(0), seq_len, seed)
        read = [position[key] for key in self.shares]
        return TrainSamples(self._stores, self._shares, self.tokenizer, seq_len, seed, read, first_row)

    def validation_samples(
        self, seq_len: int, max_tokens: int | None = None, *, spread: bool = False
    ) -> ValidationSamples:
        """At most `max_tokens` held-out tokens, divided between the sources by their shares."""
        for store in self._stores:
            if store.scored is not None:
                _require_a_conversation(store, store.validation_documents, seq_len, "held out")
            elif not store.validation_tokens:
                raise UserError(
                    f"{store.name} is too small: it has one distinct document, and validation holds out "
                    f"whole documents. At least 2 are needed, with {seq_len:,} tokens (about "
                    f"{seq_len * _TYPICAL_BYTES_PER_TOKEN:,} bytes of text) left to train on. "
                    "data.text_unit=passage, paragraph or line divides plain text into more documents."
                )
        return ValidationSamples(self._stores, self._shares, self.tokenizer, seq_len, max_tokens, spread)


def _require_a_conversation(store: TokenStore, documents: np.ndarray, seq_len: int, purpose: str) -> None:
    if not len(documents):
        raise UserError(f"{store.name} is too small: at least 2 distinct conversations are needed.")
    if (shortest := store.lengths[documents].min()) > seq_len:
        raise UserError(
            f"{store.name} has no conversation {purpose} that fits in a row of {seq_len:,} tokens. The "
            f"shortest has {shortest:,}, and the longest {store.lengths.max():,}. Raise train.seq_len."
        )
