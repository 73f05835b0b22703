"""Operands for kernels that read 16 bytes at a time, or copy with TMA."""

from torch import Tensor


def aligned(tensor: Tensor) -> Tensor:
    """The tensor itself if it is contiguous and starts on a multiple of 16 bytes, or else such a copy."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor
