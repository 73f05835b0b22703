"""What a new run starts from: nothing, the weights of `init_from`, or the checkpoint of `branch_from`."""

from collections.abc import Collection
from dataclasses import replace

from hydralm.common.console import console
from hydralm.common.settings import require
from hydralm.config.schema import RunConfig, with_changes
from hydralm.parallel.world import World
from hydralm.runs.branch import branched, open_trunk
from hydralm.runs.checkpoint import ALONE
from hydralm.runs.resume import corpus_overrides, names_corpus
from hydralm.runs.source import Source, adopt_architecture, open_source


def open_start(config: RunConfig, world: World = ALONE) -> Source | None:
    if config.branch_from:
        return open_trunk(config.branch_from, world)
    return open_source(config.init_from, world) if config.init_from else None


def starting_from(config: RunConfig, source: Source | None, overridden: Collection[str]) -> RunConfig:
    """`config` with the settings that `source` brings."""
    if source is None:
        return config
    if config.branch_from:
        return branched(config, source, overridden)
    fix = f"conflicts with init_from={config.init_from}, which brings its own tokenizer"
    require(config.data.tokenizer is None, "data.tokenizer", config.data.tokenizer, fix)
    config = adopt_architecture(config, source.config, overridden)
    if source.run is None:
        return config
    if not _chooses_corpus(config, overridden):
        own = {"cache_dir": config.data.cache_dir, "validation": config.data.validation}
        data = replace(source.run.data, tokenizer=None, eod_token=None, **own)  # type: ignore[arg-type]
        return with_changes(
            replace(config, data=data, task=source.run.task), corpus_overrides(config, overridden)
        )
    if config.data.sources() == source.run.data.sources() and "data.validation_documents" not in overridden:
        # More held-out documents would include some that these weights were trained on.
        return with_changes(config, {"data.validation_documents": source.run.data.validation_documents})
    return config


def warn_without_corpus(config: RunConfig, source: Source | None, overridden: Collection[str]) -> None:
    """The default corpus is for trying a new model out, and can spoil a trained one."""
    if source is not None and source.run is None and not _chooses_corpus(config, overridden):
        console.print(
            f"warning: init_from={config.init_from} is an export, which names no corpus, so this takes the "
            "default one: Python source from this environment. To choose, add data=files data.path=PATH."
        )


def _chooses_corpus(config: RunConfig, overridden: Collection[str]) -> bool:
    return names_corpus(config, overridden) or any(key in overridden for key in ("data.kind", "experiment"))
