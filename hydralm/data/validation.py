"""All the text that a model is validated on."""

from dataclasses import dataclass

from hydralm.data.config import DataConfig
from hydralm.data.corpus import Corpus
from hydralm.data.preparation import prepare_validation_sets
from hydralm.data.samples import ValidationSamples

SOURCE_PREFIX = "source."  # the name of a set has no dot


@dataclass(frozen=True)
class ValidationSets:
    held_out: ValidationSamples
    sources: dict[str, ValidationSamples]  # the parts of `held_out`, if it is a blend
    named: dict[str, ValidationSamples]  # in full, so that any tokenizer and row length get the same text

    @classmethod
    def of(
        cls, corpus: Corpus, config: DataConfig, seq_len: int, max_tokens: int | None, sampling: str
    ) -> "ValidationSets":
        held_out = corpus.validation_samples(seq_len, max_tokens, spread=sampling == "spread")
        names = [SOURCE_PREFIX + name for name in config.source_names()]
        sources = dict(zip(names, held_out.by_source(), strict=True)) if len(names) > 1 else {}
        named = prepare_validation_sets(config, corpus.tokenizer)
        return cls(
            held_out, sources, {name: each.validation_samples(seq_len) for name, each in named.items()}
        )

    @property
    def parts(self) -> dict[str, ValidationSamples]:
        """Those that get a figure beside the main one."""
        return self.sources | self.named
