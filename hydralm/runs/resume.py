"""A run resumes under the settings it recorded, whatever the presets and defaults have since become."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

from hydralm.common.console import console
from hydralm.common.errors import UserError
from hydralm.config.overrides import flatten, is_overridden
from hydralm.config.schema import RunConfig, with_changes

# Settings that decide the losses. The corpus is compared by its content, so its files may move.
FIXED_ALONE = (
    "seed",
    "init_from",
    "branch_from",
    "train.seq_len",
    "train.batch_size",
    "data.tokenizer",
    "data.eod_token",
    "data.validation_fraction",
    "data.validation_documents",
)
FIXED = ("model.", "optim.", *FIXED_ALONE)
FREE = ("model.name", "model.streams.recompute")
# Left unset, these come from the record, so that another device does not bring other defaults.
DEFAULTED = (
    "train.seq_len",
    "train.batch_size",
    "train.micro_batch_size",
    "optim.lr",
    "optim.weight_decay",
    "optim.roles.embedding.lr",
    "optim.warmup_steps",
    "eval.every",
    "eval.tokens",
    "checkpoint.every",
)
# These come from the record unless they are on the command line.
KEPT = ("eval.sampling", "checkpoint.keep", "checkpoint.keep_every", "checkpoint.before_decay")
NOTED_KEYS = 3

Changes = dict[str, tuple[Any, Any]]  # by key, the value before and now


def resumed(
    asked: RunConfig,
    recorded: RunConfig,
    record: Mapping[str, Any],
    overridden: Collection[str],
    refuse: Callable[[str], UserError] | None = None,
) -> RunConfig:
    """The recorded model, optimizer and data, run as `asked` says. `record` is the run's run.json.

    `refuse` makes the error from the lines that name the conflicts.
    """
    asked = with_changes(asked, {key: recorded.get(key) for key in DEFAULTED if asked.get(key) is None})
    if asked.model.vocab_size == record["asked_vocab_size"]:  # the tokenizer may have fallen short of it
        asked = with_changes(asked, {"model.vocab_size": recorded.model.vocab_size})
    conflicts = _conflicts(asked, recorded, overridden)
    if asked.train.seconds not in (None, record.get("seconds")):
        conflicts["train.seconds"] = record.get("seconds"), asked.train.seconds
    if conflicts:
        raise refuse(_listed(conflicts)) if refuse else refusal(asked, conflicts)
    if recorded.eval.tasks and not asked.eval.tasks:
        console.print(
            f"note: to go on scoring its tasks, add 'eval.tasks=[{','.join(recorded.eval.tasks)}]'."
        )

    config = replace(asked, model=recorded.model, optim=recorded.optim)
    changes = {key: recorded.get(key) for key in FIXED_ALONE}
    changes |= {key: recorded.get(key) for key in KEPT if not is_overridden(key, overridden)}
    changes["data.validation"] = validation_sets(asked, recorded, overridden)
    changes |= {key: asked.get(key) for key in FREE if is_overridden(key, overridden)}
    if not names_corpus(asked, overridden):
        # Where the cache is written is never up to a stored file.
        config = replace(
            config, data=replace(recorded.data, cache_dir=asked.data.cache_dir), task=recorded.task
        )
        changes = corpus_overrides(asked, overridden) | changes
    if asked.train.seconds or not asked.train.lengths:
        changes |= {"train.seconds": None, "train.steps": recorded.train.steps}
    return with_changes(config, changes)


def names_corpus(config: RunConfig, overridden: Collection[str]) -> bool:
    return "data" in overridden or bool(config.data.path or config.data.blend or config.task.name)


def corpus_overrides(config: RunConfig, overridden: Collection[str]) -> dict[str, Any]:
    """What the user changed of a stored corpus, apart from its validation sets."""
    keys = [key for key in overridden if key.startswith(("data.", "task."))]
    return {key: config.get(key) for key in keys if key.split(".")[1] != "validation"}


def validation_sets(asked: RunConfig, recorded: RunConfig, overridden: Collection[str]) -> dict[str, Any]:
    """New sets add to the recorded ones, unless the whole of `data.validation` is given."""
    return ({} if "data.validation" in overridden else recorded.data.validation) | asked.data.validation


def _conflicts(asked: RunConfig, recorded: RunConfig, overridden: Collection[str]) -> Changes:
    """A setting that the user gave must agree with the record. One from a preset gives way to it."""
    now, before = flatten(asked), flatten(recorded)
    resized = asked.match.adjust if asked.match.resizes else []
    differing = {
        key: (before.get(key), value)
        for key, value in now.items()
        if key.startswith(FIXED) and key not in (*FREE, *resized) and value != before.get(key)
    }
    # A preset is known by its name, since its values may improve.
    other_presets = tuple(
        f"{group}."
        for group in ("model", "optim")
        if group in overridden and now[f"{group}.name"] != before[f"{group}.name"] and not recorded.init_from
    )
    conflicts = {
        key: change
        for key, change in differing.items()
        if is_overridden(key, overridden) or key.startswith(other_presets)
    }
    noted = [f"{key}={value}" for key, (value, _) in differing.items()]
    # A run that began with another's weights never had the presets' settings.
    if noted and not (conflicts or recorded.init_from or recorded.branch_from):
        more = f" and {len(noted) - NOTED_KEYS} more" * (len(noted) > NOTED_KEYS)
        console.print(f"note: the run keeps the settings it recorded: {', '.join(noted[:NOTED_KEYS])}{more}.")
    return conflicts


def require_no_shorter(config: RunConfig, recorded: RunConfig) -> None:
    """A shorter schedule would have had other learning rates."""
    if (config.train.steps or 0) < (recorded.train.steps or 0):
        raise refusal(config, {"train.steps": (recorded.train.steps, config.train.steps)})


def refusal(config: RunConfig, changes: Changes) -> UserError:
    return UserError(
        f"Cannot resume {config.run_dir} with settings that would change its losses:{_listed(changes)}\n"
        "Put them back, or give a new run_dir. To go on from it there, add branch_from or init_from."
    )


def _listed(changes: Changes) -> str:
    return "".join(f"\n  {key} was {before}, and is now {now}" for key, (before, now) in changes.items())
