"""A run resumes under the settings it recorded, whatever the presets and defaults have since become."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from hydralm.common.console import console
from hydralm.common.errors import UserError
from hydralm.config.overrides import flatten, is_overridden
from hydralm.config.schema import RunConfig, with_changes

# Settings that decide the losses. The corpus is compared by its content, so its files may move.
FIXED = ("model.", "optim.", "seed", "init_from", "train.seq_len", "train.batch_size", "data.tokenizer")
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
NOTED_KEYS = 3


def resumed(
    asked: RunConfig, recorded: RunConfig, record: Mapping[str, Any], overridden: Collection[str]
) -> RunConfig:
    """The recorded model, optimizer and data, run as `asked` says. `record` is the run's run.json."""
    asked = with_changes(asked, {key: recorded.get(key) for key in DEFAULTED if asked.get(key) is None})
    if asked.model.vocab_size == record["asked_vocab_size"]:  # the tokenizer may have fallen short of it
        asked = with_changes(asked, {"model.vocab_size": recorded.model.vocab_size})
    _refuse_conflicts(asked, recorded, overridden)

    config = replace(asked, model=recorded.model, optim=recorded.optim, seed=recorded.seed)
    changes = {key: recorded.get(key) for key in ("init_from", "train.seq_len", "train.batch_size")}
    changes |= {key: asked.get(key) for key in FREE if is_overridden(key, overridden)}
    if not _names_corpus(asked, overridden):
        # Where the cache is written is never up to a stored file.
        config = replace(
            config, data=replace(recorded.data, cache_dir=asked.data.cache_dir), task=recorded.task
        )
        changes |= {key: asked.get(key) for key in overridden if key.startswith(("data.", "task."))}
    if asked.train.seconds not in (None, record.get("seconds")):
        raise refusal(asked, {"train.seconds": (record.get("seconds"), asked.train.seconds)})
    if asked.train.seconds or not asked.train.lengths:
        changes |= {"train.seconds": None, "train.steps": recorded.train.steps}
    return with_changes(config, changes)


def _names_corpus(config: RunConfig, overridden: Collection[str]) -> bool:
    return "data" in overridden or bool(config.data.path or config.data.blend or config.task.name)


def _refuse_conflicts(asked: RunConfig, recorded: RunConfig, overridden: Collection[str]) -> None:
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
    if conflicts := {
        key: change
        for key, change in differing.items()
        if is_overridden(key, overridden) or key.startswith(other_presets)
    }:
        raise refusal(asked, conflicts)
    if noted := [f"{key}={value}" for key, (value, _) in differing.items() if not recorded.init_from]:
        more = f" and {len(noted) - NOTED_KEYS} more" * (len(noted) > NOTED_KEYS)
        console.print(f"note: the run keeps the settings it recorded: {', '.join(noted[:NOTED_KEYS])}{more}.")


def require_no_shorter(config: RunConfig, recorded: RunConfig) -> None:
    """A shorter schedule would have had other learning rates."""
    if (config.train.steps or 0) < (recorded.train.steps or 0):
        raise refusal(config, {"train.steps": (recorded.train.steps, config.train.steps)})


def refusal(config: RunConfig, changes: dict[str, tuple[Any, Any]]) -> UserError:
    lines = "".join(f"\n  {key} was {before}, and is now {now}" for key, (before, now) in changes.items())
    return UserError(
        f"Cannot resume {config.run_dir} with settings that would change its losses:{lines}\n"
        "Put them back, or give a new run_dir. To start from its weights, add init_from."
    )
