"""Cross-entropy a chunk of tokens at a time, so that only one chunk's logits ever exist.

Each chunk's logits are turned into their own gradient in place and multiplied out at once. The
backward pass only scales the results, so no product is computed twice.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hydralm.kernels.loss.reference import IGNORED

LOGITS_PER_CHUNK = 2**26  # 128 MiB in bf16
LARGEST_BLOCK = 8192


@triton.jit
def _cross_entropy_rows(
    logits: tl.tensor,
    targets: tl.tensor,
    losses: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    IGNORED: tl.constexpr,
    WRITE_GRADIENT: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCABULARY
    target = tl.load(targets + row)
    scored = target != IGNORED
    # A target outside the vocabulary makes the loss NaN rather than reading out of bounds.
    known = (target >= 0) & (target < VOCABULARY)
    target_logit = tl.load(logits + target, mask=known, other=float("nan")).to(tl.float32)

    largest = -float("inf")
    total = 0.0
    for start in range(0, VOCABULARY, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        block = tl.load(logits + columns, mask=columns < VOCABULARY, other=-float("inf")).to(tl.float32)
        new_largest = tl.maximum(largest, tl.max(block))
        total = total * tl.exp(largest - new_largest) + tl.sum(tl.exp(block - new_largest))
        largest = new_largest
    log_total = largest + tl.log(total)
    tl.store(losses + row, tl.where(scored, log_total - target_logit, 0.0))

    if WRITE_GRADIENT:
        tl.debug_barrier()  # every thread has read the target's logit before it is overwritten
        for start in range(0, VOCABULARY, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            block = tl.load(logits + columns, mask=columns < VOCABULARY).to(tl.float32)
            gradient = tl.exp(block - log_total) - (columns == target).to(tl.float32)
            tl.store(logits + columns, tl.where(scored, gradient, 0.0), mask=columns < VOCABULARY)


def loss_and_gradients(
    hidden: Tensor, weight: Tensor, targets: Tensor, loss: Tensor, gradients: tuple[Tensor, Tensor] | None
) -> None:
    """Fill `loss` and, if given, the gradients of hidden and (in fp32) of weight."""
    tokens, vocabulary = len(hidden), len(weight)
    weight, targets = weight.to(hidden.dtype), targets.contiguous()
    chunk_size = max(128, LOGITS_PER_CHUNK // vocabulary // 128 * 128)
    block = min(triton.next_power_of_2(vocabulary), LARGEST_BLOCK)
    scratch = hidden.new_empty(min(chunk_size, tokens), vocabulary)
    losses = hidden.new_empty(tokens, dtype=torch.float32)
    widen = {} if hidden.dtype == torch.float32 else {"out_dtype": torch.float32}
    if gradients:
        gradients[1].zero_()

    for start in range(0, tokens, chunk_size):
        rows = slice(start, start + chunk_size)
        logits = torch.mm(hidden[rows], weight.T, out=scratch[: tokens - start])
        _cross_entropy_rows[(len(logits),)](
            logits, targets[rows], losses[rows], vocabulary, block, IGNORED, bool(gradients), num_warps=16
        )
        if gradients:
            d_hidden, d_weight = gradients
            torch.mm(logits, weight, out=d_hidden[rows])
            torch.addmm(d_weight, logits.T, hidden[rows], out=d_weight, **widen)  # type: ignore[call-overload]
    torch.sum(losses, dim=0, out=loss)
