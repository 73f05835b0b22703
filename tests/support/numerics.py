"""Comparing a kernel with its reference."""

import math
from contextlib import contextmanager

import torch

from hydralm.common.comparison import assert_close, relative_error

__all__ = ["DEVICE", "GuardedMemory", "assert_close", "poisoned_memory", "relative_error"]

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class GuardedMemory:
    """Makes tensors that lie between margins of NaNs, so that a read or write out of bounds shows."""

    def __init__(self):
        self.margins = []

    def zeros(self, shape):
        memory = torch.full((math.prod(shape) + 128,), math.nan, device=DEVICE)
        self.margins += [memory[:64], memory[-64:]]
        return memory[64:-64].zero_().view(shape)


@contextmanager
def poisoned_memory():
    """Make torch.empty return NaNs (the largest value, for integers), so unwritten elements show."""
    # The public switch also imports Inductor, which takes seconds.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)
