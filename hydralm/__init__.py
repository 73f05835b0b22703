"""A trainer for hybrid language models.

The public API is the names below, `hydralm.ops`, `hydralm.layers` and `hydralm.specs`. The names are
imported on first use, since PyTorch and Megatron take seconds and `hydralm --help` needs neither.
"""

from typing import TYPE_CHECKING

from hydralm.common.lazy import import_on_use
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
    from hydralm.inference.options import Sampling
    from hydralm.inference.text import generate, stream
    from hydralm.model.config import KernelConfig
    from hydralm.model.stack import HydraLM

_HOMES = {
    "Chat": "inference.chat",
    "HydraLM": "model.stack",
    "KernelConfig": "model.config",
    "Sampling": "inference.options",
    "Tokenizer": "data",
    "UserError": "common.errors",
    "generate": "inference.text",
    "load": "inference.loading",
    "stream": "inference.text",
}
__getattr__ = import_on_use(__name__, _HOMES)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
