"""Turning a source of text into a cache entry of tokens, a batch at a time."""

import hashlib
import math
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from hydralm.common.console import track
from hydralm.common.files import checksum
from hydralm.data.cache import Cache, Facts, digest
from hydralm.data.chat_format import ChatFormat
from hydralm.data.encoding import Batches, encode_conversations, encode_texts, in_processes, in_threads
from hydralm.data.indexed import IndexedFile, token_type, write_index
from hydralm.data.sources import TextSource
from hydralm.data.split import KEY_TYPE
from hydralm.data.store import COUNTS_FILE, Shard, TokenStore
from hydralm.data.tokenizer import Tokenizer

_PREFIX = "tokens"
_KEYS_FILE = "keys.u64"
_SCORED_FILE = "scored.u8"
_CORES = min(len(os.sched_getaffinity(0)), 32)
_BATCH_CHARACTERS = 500_000  # for each core
# With less text or fewer cores, processes would not repay their start.
_MANY_BYTES, _MANY_CORES = 50_000_000, 4
# What a document costs in memory beside its text, in characters: it keeps batches of tiny ones small.
_DOCUMENT_OVERHEAD = 100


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


def _encode_source(source: TextSource, tokenizer: Tokenizer) -> Batches:
    limit = source.config.max_tokens
    size = source.size if limit is None else None  # progress is in bytes if this is known, else in tokens
    total = 0
    with (
        track(f"Tokenising {source.name}", size or limit) as advance,
        closing(source.read(advance if size else lambda _: None)) as texts,
        closing(_encode(source, texts, tokenizer)) as batches,
    ):
        for batch in batches:
            if limit is not None and total + len(batch.tokens) >= limit:
                yield batch.cut(limit - total, tokenizer.eod)
                advance(limit - total, f"{limit:,} tokens")
                return
            yield batch
            total += len(batch.tokens)
            if not size:
                advance(len(batch.tokens), f"{total:,} tokens" if limit else "tokens")


def _encode(source: TextSource, texts: Iterable[str], tokenizer: Tokenizer) -> Batches:
    limit = source.config.max_tokens or math.inf
    for_all_cores = _batches(texts, min(_CORES * _BATCH_CHARACTERS, limit))
    if source.is_chat:
        chat = ChatFormat(tokenizer)
        chat.warn_if_endless()
        return in_threads(for_all_cores, partial(encode_conversations, chat))
    if _CORES >= _MANY_CORES and min(source.size or math.inf, limit) >= _MANY_BYTES:
        return in_processes(_batches(texts, _BATCH_CHARACTERS), tokenizer, _CORES)
    return in_threads(for_all_cores, partial(encode_texts, tokenizer))


def _batches(texts: Iterable[str], capacity: float) -> Iterator[list[str]]:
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
