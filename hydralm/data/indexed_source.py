"""`data=indexed`: existing token files of Megatron, nanoGPT or llm.c, read where they lie."""

import hashlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hydralm.common.console import console, track
from hydralm.common.errors import UserError
from hydralm.data.cache import Cache, Facts, digest
from hydralm.data.config import SourceConfig
from hydralm.data.flat import FlatFile
from hydralm.data.indexed import IndexedFile
from hydralm.data.paths import find_files
from hydralm.data.split import position_keys
from hydralm.data.store import COUNTS_FILE, Shard, TokenStore
from hydralm.data.tokenizer import Tokenizer

_LARGEST_ID = 1 << 24
_GPT2_EOD = 50_256  # also its largest id
_BOUNDS_FILE = "bounds.npy"


class _Scanned(NamedTuple):
    shard: Shard
    last_token: int | None  # the id that ends all its documents, where an index says so

    def holds(self, token: int) -> bool:
        return token < len(self.shard.counts) and bool(self.shard.counts[token])


class IndexedSource:
    def __init__(self, key: str, config: SourceConfig, cache: Cache) -> None:
        self.name = str(config.path)
        self._cache = cache
        self._files = []
        for file in _token_files(key, config, cache):
            index = cache.file_digest(file.idx_path) if isinstance(file, IndexedFile) else file.dtype.name
            entry, facts = cache.entry(
                "scans", [cache.file_digest(file.bin_path), index], partial(_scan, file)
            )
            last_token = facts["last_token"] if isinstance(file, IndexedFile) else None
            self._files.append(_Scanned(Shard.open(file, entry, facts["content"]), last_token))

    @property
    def id_count(self) -> int:
        return max(len(file.shard.counts) for file in self._files)

    def separators(self, tokenizer: Tokenizer | None) -> set[int | None]:
        """The ids that end documents here, with None for files in which no one id does."""
        found = {file.last_token for file in self._files if isinstance(file.shard.file, IndexedFile)}
        flat = [file for file in self._files if isinstance(file.shard.file, FlatFile)]
        if not flat:
            return found
        if tokenizer is None:
            return found | {_GPT2_EOD if self.id_count == _GPT2_EOD + 1 else None}
        candidates = {tokenizer.eod, *tokenizer.special_tokens}
        held = {token for token in candidates if any(file.holds(token) for file in flat)}
        if tokenizer.eod in held:
            return found | {tokenizer.eod}
        return found | held if held else found | {None}

    def store(self, tokenizer: Tokenizer, validation_fraction: float) -> TokenStore:
        if self.id_count > tokenizer.vocab_size:
            raise UserError(
                f"{self.name} holds token id {self.id_count - 1:,}, and the tokenizer has only "
                f"{tokenizer.vocab_size:,} tokens. Use the tokenizer that made these files."
            )
        if self.separators(tokenizer) != {tokenizer.eod}:
            console.print(
                f"warning: the documents of {self.name} do not all end in the end-of-document id, "
                f"{tokenizer.eod}, so they will not teach a model to stop."
            )
        shards = [self._divided(file.shard, tokenizer.eod) for file in self._files]
        keys = position_keys(sum(len(shard.file.bounds) - 1 for shard in shards))
        return TokenStore(self.name, shards, keys, validation_fraction, skipped={}, hashed_documents=0)

    def _divided(self, shard: Shard, eod: int) -> Shard:
        file = shard.file
        if not isinstance(file, FlatFile):
            return shard

        def build(entry: Path) -> Facts:
            np.save(entry / _BOUNDS_FILE, file.find_bounds(eod))
            return {}

        entry, _ = self._cache.entry("bounds", [shard.content, eod], build)
        file.bounds = np.load(entry / _BOUNDS_FILE)
        return Shard(file, shard.counts, digest(shard.content, eod))


def ids_only_tokenizer(sources: Sequence[IndexedSource]) -> Tokenizer:
    """The ids that occur. `eod` is the one that ends every document, or else a new one."""
    id_count = max(source.id_count for source in sources)
    separator, *others = set().union(*(source.separators(None) for source in sources))
    if separator is None or others:
        return Tokenizer(None, id_count + 1, eod=id_count)
    return Tokenizer(None, id_count, eod=separator)


def with_eod_of_files(
    tokenizer: Tokenizer, sources: Sequence[IndexedSource], eod_token: str | None
) -> Tokenizer:
    """A tokenizer often has several tokens that could end a document, and the files know which one did."""
    separators = set().union(*(source.separators(tokenizer) for source in sources))
    special = {token: name for token, name in tokenizer.special_tokens.items() if token in separators}
    if not special.keys() - {tokenizer.eod}:
        return tokenizer
    listed = " and ".join(f"{name} (id {token})" for token, name in special.items())
    if len(special) > 1:
        if eod_token is not None and tokenizer.eod in special:
            return tokenizer
        raise UserError(f"The token files end their documents with {listed}. Choose one with data.eod_token.")
    if eod_token is not None:
        raise UserError(
            f"data.eod_token={eod_token} has id {tokenizer.eod}, and the token files end their documents "
            f"with {listed}. Leave data.eod_token out."
        )
    return Tokenizer(tokenizer.spec, tokenizer.vocab_size, eod=min(special))


def _token_files(key: str, config: SourceConfig, cache: Cache) -> Sequence[IndexedFile | FlatFile]:
    prefix = Path(str(config.path)).expanduser()
    if Path(f"{prefix}.idx").exists() or Path(f"{prefix}.bin").exists():
        return [IndexedFile(prefix)]
    files = find_files(key, str(config.path), config.exclude)
    if not prefix.resolve().is_relative_to(cache.root.resolve()):
        files = cache.without_own(files)
    prefixes = dict.fromkeys(file.with_suffix("") for file in files if file.suffix in (".bin", ".idx"))
    if not prefixes:
        raise UserError(f"{key}.path={config.path} has no .bin files of tokens. For text, use data=files.")
    # Beside files that have an index, one without it has lost it.
    if any(Path(f"{prefix}.idx").exists() for prefix in prefixes):
        return [IndexedFile(prefix) for prefix in prefixes]
    return [FlatFile(Path(f"{prefix}.bin"), key, config.dtype) for prefix in prefixes]


def _scan(file: IndexedFile | FlatFile, entry: Path) -> Facts:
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
