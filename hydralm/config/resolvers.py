"""The functions that presets call, as in `width: ${times:64,${.depth}}`."""

import math

from omegaconf import OmegaConf

from hydralm.common.settings import SettingError


def times(*factors: float) -> int:
    product = 1.0
    for factor in factors:
        if not isinstance(factor, int | float) or factor <= 0:
            raise SettingError(f"it is derived from a size of {factor}, which must be a positive number")
        product *= factor
    return max(1, round(product))


def multiple_of(unit: int, size: float) -> int:
    """The next one up."""
    return unit * math.ceil(times(size) / unit)


def blocks(cycle: str, depth: int) -> str:
    """A pattern of `depth` blocks of two letters, taken from `cycle` in turn."""
    return (cycle * times(depth))[: 2 * times(depth)]


def register_resolvers() -> None:
    for resolver in (times, multiple_of, blocks):
        OmegaConf.register_new_resolver(resolver.__name__, resolver, replace=True)
