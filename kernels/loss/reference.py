"""The head and cross-entropy in plain PyTorch. It holds all the logits."""

import torch
import torch.nn.functional as F
from torch import Tensor

IGNORED = -100  # a target that is not scored


def head_cross_entropy_reference(
    hidden: Tensor, weight: Tensor, targets: Tensor, cap: float | None = None
) -> Tensor:
    logits = F.linear(hidden, weight.to(hidden.dtype))
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if cap is not None:
        logits = cap * torch.tanh(logits / cap)
    return F.cross_entropy(logits, targets, ignore_index=IGNORED, reduction="sum")
