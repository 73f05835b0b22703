"""Comparing a kernel with its reference."""

from contextlib import contextmanager

import torch

from hydralm.common.comparison import assert_close, relative_error

__all__ = ["DEVICE", "assert_close", "poisoned_memory", "relative_error"]

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@contextmanager
def poisoned_memory():
    """Make torch.empty return NaNs (the largest value, for integers), so unwritten elements show."""
    # The public switch also imports Inductor, which takes seconds.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)
