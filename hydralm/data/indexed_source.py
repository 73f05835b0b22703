"""`data=indexed`: existing Megatron token files, read where they lie."""

import hashlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from hydralm.console import track
from hydralm.data.cache import Cache, Facts
from hydralm.data.config import SourceConfig
from hydralm.data.indexed import IndexedFile
from hydralm.data.paths import find_files
from hydralm.data.split import position_keys
from hydralm.data.store import COUNTS_FILE, Shard, TokenStore
from hydralm.data.tokenizer import Tokenizer
from hydralm.errors import UserError

_LARGEST_ID = 1 << 24


class IndexedSource:
    def __init__(self, key: str, config: SourceConfig, cache: Cache) -> None:
        self.name = str(config.path)
        self.shards = []
        self.last_tokens: set[int | None] = set()  # of each file: the id that ends all its documents
        for prefix in _prefixes(key, self.name):
            file = IndexedFile(prefix)
            content = [cache.file_digest(file.bin_path), cache.file_digest(file.idx_path)]
            entry, facts = cache.entry("scans", content, partial(_scan, file))
            self.shards.append(Shard.open(file, entry, facts["content"]))
            self.last_tokens.add(facts["last_token"])

    @property
    def id_count(self) -> int:
        return max(len(shard.counts) for shard in self.shards)

    def store(self, tokenizer: Tokenizer, validation_fraction: float) -> TokenStore:
        if self.id_count > tokenizer.vocab_size:
            raise UserError(
                f"{self.name} holds token id {self.id_count - 1:,}, and the tokenizer has only "
                f"{tokenizer.vocab_size:,} tokens. Use the tokenizer that made these files."
            )
        keys = position_keys(sum(len(shard.file.bounds) - 1 for shard in self.shards))
        return TokenStore(self.name, self.shards, keys, validation_fraction, skipped={}, hashed_documents=0)


def ids_only_tokenizer(sources: Sequence[IndexedSource]) -> Tokenizer:
    """The ids that occur. `eod` is the one that ends every document, or else a new one."""
    id_count = max(source.id_count for source in sources)
    last_token, *others = set().union(*(source.last_tokens for source in sources))
    if last_token is None or others:
        return Tokenizer(None, id_count + 1, eod=id_count)
    return Tokenizer(None, id_count, eod=last_token)


def _prefixes(key: str, path: str) -> list[Path]:
    prefix = Path(path).expanduser()
    if Path(f"{prefix}.idx").exists() or Path(f"{prefix}.bin").exists():
        return [prefix]
    files = find_files(key, path)
    prefixes = dict.fromkeys(file.with_suffix("") for file in files if file.suffix in (".bin", ".idx"))
    if not prefixes:
        raise UserError(f"{key}.path={path} has no Megatron .bin/.idx files. For text, use data=files.")
    return list(prefixes)


def _scan(file: IndexedFile, entry: Path) -> Facts:
    counts = np.zeros(0, np.int64)
    content = hashlib.sha256(file.bounds.tobytes())
    last_tokens: set[int] = set()
    start = 0
    with track(f"Checking {file.bin_path.name}", len(file.tokens)) as advance:
        for chunk in file.chunks():
            for token in (chunk.min(), chunk.max()):
                if not 0 <= int(token) < _LARGEST_ID:
                    raise UserError(f"{file.bin_path} holds {token}, which cannot be a token id.")
            in_chunk = np.bincount(chunk, minlength=len(counts))
            counts = np.pad(counts, (0, len(in_chunk) - len(counts))) + in_chunk
            content.update(chunk.tobytes())
            first, stop = file.bounds.searchsorted([start, start + len(chunk)], "right")
            last_tokens.update(chunk[file.bounds[first:stop] - 1 - start].tolist())
            start += len(chunk)
            advance(len(chunk))
    np.save(entry / COUNTS_FILE, counts)
    return {"content": content.hexdigest(), "last_token": min(last_tokens) if len(last_tokens) == 1 else None}
