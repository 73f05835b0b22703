"""Names that a package offers without importing them, since PyTorch takes seconds."""

import importlib
from collections.abc import Callable, Mapping


def import_on_use(package: str, homes: Mapping[str, str]) -> Callable[[str], object]:
    """A `__getattr__` for `package`. `homes` gives the submodule that defines each name."""

    def find(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{package}.{homes[name]}"), name)

    return find
