"""Naming arms by the settings that differ between them."""

from collections.abc import Mapping, Sequence
from typing import Any

Settings = Mapping[str, Any]


def as_text(value: Any) -> str:
    """As it would be typed in an override."""
    if isinstance(value, list):
        return f"[{','.join(map(as_text, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{k}:{as_text(v)}" for k, v in value.items() if v is not None) + "}"
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def differing_keys(arms: Sequence[Settings]) -> list[str]:
    keys = dict.fromkeys(key for arm in arms for key in arm)
    return [key for key in keys if len({as_text(arm.get(key)) for arm in arms}) > 1]


def names(arms: Sequence[Settings]) -> list[str]:
    keys = differing_keys(arms)
    if "model.name" in keys:  # it stands for the settings that come with the preset
        presets = [[arm for arm in arms if arm["model.name"] == one["model.name"]] for one in arms]
        kept = {"model.name", *(key for preset in presets for key in differing_keys(preset))}
        keys = [key for key in keys if key in kept or not key.startswith("model.")]
    return [_name(arm, keys or ["model.name"]) for arm in arms]


def _name(arm: Settings, keys: list[str]) -> str:
    shown = {key: as_text(arm.get(key)) for key in keys}
    kernels = {key: value for key, value in arm.items() if key.startswith("kernels.")}
    if kernels.keys() <= shown.keys():  # say it as a user would: by the preset, or by what is not auto
        uniform = len(set(kernels.values())) == 1
        shown = {key: v for key, v in shown.items() if key not in kernels or not (uniform or v == "auto")}
        shown |= {"kernels": as_text(kernels.popitem()[1])} if uniform else {}
    return " ".join(f"{key}={value}" for key, value in shown.items())
