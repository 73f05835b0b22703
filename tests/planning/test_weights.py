"""The bytes that a plan says a rank holds and sends, against a real trainer in a fake process group."""

import collections
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hydralm.common.torch_internals import fake_world
from hydralm.model.expert_bank import ExpertBank
from hydralm.model.mixers.moe import MoE
from hydralm.model.regions import checkpoint_activations
from hydralm.model.stack import HydraLM
from hydralm.parallel.capacity import HEADROOM, Capacities
from hydralm.parallel.experts import ShardedBank
from hydralm.parallel.layout import plan_layout
from hydralm.parallel.sharding import materialise
from hydralm.parallel.tensors import local
from hydralm.parallel.world import World, join_world
from hydralm.planning.planner import Planner
from hydralm.planning.traffic import bytes_by_kind
from hydralm.planning.weights import Weights, state_of
from hydralm.training.trainer import Trainer
from tests.planning.support import SEQ_LEN, filled_config
from tests.support.models import random_batch

CPU = torch.device("cpu")
TWO_WIDTHS = "+model.mixers.F={type:moe,width:64,top_k:3}"
EXTRAS = [
    "model.pattern=MEF",
    TWO_WIDTHS,
    "model.embedding={tied:true,skip:M,ngram_orders:[2],ngram_rows:64}",
]


class Wire(TorchDispatchMode):
    """Adds up what ring collectives would send. Every rank is taken to route as this one does."""

    def __init__(self):
        super().__init__()
        self.sent = collections.Counter()

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        if DTensor in types:
            return NotImplemented
        result, name = op(*arguments, **options or {}), op.__name__.replace("_", "")
        tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
        if op.namespace == "_c10d_functional" and "allgather" in name:
            self.sent["allgather"] += result.nbytes - tensors[0].nbytes
        elif op.namespace == "_c10d_functional" and "alltoall" in name:
            self.sent["alltoall"] += result.nbytes - result.nbytes // len(arguments[1])
        elif op.namespace == "c10d":
            group = next(leaf for leaf in arguments if isinstance(leaf, torch.ScriptObject))
            ranks, size = dist.ProcessGroup.unbox(group).size(), sum(tensor.nbytes for tensor in tensors)
            # A gather or a scatter is given a shard and the whole.
            shares = {"allgather": 1 / (ranks + 1), "reducescatter": 1 / (ranks + 1), "allreduce": 2 / ranks}
            (kind,) = (kind for kind in shares if kind in name)
            self.sent[kind] += (ranks - 1) * shares[kind] * size
        return result


def trainer_for(config, world, dtype=torch.float32):
    with torch.device("meta"):
        model = HydraLM(config.model, config.kernels, dtype)
    weights = Weights.of(model, model, config.optim)
    parallel = materialise(model, world, plan_layout(config, world.size, node_size=4), config.seed)
    checkpoint_activations(model, config.train.recompute)
    return Trainer(model, config, world, parallel), weights


def bytes_of(tensors):
    return sum(local(tensor).nbytes for tensor in tensors)


@pytest.mark.parametrize(
    "overrides",
    [[], ["optim=muon"], ["optim=muon", "optim.muon.beta2=0.9", *EXTRAS], ["model.moe.weights=mxfp4_frozen"]],
)
def test_one_rank_holds_what_the_plan_says(overrides):
    config = filled_config(*overrides)
    trainer, weights = trainer_for(config, World(CPU))
    parameters = list(trainer.model.parameters())
    packed = [buffer for bank in trainer.model.modules_of(ExpertBank) for buffer in bank.buffers()]
    moments = [tensor for name, tensor in trainer.optimizer.state().items() if not name.endswith(".step")]
    held = bytes_of(parameters + packed), bytes_of(p.grad for p in parameters), bytes_of(moments)
    assert state_of(weights, plan_layout(config, 1), config.optim) == held


@pytest.mark.parametrize(
    "overrides",
    [
        ["parallel.shard=1"],
        ["parallel.shard=optimizer", "optim=muon"],
        ["parallel.shard=optimizer", "parallel.ep=2"],
        ["parallel.shard=all", "optim=muon"],
        ["parallel.shard=4", "parallel.ep=2", "train.recompute=[moe]"],
        ["model.pattern=E-F", TWO_WIDTHS, "parallel.shard=4", "parallel.ep=2", "train.recompute=[moe_F]"],
        ["parallel.shard=all", "parallel.ep=4", "model.moe.weights=mxfp4_frozen"],
    ],
)
def test_one_of_eight_ranks_holds_and_sends_what_the_plan_says(overrides):
    sizes = ["model.pattern=E-E", "model.moe.experts=8", "model.streams.kind=none"]
    config = filled_config(*sizes, "train.batch_size=24", "train.micro_batch_size=1", *overrides, ranks=8)
    layout, batch = plan_layout(config, 8, node_size=4), random_batch(3, SEQ_LEN, device=CPU)
    with fake_world(8), join_world(CPU) as world:
        trainer, weights = trainer_for(config, world, torch.bfloat16)
        banks = trainer.model.modules_of(ShardedBank)
        masters = {master for bank in banks for master in bank.parameters()}
        gradients = bytes_of(each.grad for each in trainer.model.parameters() if each not in masters)
        gradients += bytes_of(total for bank in banks for total in bank.totals)
        for moe in trainer.model.modules_of(MoE):  # as balanced routing would leave them
            moe.experts.exchange_capacity = round(HEADROOM * SEQ_LEN * moe.config.top_k / layout.ep)
        with Wire() as wire, mock.patch.object(Capacities, "sufficed", return_value=True):
            trainer.step(batch)

    assert state_of(weights, layout, config.optim).gradients == gradients
    sent = bytes_by_kind(Planner(config, layout, config.kernels).traffic(1))
    planned = {
        "allgather": sent["dense_weights"] + sent["expert_weights"] + sent["muon_updates"],
        "reduced": sent["dense_gradients"] + sent["expert_gradients"],
    }
    wire.sent["reduced"] = wire.sent["reducescatter"] + wire.sent["allreduce"]
    # The plan leaves out the step's few totals.
    assert planned == pytest.approx({kind: wire.sent[kind] for kind in planned}, rel=0.002)
    # And the gates and ids that go with the rows.
    assert sent["tokens"] == pytest.approx(wire.sent["alltoall"], rel=0.04)
