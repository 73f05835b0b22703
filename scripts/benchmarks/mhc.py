"""One mHC read and write around an identity sublayer, forward and backward, with the fused RMSNorm."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from benchmarks.harness import GRADIENT_TOLERANCE, OUTPUT_TOLERANCE, Workload, require_close
from hydralm.kernels import mhc

BATCH, LENGTH, WIDTH = 4, 4096, 1024

Inputs = dict[str, Tensor]


def _inputs(n: int, dynamic: bool) -> Inputs:
    randn = partial(torch.randn, device="cuda")
    inputs = {"streams": randn(BATCH, LENGTH, n, WIDTH).bfloat16(), "gain": 1 + 0.1 * randn(WIDTH)}
    if not dynamic:
        return inputs | {"log_alpha": randn(n, n)}
    rows = n * (n + 2)
    return inputs | {"fn": 0.02 * randn(rows, n * WIDTH), "base": randn(rows), "scale": 1 + 0.1 * randn(3)}


def _sublayer(inputs: Inputs, backend: str) -> Tensor:
    norm = mhc.Normalization(inputs["gain"], None, 1e-5)
    if "fn" in inputs:
        projection = mhc.Projection(inputs["fn"], inputs["base"], inputs["scale"])
        normed, carry = mhc.dynamic_read(inputs["streams"], projection, norm, backend=backend)
    else:
        normed, carry = mhc.static_read(inputs["streams"], inputs["log_alpha"], norm, backend=backend)
    return mhc.write(carry, normed, backend=backend)


def _step(sublayer: Callable[[Inputs], Tensor], inputs: Inputs, d_out: Tensor) -> tuple[Inputs, Inputs]:
    leaves = {name: value.detach().requires_grad_() for name, value in inputs.items()}
    out = sublayer(leaves)
    grads = torch.autograd.grad(out, list(leaves.values()), d_out)
    return {"out": out.detach()}, dict(zip(leaves, grads, strict=True))


def _workload(n: int, dynamic: bool) -> Workload:
    inputs = _inputs(n, dynamic)
    d_out = torch.randn_like(inputs["streams"])
    ours = partial(_step, partial(_sublayer, backend="auto"), inputs, d_out)
    reference = partial(_sublayer, backend="torch")

    def check() -> None:
        outputs, grads = ours()
        expected = _step(reference, {name: value.float() for name, value in inputs.items()}, d_out.float())
        require_close(outputs, expected[0], OUTPUT_TOLERANCE)
        require_close(grads, expected[1], GRADIENT_TOLERANCE)

    # Compiled on first use, as torch.compile takes seconds to import.
    compiled = cache(partial(torch.compile, reference))
    return Workload(ours, check, fallback=lambda: _step(compiled(), inputs, d_out))


CASES = {
    "mhc_dynamic": partial(_workload, n=4, dynamic=True),
    "mhc_static": partial(_workload, n=2, dynamic=False),
}
