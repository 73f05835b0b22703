"""Turning a source of text into a cache entry of tokens, a batch at a time."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from hydralm.common.console import track
from hydralm.common.files import checksum
from hydralm.data.cache import Cache, Facts, digest
from hydralm.data.chat_format import ChatFormat
from hydralm.data.indexed import IndexedFile, token_type, write_index
from hydralm.data.readers.conversations import Conversation
from hydralm.data.sources import TextSource
from hydralm.data.split import KEY_TYPE, text_key
from hydralm.data.store import COUNTS_FILE, Shard, TokenStore
from hydralm.data.tokenizer import Tokenizer

_PREFIX = "tokens"
_KEYS_FILE = "keys.u64"
_SCORED_FILE = "scored.u8"
_BATCH_CHARACTERS = min(os.cpu_count() or 1, 32) * 500_000
# What a document costs in memory beside its text, in characters: it keeps batches of tiny ones small.
_DOCUMENT_OVERHEAD = 100


class _Encoded(NamedTuple):
    tokens: np.ndarray  # end to end, with eod after each document
    lengths: np.ndarray
    keys: np.ndarray
    scored: np.ndarray | None = None  # of conversations, which need not end with eod

    def cut(self, limit: int, eod: int) -> "_Encoded":
        """The first `limit` tokens, of which the last ends a document. A conversation is kept whole."""
        ends = np.cumsum(self.lengths)
        count = int(ends.searchsorted(limit)) + 1
        if self.scored is not None:
            end = ends[count - 1]
            return _Encoded(self.tokens[:end], self.lengths[:count], self.keys[:count], self.scored[:end])
        lengths = np.diff(np.minimum(ends[:count], limit), prepend=0)
        return _Encoded(np.append(self.tokens[: limit - 1], eod), lengths, self.keys[:count])


def tokenize(
    source: TextSource, tokenizer: Tokenizer, validation_fraction: float, cache: Cache
) -> TokenStore:
    key = [source.content_key, tokenizer.fingerprint, *[tokenizer.chat_template] * source.is_chat]
    entry, facts = cache.entry("tokens", key, partial(_write_entry, source, tokenizer))
    shard = Shard.open(IndexedFile(entry / _PREFIX), entry, facts["content"])
    keys = np.fromfile(entry / _KEYS_FILE, KEY_TYPE)
    last_is_cut = len(shard.file.tokens) == source.config.max_tokens
    skipped = {**facts["skipped"], **source.skipped_files}
    scored = np.asarray(np.memmap(entry / _SCORED_FILE, bool, "r")) if source.is_chat else None
    hashed = 0 if source.is_chat else len(keys) - last_is_cut
    return TokenStore(source.name, [shard], keys, validation_fraction, skipped, hashed, scored)


def _write_entry(source: TextSource, tokenizer: Tokenizer, entry: Path) -> Facts:
    dtype = token_type(tokenizer.vocab_size)
    counts = np.zeros(tokenizer.vocab_size, np.int64)
    tokens_hash, keys_hash = hashlib.sha256(), hashlib.sha256()
    with (
        (entry / f"{_PREFIX}.bin").open("wb") as tokens_file,
        (entry / _KEYS_FILE).open("wb") as keys_file,
        tempfile.TemporaryFile(dir=entry) as lengths_file,
        closing(_encode_source(source, tokenizer)) as batches,
    ):
        for batch in batches:
            tokens, keys = batch.tokens.astype(dtype).tobytes(), batch.keys.tobytes()
            tokens_file.write(tokens)
            tokens_hash.update(tokens)
            keys_file.write(keys)
            keys_hash.update(keys)
            lengths_file.write(batch.lengths.astype("<i4").tobytes())
            if batch.scored is not None:
                with (entry / _SCORED_FILE).open("ab") as scored_file:
                    scored_file.write(batch.scored.tobytes())
            targets = batch.tokens if batch.scored is None else batch.tokens[batch.scored]
            counts += np.bincount(targets, minlength=len(counts))
        write_index(entry / f"{_PREFIX}.idx", lengths_file, dtype)
    source.check_unchanged()
    np.save(entry / COUNTS_FILE, counts)
    mask_hash = [checksum(entry / _SCORED_FILE)] if source.is_chat else []
    content = digest(tokens_hash.hexdigest(), keys_hash.hexdigest(), *mask_hash)
    return {"source": source.name, "content": content, "skipped": dict(source.skipped)}


def _encode_source(source: TextSource, tokenizer: Tokenizer) -> Generator[_Encoded, None, None]:
    limit = source.config.max_tokens
    size = source.size if limit is None else None  # progress is in bytes if this is known, else in tokens
    total = 0
    encode = partial(_encode, tokenizer)
    if source.is_chat:
        chat = ChatFormat(tokenizer)
        chat.warn_if_endless()
        encode = partial(_encode_conversations, chat)
    with (
        track(f"Tokenising {source.name}", size or limit) as advance,
        closing(source.read(advance if size else lambda _: None)) as texts,
    ):
        for batch in _encode_while_reading(_batches(texts, limit), encode):
            if limit is not None and total + len(batch.tokens) >= limit:
                yield batch.cut(limit - total, tokenizer.eod)
                advance(limit - total, f"{limit:,} tokens")
                return
            yield batch
            total += len(batch.tokens)
            if not size:
                advance(len(batch.tokens), f"{total:,} tokens" if limit else "tokens")


def _batches(texts: Iterable[str], max_tokens: int | None) -> Iterator[list[str]]:
    capacity = min(_BATCH_CHARACTERS, max_tokens or _BATCH_CHARACTERS)
    batch: list[str] = []
    size = 0
    for text in texts:
        batch.append(text)
        size += len(text) + _DOCUMENT_OVERHEAD
        if size >= capacity:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _encode_while_reading(
    batches: Iterable[list[str]], encode: Callable[[list[str]], _Encoded]
) -> Iterator[_Encoded]:
    """The tokenizer's threads encode one batch while this thread reads the next."""
    with ThreadPoolExecutor(max_workers=1) as pool:
        previous = None
        for texts in batches:
            current = pool.submit(encode, texts)
            if previous is not None:
                yield previous.result()
            previous = current
        if previous is not None:
            yield previous.result()


def _encode(tokenizer: Tokenizer, texts: list[str]) -> _Encoded:
    documents = tokenizer.encode_batch(texts)
    lengths = np.array([len(document) for document in documents])
    tokens = np.insert(np.concatenate(documents), np.cumsum(lengths), tokenizer.eod)
    return _Encoded(tokens, lengths + 1, _keys(texts))


def _encode_conversations(chat: ChatFormat, texts: list[str]) -> _Encoded:
    documents, scored = zip(*chat.encode_conversations(cast(list[Conversation], texts)), strict=True)
    lengths = np.array([len(document) for document in documents])
    return _Encoded(np.concatenate(documents), lengths, _keys(texts), np.concatenate(scored))


def _keys(texts: list[str]) -> np.ndarray:
    return np.array([text_key(text) for text in texts], KEY_TYPE)
