"""Training a tokenizer on a sample of the corpus."""

import heapq
from collections.abc import Sequence
from contextlib import closing
from itertools import chain
from pathlib import Path

from hydralm.common.console import console, track
from hydralm.common.settings import require
from hydralm.data.bpe import EOD_TOKEN, SMALLEST_VOCAB_SIZE, train_bpe
from hydralm.data.cache import Cache, Facts
from hydralm.data.sources import TextSource
from hydralm.data.split import last_held_out_key, text_key
from hydralm.data.tokenizer import Tokenizer

_SAMPLE_CHARACTERS_PER_TOKEN = 1_200
# A sample is drawn from this many times its size, at the start of a source that can be read in full.
_POOL_PER_SAMPLE = 100


def trained_tokenizer(
    sources: Sequence[TextSource], vocab_size: int, validation_fraction: float, cache: Cache
) -> Tokenizer:
    fix = f"must be at least {SMALLEST_VOCAB_SIZE}: every byte, and the end of a document"
    require(vocab_size >= SMALLEST_VOCAB_SIZE, "model.vocab_size", vocab_size, fix)
    weights = [source.config.weight or 1 for source in sources]
    sizes = [round(vocab_size * _SAMPLE_CHARACTERS_PER_TOKEN * weight / sum(weights)) for weight in weights]

    def build(entry: Path) -> Facts:
        console.print(f"Training a tokenizer of {vocab_size:,} tokens")
        samples = (_sample(s, size, validation_fraction) for s, size in zip(sources, sizes, strict=True))
        Tokenizer.from_spec(train_bpe(chain.from_iterable(samples), vocab_size), [EOD_TOKEN]).save(entry)
        return {"sources": [source.name for source in sources]}

    key = [[source.content_key for source in sources], sizes, vocab_size, validation_fraction]
    return Tokenizer.load(cache.entry("tokenizers", key, build)[0])


def _sample(source: TextSource, size: int, validation_fraction: float) -> list[str]:
    """About `size` characters from the documents with the highest keys, without any that are held out."""
    pool = size if source.size is None else size * _POOL_PER_SAMPLE
    if source.config.max_tokens is not None:
        pool = min(pool, 4 * source.config.max_tokens)
    longest = max(size // 8, 1)
    kept: list[tuple[int, str]] = []
    kept_size, lowest_key = 0, 2**64
    with track(f"Sampling {source.name}", source.size) as advance, closing(source.read(advance)) as texts:
        for text in texts:
            key = text_key(text)
            lowest_key = min(lowest_key, key)
            heapq.heappush(kept, (key, text[:longest]))
            kept_size += min(len(text), longest)
            while kept_size > size and len(kept) > 1:
                kept_size -= len(heapq.heappop(kept)[1])
            pool -= len(text)
            if pool <= 0:
                break
    source.check_unchanged()
    held_out_up_to = last_held_out_key(lowest_key, max(kept)[0], validation_fraction)
    return [text for key, text in sorted(kept) if key > held_out_up_to]
