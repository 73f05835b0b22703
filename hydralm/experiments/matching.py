"""Resizing a model until it costs as much as another, in active parameters or in FLOPs."""

import math
from collections.abc import Mapping

import torch

from hydralm.common.console import console
from hydralm.common.settings import SettingError, require
from hydralm.config.overrides import flatten
from hydralm.config.schema import RunConfig, with_changes
from hydralm.model.config import KernelConfig
from hydralm.model.costs import flops_per_token, size_of
from hydralm.model.stack import meta_model
from hydralm.tasks import Task

TOLERANCE = 0.02
# A size that is a multiple of this stays one, so that every arm can take the same kernels.
ALIGNMENTS = {"model.moe.width": 64, "model.moe.shared_width": 8, "model.mlp.width": 8}


def matched(config: RunConfig, reference: RunConfig | None) -> RunConfig:
    """`config` with the sizes in `match.adjust` scaled to cost `match.target`, or as much as `reference`."""
    match = config.match
    require(not config.init_from, "match.by", match.by, "cannot resize the weights of init_from")
    if match.target is not None:
        target = match.target
    elif reference is not None:
        target = _cost(config, flatten(reference.model, "model."))
    else:
        raise SettingError(f"match.by={match.by} needs something to match: set match.target, or sweep.")

    sizes = _solve(config, target)
    cost = _cost(config, sizes)
    if abs(cost / target - 1) > TOLERANCE:
        raise SettingError(
            f"match.by={match.by} asks for {target:,}, and the nearest that {', '.join(match.adjust)} "
            f"can give this model is {cost:,}. Change match.target or match.adjust, or set match.by=none."
        )
    changes = "".join(f", {key}={size}" for key, size in sizes.items())
    console.print(f"Matched in {match.by}: {cost:,} for a target of {target:,}{changes}.")
    return with_changes(config, sizes)


def _solve(config: RunConfig, target: int) -> dict[str, int]:
    """The cost is linear in each size. They are rounded in turn, and the later make up for the earlier."""
    settings = flatten(config)
    for key in config.match.adjust:
        usable = key.startswith("model.") and type(settings.get(key)) is int
        require(usable, "match.adjust", key, "must list whole-number model settings, such as model.mlp.width")
    cost = _cost(config, {})
    # What each size contributes. One that is 0, or belongs to a layer that the model lacks, is left alone.
    shares = {key: _cost(config, {key: 2 * settings[key]}) - cost for key in config.match.adjust}
    shares = {key: share for key, share in shares.items() if share}
    sizes, missing = {}, float(target - cost)
    for key in list(shares):
        scale, unit = 1 + missing / sum(shares.values()), math.gcd(settings[key], ALIGNMENTS.get(key, 1))
        sizes[key] = unit * max(1, round(scale * settings[key] / unit)) if missing else settings[key]
        missing -= shares.pop(key) * (sizes[key] / settings[key] - 1)
    return sizes


def _cost(config: RunConfig, changes: Mapping[str, object]) -> int:
    if config.task.name:
        changes = {**changes, "model.vocab_size": Task(config.task).tokenizer.vocab_size}
    model = meta_model(with_changes(config, changes).model, KernelConfig(), torch.device("cpu"))
    if config.match.by == "active_parameters":
        return size_of(model).active_parameters
    if config.train.seq_len is None:
        raise SettingError("match.by=flops needs train.seq_len, since attention's cost depends on it.")
    return flops_per_token(model, config.train.seq_len)
