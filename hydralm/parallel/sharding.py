"""The one function that turns a meta model into this rank's share of a real one."""

import itertools
import warnings
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

from hydralm.common.torch_internals import overlap_collectives
from hydralm.model.expert_bank import ExpertBank
from hydralm.model.linear import Linear
from hydralm.model.megatron import parallel_state
from hydralm.model.roles import roles_of
from hydralm.model.stack import HydraLM
from hydralm.model.sublayer import mixer_of
from hydralm.parallel.data_parallel import DataParallel
from hydralm.parallel.experts import ExpertGroups, GradientTransfers, ShardedBank
from hydralm.parallel.layout import Layout
from hydralm.parallel.world import World

Weights = Callable[[str], dict[str, Tensor]]


def materialise(
    model: HydraLM, world: World, layout: Layout, seed: int, weights: Weights | None = None
) -> DataParallel:
    """Initialise one unit at a time, or load it from `weights(prefix)`, and shard it before the next.

    So no rank holds more of the model than its layout keeps, and the initial weights are the same in all.
    """
    sharder = _Sharder(model, world, layout) if world.distributed else None
    for name, unit in model.initialised_units(world.device, seed):
        if weights is not None:
            unit.load_state_dict(weights(f"{name}."))
        if sharder:
            sharder.shard(unit)
    if sharder:
        sharder.finish()
    return DataParallel(model, world, sharder.dense if sharder else None)


def begin_micro_batch(model: HydraLM, last: bool) -> None:
    """FSDP reduces its shards after every micro-batch, but its replicas only after the step's last."""
    if isinstance(model, FSDPModule):
        model.set_requires_all_reduce(last)


def gathered_by_fsdp(
    model: HydraLM, unit: nn.Module, masters: Collection[nn.Parameter]
) -> tuple[list[nn.Parameter], torch.dtype]:
    """What FSDP shards of the embedding, a layer or the head, and the dtype that it travels in.

    Matrices travel in the activations' precision, to which they would be cast anyway. FSDP has one dtype for
    a unit, so the parameters beside them stay whole, in fp32. The experts' `masters` are not FSDP's either.
    """
    if unit is model.embedding:  # its tables are read in fp32
        return list(unit.parameters()), torch.float32
    roles, experts = roles_of(unit), set(masters)
    matrices = {
        name: parameter
        for name, parameter in unit.named_parameters()
        if roles[name].kind in ("matrix", "head") and parameter not in experts
    }
    ours = all(isinstance(unit.get_submodule(name.rpartition(".")[0]), Linear) for name in matrices)
    cast = unit is model.head or ours or mixer_of(unit).autocast
    return list(matrices.values()), model.dtype if cast else torch.float32


class _Sharder:
    def __init__(self, model: HydraLM, world: World, layout: Layout) -> None:
        def mesh(**sizes: int) -> DeviceMesh:
            return init_device_mesh(world.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))

        self._model, self._layout = model, layout
        parallel_state.initialize_model_parallel(
            expert_model_parallel_size=layout.ep, create_gloo_process_groups=False
        )
        # Megatron has no groups for sharding within part of the ranks, so those come from meshes.
        self.dense = mesh(replicate=layout.ranks // layout.shard, shard=layout.shard)
        replicas = layout.ranks // layout.expert_owners
        self._groups = ExpertGroups(
            owners=mesh(replicate=replicas, owners=layout.expert_owners),
            dispatch=parallel_state.get_expert_model_parallel_group(),
            peers=mesh(replicate=replicas, peers=layout.expert_shard, ep=layout.ep).get_group("peers"),
            transfers=GradientTransfers(),
        )
        if layout.ep > 1:
            overlap_collectives()
            torch.compiler.config.dynamic_sources = r".*\.exchange_capacity"  # one graph for all capacities

    def shard(self, unit: nn.Module) -> None:
        masters = mixer_of(unit).shard(self._spread) if unit in self._model.layers else []
        if not self._layout.whole:
            self._fully_shard(unit, *gathered_by_fsdp(self._model, unit, masters))

    def finish(self) -> None:
        if self._layout.whole:
            return
        # It warns of writing in place to the streams, which nothing does.
        warnings.filterwarnings("ignore", message="FSDP2-wrapped module .* returned a view tensor")
        # The root has no parameters of its own. It lets FSDP fetch the next unit ahead of time.
        model = self._model
        self._fully_shard(model, [], torch.float32)
        register_fsdp_forward_method(model, "loss")
        units: list[Any] = [model.embedding, *model.layers, model.head]
        for unit, following in itertools.pairwise(units):
            unit.set_modules_to_forward_prefetch([following])

    def _spread(self, bank: ExpertBank) -> ExpertBank:
        return ShardedBank(bank, self._groups, self._model.dtype, keeps_gradients=self._layout.whole)

    def _fully_shard(self, unit: nn.Module, parameters: list[nn.Parameter], dtype: torch.dtype) -> None:
        sharded = fully_shard(
            unit,
            mesh=self.dense["shard"] if self._layout.shard == self._layout.ranks else self.dense,
            reshard_after_forward=True,
            mp_policy=MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
            ignored_params=set(unit.parameters()) - set(parameters),
        )
        # Sum and do not average: the optimizer divides once, by the step's tokens.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
