"""The head and its cross-entropy at the size of hydra_base."""

from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks.harness import GRADIENT_TOLERANCE, Workload, require_close
from hydralm.kernels.loss import head_cross_entropy

TOKENS, WIDTH, VOCABULARY = 4 * 4096, 1024, 32768


def loss() -> Workload:
    hidden = torch.randn(TOKENS, WIDTH, device="cuda", dtype=torch.bfloat16)
    weight = 0.02 * torch.randn(VOCABULARY, WIDTH, device="cuda")
    targets = torch.randint(VOCABULARY, (TOKENS,), device="cuda")

    def run(
        op: Callable[..., Tensor], backend: str, dtype: torch.dtype = torch.bfloat16
    ) -> dict[str, Tensor]:
        leaves = hidden.to(dtype).detach().requires_grad_(), weight.detach().requires_grad_()
        total = op(*leaves, targets, backend)
        d_hidden, d_weight = torch.autograd.grad(total, leaves)
        return {"loss": total.detach(), "d_hidden": d_hidden, "d_weight": d_weight}

    def ours() -> dict[str, Tensor]:
        return run(head_cross_entropy, "triton")

    compiled = torch.compile(head_cross_entropy)
    return Workload(
        ours,
        check=lambda: require_close(
            ours(), run(head_cross_entropy, "torch", torch.float32), GRADIENT_TOLERANCE
        ),
        fallback=lambda: run(compiled, "torch"),
    )


CASES = {"loss": loss}
