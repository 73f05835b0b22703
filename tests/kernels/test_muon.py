"""Muon's kernels against its reference. Without a GPU they run in the interpreter, in fp32."""

import math

import pytest
import torch

from hydralm.checking.compare import check_case
from hydralm.kernels.description import MicroBatch
from hydralm.kernels.muon import Part, Rule, Scalars, iteration_dtype, op, prepare
from hydralm.kernels.muon.batch import SUM_STEP
from hydralm.kernels.muon.passes import sum_segments
from hydralm.kernels.registry import OPS
from tests.support.aot import GPUS, compile_launches
from tests.support.interpreter import quick_interpreter  # noqa: F401
from tests.support.numerics import DEVICE, GuardedMemory, assert_close, poisoned_memory

pytestmark = pytest.mark.usefixtures("quick_interpreter")

DTYPE = iteration_dtype(DEVICE)
PLAIN, EVERYTHING = Rule(DTYPE), Rule(DTYPE, "polar_express", beta2=0.9, cautious=True)
WHOLE, INTERLEAVED = [slice(None)], [slice(0, None, 2), slice(1, None, 2)]
# Banks [count, rows, columns] and their parts: wide and tall ones, of less than a block and of several tiles.
SMALL = [((2, 20, 72), INTERLEAVED), ((1, 73, 24), [slice(3), slice(3, None)])]
TILED = [((1, 130, 200), WHOLE), ((1, 196, 68), WHOLE)]
UNALIGNED = [((1, 7, 67), INTERLEAVED), ((2, 70, 5), WHOLE), ((1, 1, 9), WHOLE)]
MODEL = [
    ((1, 1589, 384), [slice(768), slice(768, 1536), slice(1536, 1586), slice(1586, None)]),
    ((2, 384, 384), WHOLE),
    ((1, 384, 1536), WHOLE),
    ((16, 512, 384), INTERLEAVED),
    ((16, 384, 192), WHOLE),
    ((1, 2048, 1088), WHOLE),
]


class Problem(GuardedMemory):
    """Equal arguments give equal operands, which lie in NaNs that no kernel may read or write."""

    def __init__(self, banks, rule, backend):
        super().__init__()
        self.generator = torch.Generator(DEVICE).manual_seed(0)
        self.banks, self.parts = [], []
        for index, (shape, slices) in enumerate(banks):
            weight, grad, momentum = (self.zeros(shape) for _ in range(3))
            variance = None if rule.beta2 is None else self.zeros((*shape[:2], 1))
            weight.normal_(generator=self.generator)
            self.banks.append(Part(weight, grad, momentum, variance, weight_decay=0.05 * index))
            self.parts += [self.banks[-1].select(rows=rows) for rows in slices]
        self.initial = [part.weight.clone() for part in self.parts]
        self.scalars = torch.tensor([0.3, 0.9, 0.5, 4.0, 0.0], device=DEVICE)
        self.updates = prepare(self.parts, rule, backend)

    def draw(self):
        """Matrices and rows get different sizes, so that taking another's norm or variance shows."""
        for bank in self.banks:
            count, rows, _ = bank.grad.shape
            bank.grad.normal_(generator=self.generator)
            bank.grad.mul_(torch.logspace(-3, 1, count, device=DEVICE)[:, None, None])
            bank.grad.mul_(torch.linspace(1, 3, rows, device=DEVICE)[:, None])
        return self

    def step(self):
        for update in self.updates:
            update(Scalars(*self.scalars))

    def tensors(self):
        return [
            t for bank in self.banks for t in (bank.weight, bank.momentum, bank.variance) if t is not None
        ]


def tolerance_of(rule, short):
    """In bf16, about twice the reference's own worst error. Over few rows, rounding does not average out."""
    if rule.dtype == torch.float32:
        return 1e-4
    few_rows, many_rows = {"newton_schulz": (0.08, 0.035), "polar_express": (0.25, 0.06)}[rule.polynomial]
    return few_rows if short < 16 else many_rows


def assert_matches_reference(banks, rule, steps=2, edit=lambda problem: None):
    kernels, exact = (
        Problem(banks, rule, "triton"),
        Problem(banks, rule._replace(dtype=torch.float32), "torch"),
    )
    for problem in (kernels, exact):
        for _ in range(steps):
            edit(problem.draw())
            with poisoned_memory():
                problem.step()
    for got, expected, initial in zip(kernels.parts, exact.parts, exact.initial, strict=True):
        tolerance = tolerance_of(rule, min(initial.shape[1:]))
        for index in range(len(initial)):
            name = f"matrix {index} of {tuple(initial.shape)}"
            assert_close(got.momentum[index], expected.momentum[index], 1e-6, f"momentum, {name}")
            assert_close((got.weight - initial)[index], (expected.weight - initial)[index], tolerance, name)
            if rule.beta2 is not None:
                assert_close(
                    got.variance[index], expected.variance[index], 2 * tolerance, f"variance, {name}"
                )
    assert all(margin.isnan().all() for margin in kernels.margins)
    return kernels


@pytest.mark.parametrize(
    ("banks", "rule", "steps"),
    [(SMALL, PLAIN, 1), (SMALL, EVERYTHING, 2), (TILED, EVERYTHING, 1), (UNALIGNED, EVERYTHING, 1)],
    ids=["plain", "everything", "tiled", "unaligned"],
)
def test_kernels_match_the_reference(banks, rule, steps):
    assert_matches_reference(banks, rule, steps)


def test_sums_take_several_steps_over_long_segments():
    values = torch.randn(900, device=DEVICE)
    bounds, sums = torch.tensor([0, 1, 257, 900], dtype=torch.int32, device=DEVICE), values.new_empty(3)
    sum_segments[(3,)](values, bounds, sums, SUM_STEP)
    assert_close(sums, torch.stack([segment.sum() for segment in values.split([1, 256, 643])]), 1e-5)


def test_a_bank_spans_batches_and_a_large_matrix_gets_its_own(monkeypatch):
    monkeypatch.setattr(op, "BATCH_ELEMENTS", 2 * 64 * 64)
    problem = assert_matches_reference([((3, 8, 32), WHOLE), ((1, 8, 132), WHOLE)], PLAIN, steps=1)
    assert len(problem.updates) == 3


def test_rows_and_matrices_without_a_gradient_stay_where_they_are():
    def silence(problem):
        problem.banks[0].grad[0].zero_()
        problem.banks[0].grad[1, :4].zero_()

    problem = assert_matches_reference([((2, 12, 40), WHOLE)], EVERYTHING, 1, silence)
    moved = (problem.parts[0].weight != problem.initial[0]).any(-1)
    assert moved.flatten().tolist() == [False] * 16 + [True] * 8


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_skipped_step_changes_nothing():
    problem = Problem([((1, 8, 12), WHOLE), ((1, 12, 8), WHOLE)], EVERYTHING, "triton")
    problem.draw().step()
    before = [tensor.clone() for tensor in problem.tensors()]
    for bank in problem.banks:
        bank.grad.fill_(math.nan)
    problem.scalars.copy_(torch.tensor([math.inf, 0.9, 1.0, math.nan, 1.0]))
    problem.step()
    torch.testing.assert_close(problem.tensors(), before, rtol=0, atol=0)


def test_layouts_that_the_kernels_would_misread_are_refused():
    (part,) = Problem([((1, 8, 8), WHOLE)], PLAIN, "torch").parts
    for wrong, rule, message in [
        (part._replace(grad=part.grad.mT), PLAIN, "contiguous rows"),
        (part._replace(momentum=part.momentum[:, :4]), PLAIN, "contiguous rows"),
        (part._replace(grad=part.grad.half()), PLAIN, "share a dtype"),
        (Part(*(view.half() for view in part[:3]), None, 0.0), PLAIN, "needs fp32"),
        (part, EVERYTHING, "a variance for each row"),
    ]:
        with pytest.raises(ValueError, match=message):
            prepare([wrong], rule, "triton")


def test_the_table_of_ops_has_a_case_that_passes():
    batch = MicroBatch(1, 8, DEVICE, DTYPE)
    (case,) = OPS["muon"].cases({"matrices": 1, "rows": 64, "columns": 32} | EVERYTHING._asdict(), batch)
    assert [result.status for result in check_case(case, batch)] == ["ok", "ok"]


def launch_everything():
    for rule in (PLAIN, EVERYTHING):
        for banks in (SMALL, TILED):
            Problem(banks, rule._replace(dtype=torch.bfloat16), "triton").step()


@pytest.mark.skipif(DEVICE.type == "cuda", reason="the GPU compiles its own")
def test_kernels_compile_once_for_all_shapes_and_fit_each_gpu():
    for architecture, kernels in compile_launches(launch_everything, *GPUS).items():
        assert sorted(kernel.name for kernel in kernels) == [
            "advance_variance", "apply_polynomial", "descend", "descend", "nesterov", "sum_segments",
            "symmetric_product",
        ]  # fmt: skip
        for kernel in kernels:
            assert kernel.shared_memory <= GPUS["sm_86"].shared_memory and not kernel.spilled_bytes, kernel
            if kernel.name in ("nesterov", "descend"):
                assert "st.global.v4" in kernel.ptx, kernel
            if kernel.name in ("symmetric_product", "apply_polynomial"):
                assert "cp.async.cg" in kernel.ptx, kernel
                assert ("wgmma" in kernel.ptx) == (architecture == "sm_90"), kernel


@pytest.mark.gpu
@pytest.mark.parametrize("rule", [PLAIN, EVERYTHING], ids=["plain", "everything"])
def test_a_models_matrices_match_the_reference(rule):
    assert_matches_reference(MODEL + SMALL + TILED, rule)


@pytest.mark.gpu
def test_unaligned_matrices_match_the_reference():
    assert_matches_reference(UNALIGNED + TILED, EVERYTHING._replace(polynomial="newton_schulz"))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_a_replayed_step_follows_its_scalars_and_gives_the_same_bits(backend):
    eager, graphed = (Problem(MODEL, EVERYTHING, backend) for _ in range(2))
    graph = torch.cuda.CUDAGraph()
    for problem in (eager, graphed):
        problem.draw().step()
    with torch.cuda.graph(graph):
        graphed.step()
    for scalars in ([0.1, 0.85, 1.0, 2.0, 0.0], [0.2, 0.9, 0.5, math.nan, 1.0], [0.3, 0.95, 0.0, 8.0, 0.0]):
        for problem in (eager, graphed):
            problem.draw().scalars.copy_(torch.tensor(scalars))
        eager.step()
        graph.replay()
    torch.testing.assert_close(graphed.tensors(), eager.tensors(), rtol=0, atol=0)
