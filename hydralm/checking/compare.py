"""Running one case on each backend, and judging the results by the reference in higher precision."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hydralm.common.comparison import TOLERANCES, Tolerance, relative_error
from hydralm.common.timing import milliseconds
from hydralm.kernels.backend import BackendError
from hydralm.kernels.description import Case, MicroBatch, Tensors
from hydralm.model.mixer import CannotDecode

OUTPUT = "output"
WIDER = {torch.bfloat16: torch.float32, torch.float32: torch.float64}
# The reference keeps far more than the kernels do, so it takes only as many rows at once as make this.
REFERENCE_TOKENS = 4096
# A longer run is not worth capturing: it has either few launches for its length, or far too many.
LONGEST_CAPTURED_MS = 100


class Result(NamedTuple):
    case: str
    backend: str
    status: str  # ok, mismatch, failed or skipped
    errors: dict[str, float]  # of the output, and of each tensor's gradient
    ms: float | None = None  # forward and, if the case has one, backward
    fallback_ms: float | None = None
    note: str = ""

    @property
    def passed(self) -> bool:
        return self.status in ("ok", "skipped")


def attempt(name: str, backend: str, device: torch.device, check: Callable[[], Result]) -> Result:
    """An error becomes a result, so that one broken kernel or mixer does not hide the others' results."""
    try:
        return check()
    except (BackendError, CannotDecode) as error:
        return Result(name, backend, "skipped", {}, note=str(error).partition(". Use ")[0])
    except Exception as error:
        if device.type == "cuda":
            torch.cuda.synchronize()  # raises if the failure has left the GPU unusable
        spared = backend == "torch" and isinstance(error, torch.OutOfMemoryError)
        note = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.200}"
        return Result(name, backend, "skipped" if spared else "failed", {}, note=note)


def check_case(case: Case, batch: MicroBatch, compile_fallback: bool = False) -> Iterator[Result]:
    """The torch backend's result, and then each GPU backend's."""
    expected, fallback_ms = functools.cache(lambda: reference(case, batch)), None
    if compile_fallback:
        torch.compiler.reset()  # all cases share one function, which Dynamo would compile only so often

    def check(backend: str) -> Result:
        run = runner(case, backend, compiled=backend == "torch" and compile_fallback and not case.exact)
        errors = errors_of(run(), expected())
        ms = milliseconds(run, batch.device, capture_below_ms=LONGEST_CAPTURED_MS)
        note = excesses(errors, Tolerance(0.0, 0.0) if case.exact else TOLERANCES[batch.dtype])
        return Result(case.name, backend, "mismatch" if note else "ok", errors, ms, fallback_ms, note)

    for backend in ("torch", *case.gpu_backends):
        yield (result := attempt(case.name, backend, batch.device, functools.partial(check, backend)))
        fallback_ms = result.ms if backend == "torch" else fallback_ms


def errors_of(got: Tensors, expected: Tensors) -> dict[str, float]:
    """A NaN counts as infinite, so that it ranks as the worst."""
    errors = {name: relative_error(tensor, expected[name]) for name, tensor in got.items()}
    return {name: math.inf if math.isnan(error) else error for name, error in errors.items()}


def excesses(errors: dict[str, float], tolerance: Tolerance) -> str:
    limits = {name: tolerance.output if name == OUTPUT else tolerance.gradient for name in errors}
    return ", ".join(f"{name} exceeds {limit:g}" for name, limit in limits.items() if errors[name] > limit)


def runner(case: Case, backend: str, *, compiled: bool = False) -> Callable[[], Tensors]:
    """A function that gives the case's output and gradients on one backend."""

    def forward(tensors: Tensors) -> Tensor:
        return case.run(tensors, backend)

    run = torch.compile(forward, dynamic=False, fullgraph=backend != "torch") if compiled else forward
    return functools.partial(differentiate, run, {**case.rows, **case.weights}, case.d_output)


def differentiate(forward: Callable[[Tensors], Tensor], tensors: Tensors, d_output: Tensor | None) -> Tensors:
    if d_output is None:
        with torch.no_grad():
            return {OUTPUT: forward(tensors)}
    leaves = {
        name: tensor.detach().requires_grad_() for name, tensor in tensors.items() if tensor.requires_grad
    }
    output = forward({**tensors, **leaves})
    gradients = torch.autograd.grad(output, list(leaves.values()), d_output.to(output.dtype))
    return {OUTPUT: output.detach(), **dict(zip(leaves, gradients, strict=True))}


def reference(case: Case, batch: MicroBatch) -> Tensors:
    def widened(tensor: Tensor) -> Tensor:
        return (
            tensor.to(WIDER[batch.dtype])
            if tensor.is_floating_point() and case.widens and not case.exact
            else tensor
        )

    weights = {name: widened(weight) for name, weight in case.weights.items()}
    rows, at_once = len(next(iter(case.rows.values()))), max(1, REFERENCE_TOKENS // batch.seq_len)
    chunks: dict[str, list[Tensor]] = {}
    sums: dict[str, Tensor] = {}
    for start in range(0, rows, at_once):
        some = slice(start, start + at_once)
        tensors = weights | {name: widened(tensor[some]) for name, tensor in case.rows.items()}
        d_output = case.d_output[some] if case.d_output is not None and case.d_output.dim() else case.d_output
        for name, chunk in differentiate(lambda t: case.run(t, "torch"), tensors, d_output).items():
            if name in weights or chunk.dim() == 0:
                sums[name] = sums.get(name, 0) + chunk
            else:
                chunks.setdefault(name, []).append(chunk)
    return sums | {name: torch.cat(parts) for name, parts in chunks.items()}
