"""Cross-entropy a chunk of tokens at a time, so that only one chunk's logits ever exist.

The product that makes the logits writes their exponentials instead. Those are the logits' gradient,
but for the target's element and a factor for each token, and the factor is applied to the narrow
operands and results. So nothing passes over the logits except the three products, and the backward
pass only scales what they gave.
"""

from functools import partial
from typing import Any

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from hydralm.kernels import fused_product, nvrtc
from hydralm.kernels.hardware import gpu_of
from hydralm.kernels.loss.reference import IGNORED
from hydralm.kernels.loss.softmax import LARGEST_UNSHIFTED, LOG2_E, exponentiate_logits, finish_rows

LOGITS_PER_CHUNK = 2**27  # 256 MiB in bf16
TILE = 128  # tokens, and logits of each
STEP_BYTES = 128  # of a row of hidden or weight, in each step of a tile's product
NARROW, CACHED_WEIGHT_BYTES = 512, 2**24


def loss_and_gradients(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    loss: Tensor,
    factors: Tensor,
    gradients: tuple[Tensor, Tensor] | None,
    cap: float | None,
    backend: str,
) -> None:
    """Fill `loss` and any `gradients`. That of hidden still lacks its rows' `factors`; weight's is fp32."""
    hidden, weight, targets = hidden.contiguous(), weight.to(hidden.dtype).contiguous(), targets.contiguous()
    (tokens, width), vocabulary = hidden.shape, len(weight)
    tiles = triton.cdiv(vocabulary, TILE)
    chunk_size = TILE * max(1, min(LOGITS_PER_CHUNK // (tiles * TILE**2), triton.cdiv(tokens, TILE)))
    scratch, normalised = hidden.new_empty(chunk_size, tiles * TILE), hidden.new_empty(chunk_size, width)
    partial_sums = hidden.new_empty(chunk_size, tiles, 2, dtype=torch.float32)
    losses = torch.empty_like(factors)
    widen = {} if hidden.dtype == torch.float32 else {"out_dtype": torch.float32}
    constants: dict[str, Any] = {"VOCABULARY": vocabulary, "WIDTH": width, "TILE": TILE, "CAP": cap}
    constants["ROUGH"] = hidden.dtype == torch.bfloat16
    row_warps = min(4, triton.next_power_of_2(triton.cdiv(width, 512)))

    for start in range(0, tokens, chunk_size):
        rows, count = slice(start, start + chunk_size), min(chunk_size, tokens - start)
        d_logits = scratch[:count, :vocabulary]
        if backend == "cuda":
            _exponentiate_on_hopper(hidden[rows], weight, d_logits, partial_sums, cap)
        else:
            _exponentiate(hidden[rows], weight, scratch, partial_sums, constants)
        finish_rows[(count,)](
            hidden[rows], weight, targets[rows], scratch, partial_sums,
            losses[rows], factors[rows], normalised, IGNORED, **constants, num_warps=row_warps,
        )  # fmt: skip
        if gradients:
            d_hidden, d_weight = gradients
            torch.mm(d_logits, weight, out=d_hidden[rows])
            product: Any = partial(torch.addmm, d_weight) if start else torch.mm
            product(d_logits.T, normalised[:count], out=d_weight, **widen)
    torch.sum(losses, dim=0, out=loss)
    if gradients and not tokens:
        gradients[1].zero_()


def _exponentiate_on_hopper(
    hidden: Tensor, weight: Tensor, out: Tensor, sums: Tensor, cap: float | None
) -> None:
    limit = LARGEST_UNSHIFTED.value
    macros = {"CAPPED": cap is not None, "SHIFTED": cap is None or cap * LOG2_E.value > limit}
    kernel = nvrtc.load("loss_exponentials.cu", "exponentiate_logits", out.device, **macros)
    fused_product.launch(kernel, hidden, weight, out, rest=(sums, float(cap or 1), limit))


def _exponentiate(
    hidden: Tensor, weight: Tensor, out: Tensor, sums: Tensor, constants: dict[str, Any]
) -> None:
    step = STEP_BYTES // hidden.element_size()
    matrices: list[Any] = [hidden, weight, out]
    aligned = all(x.data_ptr() % 16 == 0 and x.stride(0) * x.element_size() % 16 == 0 for x in matrices)
    if aligned and hidden.dtype == torch.bfloat16 and gpu_of(hidden.device).capability >= (9, 0):
        boxes = [TILE, step], [TILE, step], [TILE, TILE]
        matrices = list(map(TensorDescriptor.from_tensor, matrices, boxes))
    grid = triton.cdiv(len(hidden), TILE), sums.shape[1]
    options = {"ROW_AXIS": 0, "num_warps": 8, "num_stages": 3}
    if isinstance(matrices[0], TensorDescriptor):
        # Two programs share a Hopper multiprocessor: one multiplies while the other exponentiates.
        options["num_warps"] = 4
        if hidden.shape[1] <= NARROW and weight.nbytes <= CACHED_WEIGHT_BYTES:
            # Short products need a third. And with the weight in L2, a row's tiles can run together.
            grid = grid[::-1]
            options |= {"ROW_AXIS": 1, "num_stages": 2, "maxnreg": 168}
    exponentiate_logits[grid](*matrices, sums, len(hidden), STEP=step, **constants, **options)
