"""Labelling arms by what the user varied, and not by the settings that followed from it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from hydralm.experiments.report.runs import Run

Settings = Mapping[str, Any]
Label = dict[str, str]  # from a key to the words that stand for it, such as "model.depth=4"

# Each of these stands for the settings of its section that come with a preset.
PRESET_KEYS = ("model.name", "model.depth", "optim.name", "data.kind")
# What `with_defaults` and the tokenizer fill in, and the settings that they go by.
DEFAULTED = (
    "train.seq_len",
    "train.batch_size",
    "train.micro_batch_size",
    "optim.weight_decay",
    "optim.warmup_steps",
    "eval.tokens",
    "compile.mode",
    "model.vocab_size",
)
DEFAULTS_GO_BY = ("train.", "device", "data", "task", "model.width", "optim.schedule", *PRESET_KEYS)


def as_text(value: Any) -> str:
    """As it would be typed in an override."""
    if isinstance(value, list):
        return f"[{','.join(map(as_text, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{k}:{as_text(v)}" for k, v in value.items() if v is not None) + "}"
    if isinstance(value, float):
        return str(value).removesuffix(".0")
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def differing_keys(arms: Sequence[Settings]) -> list[str]:
    keys = dict.fromkeys(key for arm in arms for key in arm)
    return [key for key in keys if len({as_text(arm.get(key)) for arm in arms}) > 1]


def labels(runs: Sequence[Run], ignoring: Sequence[str]) -> list[Label]:
    """For one run of each arm. A branch outside a sweep may change many settings, and goes by its folder."""
    named = {run: {"branch_from": f"branch {run.name}"} for run in runs if run.fork.step and not run.swept}
    others = [run for run in runs if run not in named]
    found = named | dict(zip(others, _by_settings(others, ignoring), strict=True))
    return [found[run] for run in runs]


def _by_settings(runs: Sequence[Run], ignoring: Sequence[str]) -> list[Label]:
    """The swept keys, and then any difference that those do not account for."""
    # A preset or a section, as in `model=hydra`, has no value among the settings but the one that was typed.
    arms = [run.swept | run.settings for run in runs]
    differing = [key for key in differing_keys(arms) if key not in (*ignoring, "match.reference")]
    swept = dict.fromkeys(key for run in runs for key in run.swept)
    keys = [key for key in swept if key in differing and all(key in arm for arm in arms)]
    # A job with a bad setting keeps its presets' formulas where the others have values.
    sound = [run for run in runs if run.resolved or not run.swept]
    defaulted = _defaulted(sound)
    others = [key for key in differing_keys([run.settings for run in sound]) if key in differing]
    for key in sorted(others, key=lambda key: _precedence(key, defaulted)):
        leaders = [leader for leader in keys if _can_set(leader, key, defaulted, runs)]
        if key not in keys and not _determines(leaders, key, [run.swept | run.settings for run in sound]):
            keys.append(key)
    return [_label(arm, keys or ["model.name"]) for arm in arms]


def numbered(names: Sequence[str]) -> list[str]:
    """Arms can share a label, as when only the model that they were matched to differs."""
    return [
        f"{name} ({names[: place + 1].count(name)})" if Counter(names)[name] > 1 else name
        for place, name in enumerate(names)
    ]


def _defaulted(runs: Sequence[Run]) -> list[str]:
    """The keys that may have been filled in, where the settings do not say which the user set."""
    runs = [run for run in runs if run.has_defaults]
    if not runs:
        return []
    matched = [run for run in runs if run.settings["match.by"] not in ("none", "time")]
    equal_tokens = len({run.summary.get("tokens") for run in runs if run.finished}) == 1
    sizes = [key for run in matched for key in run.settings["match.adjust"]]
    return [*DEFAULTED, *(["train.steps"] if equal_tokens else []), *sizes]


def _precedence(key: str, defaulted: list[str]) -> int:
    """Causes come before what may follow from them."""
    if key in PRESET_KEYS:
        return PRESET_KEYS.index(key) - len(PRESET_KEYS)
    return 1 + defaulted.index(key) if key in defaulted else 0


def _can_set(leader: str, key: str, defaulted: list[str], runs: Sequence[Run]) -> bool:
    section = leader.partition(".")[0] if leader in PRESET_KEYS else leader
    if key.startswith(f"{section}."):
        return True
    # Matched sizes follow from the model's cost, and so do the defaults under a time budget.
    by_cost = key.startswith("model.") or any(run.time_budget for run in runs)
    by_rule = leader in ("model", "optim") or leader.startswith(DEFAULTS_GO_BY)
    return key in defaulted and (by_rule or (by_cost and leader.startswith("model.")))


def _determines(leaders: list[str], key: str, arms: Sequence[Settings]) -> bool:
    """Whether the arms that agree in `leaders` agree in `key`."""

    def count(keys: list[str]) -> int:
        return len({tuple(as_text(arm.get(name)) for name in keys) for arm in arms})

    return count([*leaders, key]) == count(leaders)


def _label(arm: Settings, keys: list[str]) -> Label:
    shown = {key: as_text(arm.get(key)) for key in keys}
    kernels = {key: value for key, value in arm.items() if key.startswith("kernels.")}
    if kernels.keys() <= shown.keys():  # say it as a user would: by the preset, or by what is not auto
        uniform = len(set(kernels.values())) == 1
        shown = {key: v for key, v in shown.items() if key not in kernels or not (uniform or v == "auto")}
        shown |= {"kernels": as_text(kernels.popitem()[1])} if uniform else {}
    words = {key: f"{key}={value}" for key, value in shown.items()}
    return words | ({"branch_from": "trunk"} if shown.get("branch_from") == "null" else {})
