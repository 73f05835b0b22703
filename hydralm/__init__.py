"""A trainer for hybrid language models.

The public API is the names below, `hydralm.ops`, `hydralm.layers` and `hydralm.specs`. The names are
imported on first use, since PyTorch and Megatron take seconds and `hydralm --help` needs neither.
"""

import importlib
from typing import TYPE_CHECKING

from hydralm.common.version import __version__ as __version__

__all__ = [
    "Chat",
    "HydraLM",
    "KernelConfig",
    "Sampling",
    "Tokenizer",
    "UserError",
    "generate",
    "load",
    "stream",
]

if TYPE_CHECKING:
    from hydralm.common.errors import UserError
    from hydralm.data import Tokenizer
    from hydralm.inference.chat import Chat
    from hydralm.inference.loading import load
    from hydralm.inference.sampling import Sampling
    from hydralm.inference.text import generate, stream
    from hydralm.model.config import KernelConfig
    from hydralm.model.stack import HydraLM

_HOMES = {
    "Chat": "inference.chat",
    "HydraLM": "model.stack",
    "KernelConfig": "model.config",
    "Sampling": "inference.sampling",
    "Tokenizer": "data",
    "UserError": "common.errors",
    "generate": "inference.text",
    "load": "inference.loading",
    "stream": "inference.text",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'hydralm' has no attribute {name!r}")
    return getattr(importlib.import_module(f"hydralm.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
