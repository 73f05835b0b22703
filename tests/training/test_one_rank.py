"""What one rank holds and does, in a fake process group. test_parallel.py has real ranks."""

import math
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
from torch.distributed.tensor import DTensor

from hydralm.common.torch_internals import compiled_graphs, fake_world
from hydralm.config.defaults import with_defaults
from hydralm.config.overrides import load_config
from hydralm.model.forward_only import forward_only
from hydralm.model.regions import compile_model
from hydralm.model.roles import roles_of
from hydralm.model.stack import HydraLM, meta_model
from hydralm.parallel import capacity, collectives
from hydralm.parallel.buckets import plan_buckets
from hydralm.parallel.layout import Layout, plan_layout
from hydralm.parallel.sharding import materialise
from hydralm.parallel.world import World, join_world
from hydralm.training.trainer import Trainer, build_trainer
from tests.support.models import EVERY_PART, random_batch, tiny_config
from tests.support.numerics import assert_close

CPU = torch.device("cpu")
ROWS, SEQ_LEN = 2, 32
EXPERTS = ["model.pattern=EE", "model.streams.kind=none", "parallel.shard=optimizer", "parallel.ep=4"]


def trainer_in(world, *overrides, dtype=torch.float32):
    config = with_defaults(tiny_config(f"train.batch_size={ROWS * world.size}", *overrides), CPU, world.size)
    with torch.device("meta"):
        model = HydraLM(config.model, config.kernels, dtype)
    return Trainer(model, config, world, materialise(model, world, plan_layout(config, world.size), seed=0))


@contextmanager
def rank_of(ranks, *overrides, device=CPU, **options):
    with fake_world(ranks), join_world(device) as world:
        yield trainer_in(world, *overrides, **options)


@pytest.fixture
def batch():
    return random_batch(ROWS, SEQ_LEN, device=CPU)


@pytest.mark.parametrize(
    ("shard", "node_size", "expected"),
    [
        ("optimizer", 8, Layout(16, 8, 1, 8, whole=True)),
        ("optimizer", 1, Layout(16, 16, 1, 8, whole=True)),
        ("optimizer", 6, Layout(16, 16, 1, 8, whole=True)),
        ("1", 8, Layout(16, 1, 1, 1, whole=True)),
        ("node", 8, Layout(16, 8, 1, 8, whole=False)),
        ("all", 8, Layout(16, 16, 1, 8, whole=False)),
    ],
)
def test_the_optimizer_is_split_within_a_node_if_it_can_be(shard, node_size, expected):
    assert (
        plan_layout(load_config([f"parallel.shard={shard}", "model.moe.experts=8"]), 16, node_size)
        == expected
    )


def test_eight_ranks_get_even_shares_of_hydra_base():
    config = load_config(["model=hydra_base"])
    model = meta_model(config.model, config.kernels, CPU)
    shapes = {name: p.shape for name, p in model.named_parameters() if ".experts." not in name}
    buckets = list(plan_buckets(shapes, roles_of(model), 8))
    assert sorted(name for bucket in buckets for name in bucket.starts) == sorted(shapes)
    assert 8 * sum(bucket.chunk for bucket in buckets) < 1.01 * sum(map(math.prod, shapes.values()))


def test_fsdp_gathers_matrices_in_bf16_and_rounds_nothing_else(batch):
    plain = trainer_in(World(CPU), *EVERY_PART, dtype=torch.bfloat16).model
    seen = {}

    def note_dtypes(unit, arguments):
        seen.update({(unit, name): parameter.dtype for name, parameter in unit.named_parameters()})

    with rank_of(1, *EVERY_PART, "parallel.shard=all", dtype=torch.bfloat16) as trainer:
        model = trainer.model
        for unit in (model.embedding, *model.layers, model.head):
            unit.register_forward_pre_hook(note_dtypes)
        assert torch.equal(model.loss(*batch[:3])[0], plain.loss(*batch[:3])[0])
        assert isinstance(model.embedding.weight, DTensor)
    for (unit, name), dtype in seen.items():
        matrix = roles_of(unit)[name].kind in ("matrix", "head") and ".experts." not in name
        assert dtype == (torch.bfloat16 if matrix and unit is not model.embedding else torch.float32), name


def test_a_step_is_run_again_only_if_tokens_were_left_out_and_capacities_follow_the_routing(batch):
    with rank_of(4, *EXPERTS, "optim.lr=1e-9") as trainer, mock.patch.object(capacity, "REVIEW_STEPS", 2):
        capacities, router = trainer.parallel.capacities, trainer.model.mixers[0].router

        def tries():
            with mock.patch.object(trainer.accumulator, "run", wraps=trainer.accumulator.run) as run:
                trainer.step(batch)
            return run.call_count

        assert tries() > 1
        assert tries() == 1
        even = capacities.sizes[0]
        assert even < ROWS * SEQ_LEN

        router.bias[0] = 10  # every token now goes to rank 0
        assert tries() > 1
        assert capacities.sizes[0] >= ROWS * SEQ_LEN

        router.bias[0] = 0
        assert [tries() for _ in range(3)] == [1, 1, 1]
        assert capacities.sizes[0] <= even


def test_a_forward_pass_outside_a_step_drops_no_token_and_every_capacity_shares_a_graph(batch):
    with rank_of(4, *EXPERTS) as trainer, forward_only():
        model, sizes = trainer.model, trainer.parallel.capacities.sizes
        torch.compiler.reset()
        compile_model(model, "regional", backend="eager")
        before = compiled_graphs()
        loss = model.loss(*batch[:3])[0]
        assert trainer.parallel.capacities.sizes == sizes
        for mixer in model.mixers:
            mixer.experts.exchange_capacity = ROWS * SEQ_LEN
        assert torch.equal(model.loss(*batch[:3])[0], loss)
        assert compiled_graphs() - before == 3  # the embedding, the layers and the head


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_the_kernels_pass_over_the_padding(backend):
    sizes = ["model.pattern=E", "model.width=256", "model.moe.width=128", "model.moe.experts=16"]
    results = []
    for name in (backend, "torch"):
        overrides = [*EXPERTS[1:], *sizes, f"kernels.experts={name}"]
        with rank_of(4, *overrides, device=torch.device("cuda"), dtype=torch.bfloat16) as trainer:
            bank = trainer.model.mixers[0].experts
            bank.exchange_capacity = ROWS * 512  # about half of it is padding
            x = (
                torch.randn(ROWS * 512, 256, generator=torch.manual_seed(0))
                .cuda()
                .bfloat16()
                .requires_grad_()
            )
            gates, expert_ids = x.detach()[:, :16].float().softmax(1).topk(2)
            y = bank(x, expert_ids, gates.requires_grad_())
            y.backward(x.detach())
            results.append([y.detach(), x.grad, gates.grad, *bank.totals])
    for got, expected in zip(*results, strict=True):
        assert_close(got, expected, 2e-2)


def gradients_on_gpu(ranks, *overrides):
    """Those of hydra_small's third step, which replays any CUDA graphs. 0 ranks is a plain process."""
    steady = ["model=hydra_small", "model.init.output_scale=1", "optim.lr=1e-12", "train.seq_len=512"]
    config = load_config([*steady, f"train.batch_size={ROWS * (ranks or 1)}", *overrides])
    batch = random_batch(ROWS, 512, device=CPU)
    with fake_world(ranks) if ranks else nullcontext(), join_world(torch.device("cuda", 0)) as world:
        config = with_defaults(config, world.device, world.size)
        model = meta_model(config.model, config.kernels, world.device)
        trainer = build_trainer(model, config, plan_layout(config, world.size), world)
        with mock.patch.object(collectives, "gather_chunks_"):  # the fake one would spoil the weights
            for _ in range(3):
                trainer.step(batch)
        return {name: share.values.grad.clone() for name, share in trainer.parallel.shares.items()}


def assert_same_gradients(got, expected):
    assert got.keys() == expected.keys()
    largest = max(grad.norm() for grad in expected.values())
    for name, grad in expected.items():
        if grad.norm() > 1e-3 * largest:  # the others are mostly rounding error
            assert_close(got[name], grad, 2e-2, name)


@pytest.mark.gpu
def test_every_kernel_takes_the_bf16_matrices_of_fsdp():
    assert_same_gradients(
        gradients_on_gpu(1, "compile=none", "parallel.shard=all"), gradients_on_gpu(0, "compile=none")
    )


@pytest.mark.gpu
def test_the_compiled_exchange_gives_the_gradients_of_the_eager_one():
    overrides = ["model.pattern=E", "parallel.shard=optimizer", "parallel.ep=4"]
    eager = gradients_on_gpu(4, *overrides, "compile=none", "compile.cuda_graphs=false")
    assert_same_gradients(gradients_on_gpu(4, *overrides, "compile=regional"), eager)
