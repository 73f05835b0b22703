"""What the public layers do with their input first: check it, and settle its precision under autocast."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from hydralm.kernels.documents import check_doc_ids

Forward = TypeVar("Forward", bound=Callable[..., Any])


def require_floating(layer: nn.Module, x: Tensor) -> None:
    """A layer computes in its input's dtype, so integers would round its weights to zero."""
    if not x.is_floating_point():
        raise TypeError(f"{type(layer).__name__} takes floating-point activations, not {x.dtype}")


def check_sequences(layer: nn.Module, x: Tensor, doc_ids: Tensor | None) -> None:
    require_floating(layer, x)
    if x.dim() != 3:
        raise ValueError(f"{type(layer).__name__} takes [batch, seq, width], not {list(x.shape)}")
    check_doc_ids(doc_ids, x)


def is_autocasting(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def own_precision(*, cast_input: bool = True) -> Callable[[Forward], Forward]:
    """Decorates a method `(self, x, ...)` that keeps some of its work in fp32, which autocast would round.

    Under autocast the method runs with autocast off, and with `cast_input` it gets x in autocast's dtype.
    """

    def decorate(method: Forward) -> Forward:
        @functools.wraps(method)
        def wrapper(self: nn.Module, *arguments: Any, **options: Any) -> Any:
            if first in options and not arguments:
                arguments = (options.pop(first),)
            if not (arguments and is_autocasting(x := arguments[0])):
                return method(self, *arguments, **options)
            if cast_input and x.is_floating_point() and x.dtype != torch.float64:
                x = x.to(torch.get_autocast_dtype(x.device.type))
            with torch.autocast(x.device.type, enabled=False):
                return method(self, x, *arguments[1:], **options)

        first = method.__code__.co_varnames[1]
        # torch.compile limits the graphs of each code object, so the layers must not share one.
        wrapped = cast(Forward, wrapper)
        wrapped.__code__ = wrapped.__code__.replace(co_name=method.__qualname__.replace(".", "_"))
        return wrapped

    return decorate
