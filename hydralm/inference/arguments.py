"""What `generate`, `eval` and `export` share: the text that their overrides name, and a full GPU."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from hydralm.common.console import console
from hydralm.common.errors import UserError
from hydralm.common.settings import require
from hydralm.config.overrides import overridden_keys
from hydralm.config.schema import RunConfig, with_changes
from hydralm.data import DataConfig, prepare
from hydralm.data.validation import ValidationSets
from hydralm.runs.resume import corpus_overrides, validation_sets
from hydralm.runs.source import Source

NAMING_A_CORPUS = {"data", "data.kind", "data.path", "data.blend"}


def held_out_text(source: Source, config: RunConfig, overrides: Sequence[str]) -> ValidationSets:
    """All of the corpus that the overrides name, or else the text that the run was validated on."""
    if source.run is not None and source.run.task.name:
        raise UserError(
            f"{source.path} learned a synthetic task and no text. Its summary.json has its scores."
        )
    require(config.task.name is None, "task.name", config.task.name, "is scored only in training; name text")
    overridden = overridden_keys(overrides)
    fix = f"conflicts with {source.path}, which brings its own tokenizer"
    require(config.data.tokenizer is None, "data.tokenizer", config.data.tokenizer, fix)
    changes = corpus_overrides(config, overridden)
    if named := bool(overridden & NAMING_A_CORPUS):
        config = with_changes(config, {"data.validation_fraction": 1} | changes)
    elif source.run is not None:
        changes |= {key: config.get(key) for key in overridden if key.startswith("eval.")}
        # Where the cache is written is never up to a stored file.
        own = {
            "data.cache_dir": config.data.cache_dir,
            "data.validation": validation_sets(config, source.run, overridden),
        }
        config = with_changes(source.run, changes | own)
    else:
        raise UserError(f"{source.path} is an export, which names no corpus. Add data=files data.path=PATH.")
    corpus = prepare(config.data, source.config.vocab_size, source.tokenizer)
    if corpus.tokenizer.fingerprint != source.tokenizer.fingerprint:
        raise UserError(
            f"{source.path} lacks the chat template's special tokens. Fine-tune it with data=chat."
        )
    if not named and corpus.fingerprint != source.corpus:
        if not any(key.startswith("data.") for key in changes.keys() - {"data.cache_dir"}):
            raise _other_corpus(source, config.data)
        console.print(f"note: with these settings, this is not the text that {source.path} was validated on.")
    return ValidationSets.of(corpus, config.data, source.seq_len, config.eval.tokens, config.eval.sampling)


def _other_corpus(source: Source, data: DataConfig) -> UserError:
    names = ", ".join(str(each.path or each.kind) for each in data.sources().values())
    naming = (
        "data.blend=…" if data.blend else f"data={data.kind}" + f" data.path={data.path}" * bool(data.path)
    )
    return UserError(
        f"{names} is not the corpus that {source.path} was trained on: it has changed since, or the run "
        "was started in another folder. To score it as it is now, name it: "
        f"{naming} data.validation_fraction={data.validation_fraction}"
        + f" data.validation_documents={data.validation_documents}" * bool(data.validation_documents)
        + "."
    )


@contextmanager
def explaining_out_of_memory(fix: str = "") -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise UserError(f"The GPU is out of memory. {fix}Free some of it, or add device=cpu.") from None
