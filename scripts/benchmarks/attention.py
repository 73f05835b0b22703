"""Causal attention, forward and backward: 8 query heads and 2 key-value heads of 128."""

from functools import partial

import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.harness import Workload, example, micro_batch, workload
from hydralm.kernels.description import Tensors


def _cudnn(tensors: Tensors) -> Tensor:
    q, k, v = (tensors[name].transpose(1, 2) for name in "qkv")
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def attention(packed: bool = False, window: int | None = None) -> Workload:
    """PyTorch's cuDNN attention takes neither documents nor a window, so those cases have no peer."""
    batch = micro_batch(packed=packed)
    case = example("attention", batch, heads=8, kv_heads=2, head_dim=128, window=window)
    return workload(case, batch, peer=None if packed or window else _cudnn)


CASES = {
    "attention": attention,
    "attention_packed": partial(attention, packed=True),
    "attention_window": partial(attention, window=1024),
}
