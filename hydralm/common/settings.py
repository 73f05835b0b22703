"""Parsing and checks for config values. Each failure names the setting and the fix."""

import functools
import math
from collections.abc import Collection, Mapping
from typing import Any, TypeVar, cast

from hydralm.common.errors import UserError

Settings = TypeVar("Settings")

__all__ = [
    "SettingError",
    "UnknownSetting",
    "parse_settings",
    "require",
    "require_choice",
    "require_non_negative",
    "require_positive",
]


class SettingError(UserError, ValueError):
    """A setting has a value that cannot work."""


class UnknownSetting(SettingError):
    def __init__(self, key: str, hint: str = "") -> None:
        super().__init__(f"{key} is not a setting. {hint}".strip())
        self.key = key

    def __reduce__(self) -> tuple[Any, ...]:
        return SettingError, self.args


def parse_settings(schema: type[Settings], values: Mapping[str, Any], prefix: str = "") -> Settings:
    """Plain data as the dataclass `schema`. Nothing in it is evaluated or imported."""
    from pydantic import ValidationError

    try:
        return _parser(cast(Any, schema)).validate_python([values])[0]
    except ValidationError as errors:
        error = errors.errors()[0]
        # Its location begins with the list's index, and may end with one or with the member of a union.
        key = prefix + ".".join(p for p in error["loc"] if isinstance(p, str) and p not in ("int", "str"))
        if error["type"] == "unexpected_keyword_argument":
            raise UnknownSetting(key) from None
        fix = error["msg"].removeprefix("Input ").split(",")[0]
        raise SettingError(f"{key}={error['input']} {fix}.") from None


@functools.cache
def _parser(schema: type) -> Any:
    from pydantic import TypeAdapter

    # pydantic takes no options for a plain dataclass, but passes on those of a list around it.
    return TypeAdapter(list[schema], config={"extra": "forbid", "coerce_numbers_to_str": True})  # type: ignore[valid-type]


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
