"""mHC in the table of ops.

The shape has n, width, kind (static or dynamic), iterations and norm (rmsnorm or layernorm).
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from hydralm.kernels import mhc
from hydralm.kernels.backend import Choice
from hydralm.kernels.choices import BACKENDS
from hydralm.kernels.description import Case, MicroBatch, Op, Shape, Tensors


def _select(requested: str, device: torch.device, dtype: torch.dtype, shape: Shape) -> Choice:
    dynamic = shape["kind"] == "dynamic"
    return mhc.select_backend(requested, device, dtype, shape["n"], shape["width"], dynamic=dynamic)


def _cases(shape: Shape, batch: MicroBatch) -> Iterator[Case]:
    n, width, dynamic = shape["n"], shape["width"], shape["kind"] == "dynamic"
    iterations = shape["iterations"]
    gains = {"gain": batch.weight(width, std=0.1, mean=1.0)}
    if shape["norm"] == "layernorm":
        gains["bias"] = batch.weight(width, std=0.1)

    def norm(t: Tensors) -> mhc.Normalization:
        return mhc.Normalization(t["gain"], t.get("bias"), 1e-5)

    def projection(t: Tensors) -> mhc.Projection:
        return mhc.Projection(t["fn"], t["base"], t["scale"])

    def mixing(logits: int, scales: int) -> Tensors:
        weights = {"log_alpha": torch.eye(n, device=batch.device)}
        if dynamic:
            fn, base = batch.weight(logits, n * width, std=(n * width) ** -0.5), batch.weight(logits, std=0.5)
            weights = {"fn": fn, "base": base, "scale": batch.weight(scales, std=0.1, mean=1.0)}
        # A lone stream has no mixture to learn, and those gradients would be rounding error alone.
        return {name: weight.requires_grad_(n > 1) for name, weight in weights.items()}

    def sublayer(t: Tensors, backend: str) -> Tensor:
        read: Callable[..., tuple[Tensor, mhc.Carry]] = mhc.dynamic_read if dynamic else mhc.static_read
        weights = projection(t) if dynamic else t["log_alpha"]
        normed, carry = read(t["streams"], weights, norm(t), iterations=iterations, backend=backend)
        return mhc.write(carry, normed, backend=backend)

    def collapse(t: Tensors, backend: str) -> Tensor:
        return mhc.collapse(t["streams"], projection(t) if dynamic else None, norm(t), backend=backend)

    def fused(t: Tensors, backend: str) -> Tensor:
        pending = mhc.PendingWrite(t["streams"], t["update"], (t["post"], t["post"], t["comb"]))
        normed, carry = mhc.write_and_read(
            pending, projection(t), norm(t), iterations=iterations, backend=backend
        )
        last = mhc.PendingWrite(carry.streams, normed, carry.maps)
        ending = mhc.Projection(t["fn"][:n], t["base"][:n], t["scale"][:1])
        return mhc.write_and_collapse(last, ending, norm(t), backend=backend)

    rows = {"streams": batch.activation(n, width)}
    # Under pure noise, the gradient of a few mixing weights can cancel to almost nothing by chance.
    d_streams = rows["streams"].detach() + batch.noise(n, width)
    backends = MHC.backends if dynamic else ("triton",)
    yield Case("mhc", backends, sublayer, rows, {**gains, **mixing(n * (n + 2), 3)}, d_streams)
    weights = {**gains, **(mixing(n, 1) if dynamic else {})}
    yield Case("mhc collapse", backends, collapse, rows, weights, d_streams[:, :, 0].contiguous())
    if dynamic and shape["norm"] == "rmsnorm":
        shares = {"post": batch.noise(n, dtype=torch.float32), "comb": batch.noise(n, n, dtype=torch.float32)}
        rows = rows | {name: logits.softmax(-1).requires_grad_() for name, logits in shares.items()}
        rows["update"] = batch.activation(width)
        weights = {**gains, **mixing(n * (n + 2), 3)}
        yield Case("mhc fused", ("cuda",), fused, rows, weights, d_streams[:, :, 0].contiguous())


MHC = Op("mhc", BACKENDS["mhc"], _select, _cases)
