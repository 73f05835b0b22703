"""Tensors as the CUDA kernels' arguments."""

import ctypes
import math

import torch
from torch import Tensor

Fields = tuple[Tensor | int | None, ...]


def struct(*fields: Tensor | int | None) -> ctypes.Array:
    """A struct whose every field takes up 64 bits. A tensor gives its address, and None a null pointer."""
    devices = {str(field.device) for field in fields if isinstance(field, Tensor)}
    if len(devices) > 1:
        raise ValueError(f"m2rnn: the tensors must be on one device, not on {' and '.join(sorted(devices))}")
    words = [field.data_ptr() if isinstance(field, Tensor) else field or 0 for field in fields]
    return (ctypes.c_uint64 * len(words))(*words)


def rows(x: Tensor) -> Fields:
    """A `Rows` of csrc/m2rnn_rows.cuh."""
    return x, x.stride(0), x.stride(1)


def readable(x: Tensor, vector: int = 1) -> Tensor:
    """x, or a copy if its strides do not let a thread load `vector` neighbours of the last axis at once."""
    if x.stride(-1) == 1 and widest_vector(vector, x) == vector:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def widest_vector(limit: int, *tensors: Tensor) -> int:
    """The most neighbours, of `limit`'s divisors, that all the tensors let a thread move at once."""
    counts = [(x.data_ptr() // x.element_size(), *x.stride()[:-1], x.shape[-1]) for x in tensors]
    return math.gcd(limit, *(count for group in counts for count in group))
