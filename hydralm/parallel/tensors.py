"""Tensors that may or may not be sharded."""

import math

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor


def local(tensor: Tensor) -> Tensor:
    """This rank's part, sharing its memory, outside autograd."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def shard_count(tensor: Tensor) -> int:
    """How many ranks hold one copy of it between them."""
    if not isinstance(tensor, DTensor):
        return 1
    axes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in axes if placement.is_shard())


def sharded_like(whole: Tensor, shard: Tensor) -> Tensor:
    """`shard` as this rank's part of a tensor that is laid out as `whole` is, but for its last axis."""
    if not isinstance(whole, DTensor):
        return shard
    shape = whole.shape if whole.dim() < 2 else (*whole.shape[:-1], shard.shape[-1])
    like = torch.empty(shape, device="meta")
    return DTensor.from_local(
        shard, whole.device_mesh, whole.placements, shape=like.shape, stride=like.stride()
    )
