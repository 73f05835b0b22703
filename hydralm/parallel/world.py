"""The ranks of a run, and the few things that they must agree on. One process is a world of one."""

import gc
import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from hydralm.common.console import console
from hydralm.common.errors import UserError
from hydralm.common.torch_internals import forget_device_meshes

T = TypeVar("T")

_jobs = itertools.count()


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    # On gloo, so that the hosts can agree without waiting for their GPUs. None without a launcher.
    hosts: dist.ProcessGroup | None = None

    @property
    def distributed(self) -> bool:
        return self.hosts is not None

    @property
    def leads(self) -> bool:
        """The leader alone writes to the run folder, wandb and the terminal."""
        return self.rank == 0

    @property
    def capturable(self) -> bool:
        """Whether a CUDA graph can hold the collectives. gloo's run on the host."""
        return self.device.type == "cuda" and not (self.distributed and dist.get_backend() == "gloo")

    def share(self, items: range) -> range:
        """This rank's part of a range whose length the world's size divides."""
        length = len(items) // self.size
        return items[self.rank * length : (self.rank + 1) * length]

    def sum_(self, tensor: Tensor) -> Tensor:
        if self.distributed:
            dist.all_reduce(tensor)
        return tensor

    def max_(self, tensor: Tensor) -> Tensor:
        if self.distributed:
            dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor

    def any(self, *flags: bool) -> list[bool]:
        if not self.distributed:
            return list(flags)
        votes = torch.tensor(flags, dtype=torch.int32)
        dist.all_reduce(votes, group=self.hosts)
        return votes.bool().tolist()

    def from_all(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.distributed:
            dist.all_gather_object(values, value, group=self.hosts)
        return values

    def from_leader(self, function: Callable[[], T]) -> T:
        """Only the leader calls `function`. Every rank gets its result, or its refusal."""
        if not self.distributed:
            return function()
        message: list[Any] = [None]
        if self.leads:
            try:
                message = [function()]
            except UserError as error:
                message = [error]
        dist.broadcast_object_list(message, src=0, group=self.hosts)
        if isinstance(message[0], UserError):
            raise message[0]
        return message[0]


def launched_as_rank() -> bool:
    """Whether the environment says how to meet other ranks. Some hosts set a few of torchrun's variables."""
    if not {"RANK", "WORLD_SIZE"} <= os.environ.keys():
        return False
    rank, size = os.environ["RANK"], os.environ["WORLD_SIZE"]
    found = f"The environment has RANK={rank} and WORLD_SIZE={size}"
    fix = "Start the ranks with torchrun, or unset both to train in one process."
    if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
        raise UserError(f"{found}, which name no rank. {fix}")
    missing = [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]
    if missing and int(size) > 1:
        raise UserError(f"{found}, but no {' or '.join(missing)}. {fix}")
    return not missing


@contextmanager
def join_world(device: torch.device) -> Iterator[World]:
    """Meet the other ranks if torchrun started this process, and leave no group behind."""
    if not (dist.is_initialized() or launched_as_rank()):
        yield World(device)
        return
    with ExitStack() as cleanup:
        if device.type == "cuda":
            device = _own_gpu()
        if not dist.is_initialized():
            store, rank, size = next(dist.rendezvous("env://"))
            # torchrun's store outlives restarts and the jobs of a sweep, and still holds their addresses.
            store = dist.PrefixStore(f"{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_jobs)}", store)
            backend = "nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, store=store, rank=rank, world_size=size)
        world = World(device, dist.get_rank(), dist.get_world_size(), host_group())
        console.quiet = not world.leads
        cleanup.callback(setattr, console, "quiet", False)
        yield world
        # Not after a failure: that would wait for ranks which may be in the middle of a collective.
        _leave()


def host_group() -> dist.ProcessGroup:
    """A new group of all ranks for CPU tensors. A thread that communicates needs one of its own."""
    return dist.new_group(backend="gloo" if dist.get_backend() == "nccl" else None)


def _own_gpu() -> torch.device:
    index, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if index >= count:
        raise UserError(f"This node has {count} GPU(s) and more ranks than that. Lower --nproc-per-node.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _leave() -> None:
    from hydralm.model.megatron import parallel_state

    gc.collect()  # NCCL waits for every CUDA graph that holds one of its collectives to be freed
    dist.barrier(group=host_group())
    parallel_state.destroy_model_parallel()
    dist.destroy_process_group()
    forget_device_meshes()
