"""What a launch takes from an earlier one in its folder, and what it may not change."""

from typing import Any

from hydralm.common.errors import UserError
from hydralm.config.overrides import flatten
from hydralm.config.schema import RunConfig

# Settings that decide the losses. The corpus is compared by its content, so its files may move.
FIXED = ("model.", "optim.", "seed", "init_from", "train.seq_len", "train.batch_size", "data.tokenizer")
FREE = ("model.name", "model.streams.recompute")
DEVICE_DEFAULTS = (
    "train.seq_len",
    "train.batch_size",
    "train.micro_batch_size",
    "optim.lr",
    "optim.warmup_steps",
    "eval.every",
    "eval.tokens",
    "checkpoint.every",
)


def inherit_defaults(config: RunConfig, recorded: RunConfig) -> None:
    """Fill unset settings from the record, so that another device does not bring other defaults."""
    for key in DEVICE_DEFAULTS:
        section, name = key.split(".")
        if getattr(getattr(config, section), name) is None:
            setattr(getattr(config, section), name, getattr(getattr(recorded, section), name))
    if config.train.steps is None and config.train.tokens is None:
        config.train.steps = recorded.train.steps


def require_same_run(config: RunConfig, recorded: RunConfig) -> None:
    now, before = flatten(config), flatten(recorded)
    changed = [key for key in now if key.startswith(FIXED) and key not in FREE and now[key] != before[key]]
    if now["train.steps"] < before["train.steps"]:
        changed.append("train.steps")  # a shorter schedule would have had other learning rates
    if changed:
        raise refusal(config, {key: (before[key], now[key]) for key in changed})


def refusal(config: RunConfig, changes: dict[str, tuple[Any, Any]]) -> UserError:
    lines = "".join(f"\n  {key} was {before}, and is now {now}" for key, (before, now) in changes.items())
    return UserError(
        f"Cannot resume {config.run_dir} with settings that would change its losses:{lines}\n"
        "Put them back, or give a new run_dir. To start from its weights, add init_from."
    )
