"""The one function that turns a meta model into this rank's share of a real one."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from megatron.core import parallel_state
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method

from hydralm.model.expert_bank import ExpertBank
from hydralm.model.stack import HydraLM
from hydralm.model.sublayer import mixer_of
from hydralm.parallel.experts import ExpertGroups, ShardedBank
from hydralm.parallel.layout import Layout
from hydralm.parallel.world import World

Weights = Callable[[str], dict[str, Tensor]]


def materialise(
    model: HydraLM, world: World, layout: Layout, seed: int, weights: Weights | None = None
) -> None:
    """Initialise one unit at a time, or load it from `weights(prefix)`, and shard it before the next.

    So no rank ever holds the whole model, and the initial weights are the same in every layout.
    """
    shard = _sharder(model, world, layout) if world.distributed else None
    for name, unit in model.initialised_units(world.device, seed):
        if weights is not None:
            unit.load_state_dict(weights(f"{name}."))
        if shard:
            shard(unit)
    if shard:
        # The root has no parameters of its own. It lets FSDP fetch the next unit ahead of time.
        shard(model)
        register_fsdp_forward_method(model, "loss")


def _sharder(model: HydraLM, world: World, layout: Layout) -> Callable[[nn.Module], None]:
    def mesh(**sizes: int) -> DeviceMesh:
        return init_device_mesh(world.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))

    parallel_state.initialize_model_parallel(
        expert_model_parallel_size=layout.ep, create_gloo_process_groups=False
    )
    # Megatron has no groups for sharding within part of the ranks, so those come from meshes.
    dense = mesh(replicate=layout.ranks // layout.shard, shard=layout.shard)
    replicas = layout.ranks // layout.expert_owners
    groups = ExpertGroups(
        owners=mesh(replicate=replicas, owners=layout.expert_owners),
        dispatch=parallel_state.get_expert_model_parallel_group(),
        peers=mesh(replicate=replicas, peers=layout.expert_shard, ep=layout.ep).get_group("peers"),
    )

    # It warns of writing in place to the streams, which nothing does.
    warnings.filterwarnings("ignore", message="FSDP2-wrapped module .* returned a view tensor")

    masters: set[nn.Parameter] = set()

    def spread(bank: ExpertBank) -> ExpertBank:
        return ShardedBank(bank, groups, model.dtype)

    def shard(unit: nn.Module) -> None:
        mixers = [mixer_of(unit)] if unit in model.layers else []
        masters.update(master for mixer in mixers for master in mixer.shard(spread))
        sharded = fully_shard(
            unit,
            mesh=dense["shard"] if layout.shard == layout.ranks else dense,
            reshard_after_forward=True,
            ignored_params=masters,
        )
        # Sum and do not average: the optimizer divides once, by the step's tokens.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)

    return shard


@contextmanager
def micro_batch_of(model: HydraLM, last: bool) -> Iterator[None]:
    """Around each micro-batch. Shards are reduced every time, but replicas only after the step's last."""
    if isinstance(model, FSDPModule):
        model.set_requires_all_reduce(last)
    yield
    if last and isinstance(model, FSDPModule):
        for bank in model.modules_of(ShardedBank):
            bank.reduce_over_replicas()
