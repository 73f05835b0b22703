"""Checks for config values. Each failure names the setting and the fix."""

import math
from collections.abc import Collection

from hydralm.common.errors import UserError

__all__ = ["SettingError", "require", "require_choice", "require_non_negative", "require_positive"]


class SettingError(UserError, ValueError):
    """A setting has a value that cannot work."""


def require(holds: bool, key: str, value: object, fix: str) -> None:
    """`fix` completes the sentence, as in "model.width=100 must be a multiple of 32"."""
    if not holds:
        raise SettingError(f"{key}={value} {fix}.")


def require_choice(key: str, value: object, choices: Collection[object]) -> None:
    require(value in choices, key, value, f"must be one of: {', '.join(map(str, choices))}")


def require_positive(key: str, value: float) -> None:
    require(0 < value < math.inf, key, value, "must be greater than 0")


def require_non_negative(key: str, value: float) -> None:
    require(0 <= value < math.inf, key, value, "must be 0 or more")
