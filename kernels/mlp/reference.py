"""The squared-ReLU MLP in plain PyTorch."""

import torch.nn.functional as F
from torch import Tensor


def relu2_mlp_reference(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
    hidden = F.relu(F.linear(x, up.to(x.dtype))).square()
    return F.linear(hidden, down.to(x.dtype))
