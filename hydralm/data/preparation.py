"""`prepare`: from a config to a corpus, doing only the work that the cache lacks."""

from dataclasses import replace
from pathlib import Path

from hydralm.common.settings import SettingError
from hydralm.data.cache import Cache
from hydralm.data.chat_format import chat_tokenizer
from hydralm.data.config import DataConfig, SourceConfig
from hydralm.data.corpus import Corpus
from hydralm.data.indexed_source import IndexedSource, ids_only_tokenizer, with_eod_of_files
from hydralm.data.named_tokenizer import named_tokenizer, read_template
from hydralm.data.sources import TextSource, text_source
from hydralm.data.split import raised_fraction
from hydralm.data.store import TokenStore
from hydralm.data.tokenizer import Tokenizer
from hydralm.data.tokenizing import tokenize
from hydralm.data.trained_tokenizer import trained_tokenizer

Source = TextSource | IndexedSource


def prepare(config: DataConfig, vocab_size: int, tokenizer: Tokenizer | None = None) -> Corpus:
    """Tokenise the configured sources, or find their tokens in the cache.

    The tokenizer is the one passed, else the one `config` names, else a new BPE of `vocab_size` tokens.
    Conversations may add special tokens to it.
    """
    config.check()
    cache = Cache(config.cache_folder())
    fraction = config.validation_fraction
    named = None
    template = read_template(Path(config.chat_template).expanduser()) if config.chat_template else None
    if tokenizer is None and config.tokenizer is not None:
        named = named_tokenizer(config.tokenizer, config.eod_token)
    sources = [_open(key, source, cache) for key, source in config.sources().items()]
    if named is not None:
        indexed = [source for source in sources if isinstance(source, IndexedSource)]
        tokenizer = with_eod_of_files(named, indexed, config.eod_token)
    elif tokenizer is None:
        tokenizer = _new_tokenizer(sources, vocab_size, fraction, cache)
    if config.has_conversations:
        tokenizer = chat_tokenizer(tokenizer, template, config.special_tokens)
    stores = [_store(source, tokenizer, fraction, cache) for source in sources]
    stores = [
        replace(s, validation_fraction=raised_fraction(fraction, config.validation_documents, len(s.keys)))
        for s in stores
    ]
    weights = [source.weight for source in config.blend if source.weight is not None]
    return Corpus(stores, weights or None, tokenizer)


def prepare_validation_sets(config: DataConfig, tokenizer: Tokenizer) -> dict[str, Corpus]:
    """The sets under `data.validation`, each with all of its documents held out."""
    cache, sets = Cache(config.cache_folder()), {}
    for name, settings in config.validation_sets().items():
        source = _open(f"data.validation.{name}", settings, cache)
        sets[name] = Corpus([_store(source, tokenizer, 1.0, cache)], None, tokenizer)
    return sets


def _open(key: str, config: SourceConfig, cache: Cache) -> Source:
    return IndexedSource(key, config, cache) if config.kind == "indexed" else text_source(key, config, cache)


def _store(source: Source, tokenizer: Tokenizer, fraction: float, cache: Cache) -> TokenStore:
    if isinstance(source, IndexedSource):
        return source.store(tokenizer, fraction)
    return tokenize(source, tokenizer, fraction, cache)


def _new_tokenizer(sources: list[Source], vocab_size: int, fraction: float, cache: Cache) -> Tokenizer:
    texts = [source for source in sources if isinstance(source, TextSource)]
    indexed = [source for source in sources if isinstance(source, IndexedSource)]
    if texts and indexed:
        raise SettingError(
            "data.blend mixes text with token files: set data.tokenizer to the one that made those files."
        )
    return trained_tokenizer(texts, vocab_size, fraction, cache) if texts else ids_only_tokenizer(indexed)
