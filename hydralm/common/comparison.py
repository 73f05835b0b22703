"""Comparing a result with its reference."""

from typing import NamedTuple

import torch
from torch import Tensor


class Tolerance(NamedTuple):
    """The largest relative errors allowed against a reference in higher precision."""

    output: float
    gradient: float


TOLERANCES = {torch.bfloat16: Tolerance(1e-2, 2e-2), torch.float32: Tolerance(1e-4, 1e-4)}


def relative_error(got: Tensor, expected: Tensor) -> float:
    """‖got − expected‖ / ‖expected‖, or the absolute error where zeros are expected. A NaN gives NaN."""
    if got.shape != expected.shape:
        raise AssertionError(f"shape {tuple(got.shape)}, not {tuple(expected.shape)}")
    expected = expected.detach().to(got.device, torch.float64)
    return (got.detach() - expected).norm().item() / (expected.norm().item() or 1.0)


def worst_row_error(got: Tensor, expected: Tensor) -> float:
    """The largest relative error of a row. One that is shorter than average counts as of average length."""
    norms = expected.double().norm(dim=-1)
    errors = (got.double() - expected).norm(dim=-1) / norms.clamp(min=norms.mean().item() or 1.0)
    return errors.max().item()


def assert_close(got: Tensor, expected: Tensor, tolerance: float, name: str = "result") -> None:
    if not (error := relative_error(got, expected)) <= tolerance:
        raise AssertionError(f"{name}: relative error {error:.3g} exceeds {tolerance:.3g}")
