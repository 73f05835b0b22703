"""Comparing a kernel with its reference."""

from contextlib import contextmanager

import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def relative_error(got, expected):
    """‖got − expected‖ / ‖expected‖, or the absolute error where zeros are expected."""
    assert got.shape == expected.shape, f"shape {tuple(got.shape)}, not {tuple(expected.shape)}"
    got, expected = got.detach().double(), expected.detach().to(got.device, torch.float64)
    return (got - expected).norm().item() / (expected.norm().item() or 1.0)


def assert_close(got, expected, tolerance, name="result"):
    error = relative_error(got, expected)
    assert error <= tolerance, f"{name}: relative error {error:.3g} exceeds {tolerance:.3g}"


@contextmanager
def poisoned_memory():
    """Make torch.empty return NaNs (the largest value, for integers), so unwritten elements show."""
    # The public switch also imports Inductor, which takes seconds.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)
