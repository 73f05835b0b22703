"""A branch goes on from another run's checkpoint, in a folder of its own and under some new settings."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from hydralm.common.console import console
from hydralm.common.errors import UserError
from hydralm.common.settings import parse_settings, require
from hydralm.config.overrides import flatten, is_overridden
from hydralm.config.schema import RunConfig, with_changes
from hydralm.data.order import Stage
from hydralm.parallel.world import World
from hydralm.runs.folder import RunFolder
from hydralm.runs.resume import DEFAULTED, resumed
from hydralm.runs.source import Source, open_source

# These decide the losses, but neither the shape nor the meaning of a checkpoint's tensors.
CHANGEABLE = re.compile(
    r"seed|train\.(seq_len|batch_size)|optim\.(?!name$|tables$|muon\.(split|beta2)$).*"
    r"|model\.(attention|m2rnn|moe|mixers\..)\.(rope_base|window|clip|clip_rule|bias_rate|aux_weight)"
)


@dataclass(frozen=True)
class Fork:
    """Where a branch left its trunk, as run.json keeps it. A run that is no branch has the defaults."""

    step: int = 0
    tokens: int = 0
    device_seconds: float = 0.0
    read: dict[str, list[Stage]] = field(default_factory=dict)  # the position in each source
    task_stream: int = 0  # the step at which a synthetic task's batches last changed shape
    asked: dict[str, Any] = field(default_factory=dict)  # settings, as they were before the schedules joined

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> "Fork":
        return parse_settings(cls, record.get("branch", {}), "branch.")

    def tokens_at(self, step: int, tokens_per_step: int) -> int:
        return self.tokens + (step - self.step) * tokens_per_step


def open_trunk(path: str, world: World) -> Source:
    trunk = open_source(path, world)
    fix = "is an export, which has no optimizer state or data position; use init_from"
    require(trunk.checkpoint is not None, "branch_from", path, fix)
    return trunk


def branched(asked: RunConfig, trunk: Source, overridden: Collection[str]) -> RunConfig:
    """The trunk's settings, with those that the user changed."""
    assert trunk.run is not None
    stored = flatten(trunk.run)
    sections = {key.rpartition(".")[0] for key in stored}
    changes, kept = {}, []
    for key, value in flatten(asked).items():
        if CHANGEABLE.fullmatch(key) and key.rpartition(".")[0] in sections:
            if is_overridden(key, overridden) if key not in DEFAULTED else value is not None:
                changes[key] = value
            elif key in stored and key not in DEFAULTED and value != stored[key]:
                kept.append(f"{key}={stored[key]}")
    if any(changes.get(key, stored[key]) != stored[key] for key in ("train.seq_len", "train.batch_size")):
        changes["train.micro_batch_size"] = None
    changed = with_changes(trunk.run, changes | {"branch_from": asked.branch_from})

    def refusal(lines: str) -> UserError:
        return UserError(
            f"A branch of {trunk.path} cannot change these settings:{lines}\n"
            "Leave them out. To take only the weights, use init_from."
        )

    config = resumed(asked, changed, RunFolder(trunk.path).read_record(), overridden, refusal)
    if kept:  # a config file's values cannot be told from the presets'
        console.print(f"note: the branch keeps what the command line does not change: {', '.join(kept)}.")
    return config
