import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from hydralm.kernels.muon.reference import orthogonalise
from hydralm.parallel.tensors import local
from hydralm.training.muon import Matrix, Muon
from tests.support.numerics import DEVICE, assert_close
from tests.support.ranks import run_ranks
from tests.training.test_step import host_batch, make_trainer, snapshot

INTERLEAVED = (slice(0, None, 2), slice(1, None, 2))
EVERYTHING = {"polynomial": "polar_express", "beta2": 0.9, "cautious": True}


def matrix_of(weight, parts=(slice(None),), weight_decay=0.0):
    shard = local(weight)
    shard.grad = torch.zeros_like(shard)
    return Matrix(shard, weight, parts, weight_decay)


def step(muon, lr=0.1, momentum=0.9, decay_scale=1.0, grad_scale=1.0, found_inf=0.0):
    muon.step(*torch.tensor([lr, momentum, decay_scale, grad_scale, found_inf]))


@pytest.mark.parametrize("shape", [(3, 16, 40), (2, 40, 16)])
@pytest.mark.parametrize(
    ("polynomial", "low", "high"), [("newton_schulz", 0.6, 1.25), ("polar_express", 0.85, 1.15)]
)
def test_orthogonalising_keeps_the_singular_vectors_and_levels_the_values(shape, polynomial, low, high):
    matrices = 1e-3 * torch.randn(shape)
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    core = left.mT @ orthogonalise(matrices, polynomial) @ right.mT
    values = core.diagonal(dim1=1, dim2=2)
    assert_close(core, values.diag_embed(), 1e-4)
    assert values.min() > low and values.max() < high


def test_polar_express_levels_singular_values_down_to_a_thousandth_of_the_norm():
    values = torch.logspace(-2.9, -0.01, 500)
    matrices = torch.stack([values, (1 - values**2).sqrt()], dim=1).diag_embed()
    levelled = orthogonalise(matrices, "polar_express").diagonal(dim1=1, dim2=2)
    assert levelled.min() > 0.84 and levelled.max() < 1.15


@pytest.mark.parametrize("options", [{}, {"beta2": 0.8}, {"cautious": True}, EVERYTHING], ids=str)
def test_steps_follow_the_formula_for_each_part_of_each_expert(options):
    matrix = matrix_of(torch.randn(2, 24, 8), INTERLEAVED, weight_decay=0.3)
    muon, beta2 = Muon([matrix], **options), options.get("beta2")
    weight, momentum, variance = matrix.shard.clone(), torch.zeros(2, 24, 8), torch.zeros(2, 24, 1)
    for _ in range(3):
        grad = matrix.shard.grad.normal_() / 4
        step(muon, decay_scale=0.5, grad_scale=4.0)
        momentum = 0.9 * momentum + 0.1 * grad
        for at in [(expert, rows) for expert in range(2) for rows in INTERLEAVED]:
            blend = 0.1 * grad[at] + 0.9 * momentum[at]
            update = orthogonalise(blend[None], options.get("polynomial", "newton_schulz"))[0]
            if beta2:
                variance[at] = beta2 * variance[at] + (1 - beta2) * update.square().mean(1, keepdim=True)
                divided = update / variance[at].sqrt()
                update = divided * update.norm() / divided.norm()
            decays = update.sign() == weight[at].sign() if options.get("cautious") else 1
            weight[at] -= 0.1 * (0.3 * 0.5 * decays * weight[at] + 0.2 * 12**0.5 * update)
    assert_close(matrix.shard, weight, 1e-5)
    expected = {"momentum": momentum} | ({"variance": variance} if beta2 else {})
    torch.testing.assert_close(muon.state[matrix.shard], expected)


def test_rows_and_experts_without_a_gradient_stay_where_they_are():
    matrix = matrix_of(torch.randn(2, 6, 8))
    before = matrix.shard.clone()
    matrix.shard.grad[0, :3].normal_()
    step(Muon([matrix], **EVERYTHING))
    assert matrix.shard.isfinite().all()
    assert (matrix.shard != before).any(-1).flatten().tolist() == [True] * 3 + [False] * 9


def test_a_skipped_step_changes_nothing():
    matrix = matrix_of(torch.randn(6, 8), weight_decay=0.1)
    muon = Muon([matrix], **EVERYTHING)
    matrix.shard.grad.normal_()
    step(muon)
    tensors = [matrix.shard, *muon.state[matrix.shard].values()]
    before = [tensor.clone() for tensor in tensors]
    matrix.shard.grad.fill_(math.nan)
    step(muon, lr=math.inf, grad_scale=math.nan, found_inf=1.0)
    torch.testing.assert_close(tensors, before, rtol=0, atol=0)


def test_bad_arguments_are_named():
    matrix = matrix_of(torch.randn(6, 8))
    for parts in [(slice(3),), (slice(4), slice(3, 6)), (slice(None, None, -1),)]:
        with pytest.raises(ValueError, match="must cover each of 6 rows once"):
            Muon([matrix._replace(parts=parts)])
    for matrices, options, message in [
        ([matrix], {"polynomial": "cubic"}, "newton_schulz, polar_express"),
        ([matrix], {"beta2": 1.0}, "beta2 must be"),
        ([matrix], {"backend": "cuda"}, "not a backend of muon"),
        ([matrix, matrix], {}, "twice"),
        ([matrix_of(torch.randn(6))], {}, "fp32 matrices"),
        ([matrix_of(torch.randn(6, 8).half())], {}, "fp32 matrices"),
        ([Matrix(torch.randn(6, 8), matrix.whole)], {}, "allocated first"),
    ]:
        with pytest.raises(ValueError, match=message):
            Muon(matrices, **options)
    muon = Muon([matrix])
    matrix.shard.grad = torch.ones(6, 8)
    with pytest.raises(RuntimeError, match="was replaced"):
        step(muon)


def compare_with_one_process(rank):
    torch.manual_seed(0)
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (1, 2))

    def sharded(tensor):
        return distribute_tensor(tensor.clone(), mesh, [Replicate(), Shard(0)], src_data_rank=None)

    uneven = (7, 8), (slice(2), slice(2, 7, 2), slice(3, 7, 2))
    cases = [uneven, uneven, ((1, 8), (slice(None),)), ((4, 6, 8), INTERLEAVED)]
    plain = [matrix_of(torch.randn(shape), parts, 0.1) for shape, parts in cases]
    split = [matrix_of(sharded(matrix.whole), matrix.parts, 0.1) for matrix in plain]
    one, two = Muon(plain, **EVERYTHING), Muon(split, **EVERYTHING)
    for _ in range(3):
        for whole, part in zip(plain, split, strict=True):
            part.shard.grad.copy_(local(sharded(whole.shard.grad.normal_())))
        step(one)
        step(two)
    for whole, part in zip(plain, split, strict=True):
        expected = [local(sharded(tensor)) for tensor in (whole.shard, *one.state[whole.shard].values())]
        torch.testing.assert_close(
            [part.shard, *two.state[part.shard].values()], expected, rtol=1e-4, atol=1e-5
        )
    dist.destroy_process_group()


def test_uneven_and_empty_shards_give_the_result_of_one_process():
    run_ranks(compare_with_one_process, 2)


def test_muon_orthogonalises_each_expert_alone_and_leaves_the_rest_to_adamw():
    trainer = make_trainer("~optim", "optim.name=muon", "optim.weight_decay=0", "model.pattern=ME")
    before = snapshot(trainer)
    lr = trainer.step(host_batch())["lr"]
    for name in ("layers.1.mixer.module.experts.down_proj", "layers.0.mixer.module.in_proj.weight"):
        parameter = trainer.model.get_parameter(name)
        grads = parameter.grad.view(-1, *parameter.shape[-2:])
        expected = torch.cat([orthogonalise(grad[None]) for grad in grads]).view_as(parameter)
        moved = (before[f"model.{name}"] - parameter) / (lr * 0.2 * max(parameter.shape[-2:]) ** 0.5)
        assert_close(moved, expected, 1e-3 if DEVICE.type == "cpu" else 0.1, name)
    for name in ("embedding.weight", "head.weight", "layers.1.mixer.module.router.weight"):
        assert f"optimizer.{name}.exp_avg" in before
