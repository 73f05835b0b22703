"""How csrc/m2rnn_rows.cuh sees [batch, length, channels] tensors."""

import math

import torch
from torch import Tensor


def dense_channels(*tensors: Tensor) -> list[Tensor]:
    return [x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format) for x in tensors]


def fields(*tensors: Tensor) -> list[int]:
    """Those of a `Rows` for each tensor."""
    return [field for x in tensors for field in (x.data_ptr(), x.stride(0), x.stride(1))]


def macros(widest_vector: int, *tensors: Tensor) -> dict[str, int]:
    """VECTOR is the most channels that all the tensors let a thread move at once."""
    offsets = [n for x in tensors for n in (x.data_ptr() // x.element_size(), *x.stride()[:2], x.shape[2])]
    return {"VECTOR": math.gcd(widest_vector, *offsets), "FP32": tensors[0].dtype == torch.float32}
