"""Running one case on each backend, and judging the results by the reference in higher precision."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hydralm.checking.timing import milliseconds
from hydralm.kernels.backend import BackendError
from hydralm.kernels.description import Case, MicroBatch, Tensors

OUTPUT = "output"
# The most ‖error‖ / ‖reference‖ of an output, and of a gradient.
TOLERANCES = {torch.bfloat16: (1e-2, 2e-2), torch.float32: (1e-4, 1e-4)}
WIDER = {torch.bfloat16: torch.float32, torch.float32: torch.float64}
# The reference keeps far more than the kernels do, so it takes only as many rows at once as make this.
REFERENCE_TOKENS = 4096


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


def check_case(case: Case, batch: MicroBatch, compile_fallback: bool = False) -> Iterator[Result]:
    """The torch backend's result, and then each GPU backend's."""
    expected = _reference(case, batch)
    limits = (0.0, 0.0) if case.exact else TOLERANCES[batch.dtype]
    tensors, fallback_ms = {**case.rows, **case.weights}, None
    for backend in ("torch", *case.gpu_backends):
        forward = functools.partial(case.run, backend=backend)  # type: ignore[call-arg]
        if backend == "torch" and compile_fallback and not case.exact:
            forward = torch.compile(forward, dynamic=False)  # type: ignore[assignment]
        run = functools.partial(_results, forward, tensors, case.d_output)
        try:
            errors = {name: relative_error(got, expected[name]) for name, got in run().items()}
            ms = milliseconds(run, batch.device)
        except BackendError as error:
            yield Result(case.name, backend, "skipped", {}, note=str(error).partition(". Use ")[0])
        except Exception as error:  # one broken kernel must not hide the others' results
            spared = backend == "torch" and isinstance(error, torch.OutOfMemoryError)
            note = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.200}"
            yield Result(case.name, backend, "skipped" if spared else "failed", {}, note=note)
            if batch.device.type == "cuda":
                torch.cuda.synchronize()  # raises if the failure has left the GPU unusable
        else:
            wrong = [name for name, error in errors.items() if not error <= limits[name != OUTPUT]]
            note = ", ".join(f"{name} exceeds {limits[name != OUTPUT]:g}" for name in wrong)
            yield Result(case.name, backend, "mismatch" if wrong else "ok", errors, ms, fallback_ms, note)
            fallback_ms = ms if backend == "torch" else fallback_ms


def relative_error(got: Tensor, expected: Tensor) -> float:
    """Infinite for a NaN or a wrong shape, and the absolute error where zeros are expected."""
    if got.shape != expected.shape:
        return math.inf
    expected = expected if expected.is_floating_point() else expected.float()
    error = (got.to(expected.dtype) - expected).norm().item() / (expected.norm().item() or 1.0)
    return math.inf if math.isnan(error) else error


def _results(
    forward: Callable[[Tensors], Tensor], tensors: Tensors, d_output: Tensor | None
) -> dict[str, Tensor]:
    if d_output is None:
        with torch.no_grad():
            return {OUTPUT: forward(tensors)}
    leaves = {
        name: tensor.detach().requires_grad_() for name, tensor in tensors.items() if tensor.requires_grad
    }
    output = forward({**tensors, **leaves})
    gradients = torch.autograd.grad(output, list(leaves.values()), d_output.to(output.dtype))
    return {OUTPUT: output.detach(), **dict(zip(leaves, gradients, strict=True))}


def _reference(case: Case, batch: MicroBatch) -> dict[str, Tensor]:
    def widened(tensor: Tensor) -> Tensor:
        return tensor.to(WIDER[batch.dtype]) if tensor.is_floating_point() and not case.exact else tensor

    weights = {name: widened(weight) for name, weight in case.weights.items()}
    rows, at_once = len(next(iter(case.rows.values()))), max(1, REFERENCE_TOKENS // batch.seq_len)
    pieces: dict[str, list[Tensor]] = {}
    sums: dict[str, Tensor] = {}
    for start in range(0, rows, at_once):
        some = slice(start, start + at_once)
        tensors = weights | {name: widened(tensor[some]) for name, tensor in case.rows.items()}
        d_output = case.d_output[some] if case.d_output is not None and case.d_output.dim() else case.d_output
        for name, piece in _results(lambda t: case.run(t, "torch"), tensors, d_output).items():
            if name in weights or piece.dim() == 0:
                sums[name] = sums.get(name, 0) + piece
            else:
                pieces.setdefault(name, []).append(piece)
    return sums | {name: torch.cat(parts) for name, parts in pieces.items()}
