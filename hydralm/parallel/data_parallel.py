"""What a rank updates of a model, and what the ranks tell each other around an optimizer step."""

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.distributed.tensor import empty as distributed_empty

from hydralm.common.torch_internals import foreach_zero_
from hydralm.model.roles import roles_of
from hydralm.model.stack import HydraLM
from hydralm.parallel.buckets import Buckets, Share, share_of
from hydralm.parallel.capacity import Capacities
from hydralm.parallel.experts import ShardedBank
from hydralm.parallel.tensors import local, shard_count
from hydralm.parallel.world import World


class DataParallel:
    """It gives every parameter a gradient, which keeps its address since CUDA graphs accumulate into it.

    `mesh` is [replicas, owners], for the parameters that are not sharded. One process needs none.
    """

    def __init__(self, model: HydraLM, world: World, mesh: DeviceMesh | None = None) -> None:
        self._model, self._world, self._banks = model, world, model.modules_of(ShardedBank)
        self.capacities = Capacities(model, world)
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        whole = {name: p for name, p in trained.items() if not isinstance(p, DTensor)}
        self._buckets = None if mesh is None else Buckets(whole, roles_of(model), mesh)
        self._gradients: list[Tensor] = [total for bank in self._banks for total in bank.totals]
        self._gradients += self._buckets.gradients if self._buckets else []
        self.shares: dict[str, Share] = {}
        for name, parameter in trained.items():
            if parameter.grad is None or not world.distributed:
                parameter.grad = torch.zeros_like(parameter)
                self._gradients.append(local(parameter.grad))
            if self._buckets is None or name not in whole:
                self.shares[name] = share_of(parameter, copies=world.size // shard_count(parameter))
            elif name in self._buckets.shares:
                self.shares[name] = self._buckets.shares[name]

    @property
    def capturable(self) -> bool:
        """Whether a micro-batch can be a CUDA graph. A replay would leave out what the host does in it."""
        if self._world.device.type != "cuda" or isinstance(self._model, FSDPModule):
            return False
        return self._world.capturable or not any(bank.exchanges for bank in self._banks)

    def zero_grad(self) -> None:
        for bank in self._banks:  # a step that is being run again may have left some under way
            bank.finish_transfers()
        foreach_zero_(self._gradients)

    def reduce_gradients(self) -> None:
        """After the step's last micro-batch. Each share then has the gradient of the whole batch."""
        if self._buckets:
            self._buckets.reduce_gradients()
        for bank in self._banks:
            bank.reduce_gradients()

    def placeholders(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """For the keys of `state` that only other ranks have, since a checkpoint needs the same keys of all.

        Each is a DTensor on a mesh without this rank, so it has no values here. All ranks must call this.
        """
        world = self._world
        if world.size == 1:
            return {}
        meshes = [DeviceMesh(world.device.type, [rank]) for rank in (0, 1)]
        shapes = world.from_all({key: tensor.shape for key, tensor in state.items()})
        return {
            key: distributed_empty(shape, device_mesh=meshes[1 if world.leads else 0])
            for each in shapes
            for key, shape in each.items()
            if key not in state
        }

    def gather_weights(self) -> None:
        """After the shares have changed. The experts follow when their mixers are refreshed."""
        if self._buckets:
            self._buckets.gather_weights()
