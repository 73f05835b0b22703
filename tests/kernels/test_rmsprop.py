"""Row-wise RMSprop against PyTorch's Adam, and its kernels against its reference."""

import math

import pytest
import torch

from hydralm.checking.compare import check_case
from hydralm.kernels.description import MicroBatch
from hydralm.kernels.registry import OPS
from hydralm.kernels.rmsprop import Table, measure_rows
from hydralm.training.rmsprop import RowRMSprop
from tests.support.aot import GPUS, compile_launches
from tests.support.numerics import DEVICE, GuardedMemory, assert_close

BETA, EPS = 0.9, 1e-8
SHAPES = [(70, 64), (33, 200), (5, 1), (0, 8)]


class Problem(GuardedMemory):
    """Equal arguments give equal operands, which lie in NaNs that no kernel may read or write."""

    def __init__(self, shapes, backend, decay=0.0):
        super().__init__()
        self.generator = torch.Generator(DEVICE).manual_seed(0)
        self.weights = [self.zeros(shape).normal_(generator=self.generator) for shape in shapes]
        for weight in self.weights:
            weight.grad = self.zeros(weight.shape)
        self.optimizer = RowRMSprop(dict.fromkeys(self.weights, decay), BETA, EPS, backend)
        self.scalars = torch.tensor([0.3, 4.0, 0.0], device=DEVICE)

    def draw(self):
        """Half of the rows are zero, and the others differ in size."""
        for weight in self.weights:
            sizes = torch.randn(len(weight), 1, generator=self.generator, device=DEVICE).relu()
            weight.grad.normal_(generator=self.generator).mul_(sizes**3)
        return self

    def step(self):
        self.optimizer.measure()
        self.optimizer.step(*self.scalars)

    def tensors(self):
        return [*self.weights, *(t for state in self.optimizer.state.values() for t in state.values())]


def test_rows_of_one_value_move_as_under_adamw_without_momentum():
    problem = Problem([(40, 1)], "torch", decay=0.1)
    (weight,) = problem.weights
    expected = weight.clone()
    adamw = torch.optim.AdamW([expected], lr=0.3, betas=(0.0, BETA), eps=EPS, weight_decay=0.1)
    for _ in range(5):
        problem.draw().step()
        expected.grad = weight.grad / 4
        adamw.step()
    assert_close(weight, expected, 1e-5)


def assert_matches_reference(shapes):
    ours, expected = Problem(shapes, "triton"), Problem(shapes, "torch")
    for _ in range(3):
        ours.draw().step()
        expected.draw().step()
    torch.testing.assert_close(ours.tensors(), expected.tensors(), rtol=1e-5, atol=1e-5)
    assert all(margin.isnan().all() for margin in ours.margins)


def test_the_kernels_match_the_reference():
    assert_matches_reference(SHAPES)


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_a_skipped_step_changes_nothing(backend):
    problem = Problem(SHAPES, backend, decay=0.1)
    problem.draw().step()
    before = [tensor.clone() for tensor in problem.tensors()]
    problem.draw().weights[0].grad[0] = math.inf
    problem.scalars[1:] = torch.tensor([math.nan, 1.0])
    problem.step()
    torch.testing.assert_close(problem.tensors(), before, rtol=0, atol=0)


def test_a_layout_that_the_kernels_would_misread_is_refused():
    weight, column = torch.zeros(4, 4), torch.zeros(4, 1)
    with pytest.raises(ValueError, match="contiguous"):
        measure_rows(Table(weight, weight.T, column, column))
    with pytest.raises(ValueError, match="for each row"):
        measure_rows(Table(weight, weight, column[:3], column))


def test_the_table_of_ops_has_a_case_that_passes():
    batch = MicroBatch(1, 8, DEVICE, torch.float32)
    (case,) = OPS["rmsprop"].cases({"rows": 64, "width": 32}, batch)
    assert [result.status for result in check_case(case, batch)] == ["ok", "ok"]


def launch_everything():
    Problem([(70, 64), (33, 384)], "triton").step()


@pytest.mark.skipif(DEVICE.type == "cuda", reason="the GPU compiles its own")
def test_kernels_fit_each_gpu_load_wide_and_read_before_writing():
    for kernels in compile_launches(launch_everything, *GPUS).values():
        assert sorted(kernel.name for kernel in kernels) == ["descend", "descend", "row_norms", "row_norms"]
        for kernel in kernels:
            assert "ld.global.v4" in kernel.ptx and not kernel.spilled_bytes, kernel
            if kernel.name == "descend":  # the first store is of the variances, which several warps read
                last_read = kernel.ptx.rindex("ld.global", 0, first_store := kernel.ptx.index("st.global"))
                assert "bar.sync" in kernel.ptx[last_read:first_store]


@pytest.mark.gpu
def test_a_models_tables_match_the_reference():
    assert_matches_reference([(1_500_000, 64), (8192, 384), (16, 384), (32768, 256)])


@pytest.mark.gpu
def test_a_replayed_step_follows_its_scalars_and_gives_the_same_bits():
    eager, graphed = (Problem(SHAPES, "triton") for _ in range(2))
    for problem in (eager, graphed):
        problem.draw().step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        graphed.step()
    for scalars in ([0.1, 2.0, 0.0], [0.2, math.nan, 1.0], [0.3, 8.0, 0.0]):
        for problem in (eager, graphed):
            problem.draw().scalars.copy_(torch.tensor(scalars))
        eager.step()
        graph.replay()
    torch.testing.assert_close(graphed.tensors(), eager.tensors(), rtol=0, atol=0)
