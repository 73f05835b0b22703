"""Forward passes that no backward pass will follow, such as validation's."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch.autograd.graph import saved_tensors_hooks

_FORWARD_ONLY = ContextVar("forward_only", default=False)


@contextmanager
def forward_only() -> Iterator[None]:
    """Like `no_grad` in memory, but compiled regions run their training graphs and need no others."""
    token = _FORWARD_ONLY.set(True)
    try:
        with torch.enable_grad(), saved_tensors_hooks(lambda _: None, lambda _: None):  # type: ignore
            yield
    finally:
        _FORWARD_ONLY.reset(token)


def saving_activations() -> bool:
    """Code with saved-tensor hooks of its own must ask: they would replace those of `forward_only`."""
    return torch.is_grad_enabled() and not _FORWARD_ONLY.get()
