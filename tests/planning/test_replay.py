"""One trace a region, scaled and replayed, against passes through every layer."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from hydralm.common.cards import CARDS
from hydralm.common.torch_internals import compiled_graphs
from hydralm.kernels.attention import description as attention
from hydralm.kernels.experts import description as experts
from hydralm.kernels.m2rnn import description as m2rnn
from hydralm.kernels.mamba3 import description as mamba3
from hydralm.model.regions import checkpoint_activations
from hydralm.planning.planner import USABLE_SHARE
from hydralm.planning.replay import replay
from hydralm.planning.tracing import trace
from tests.planning.support import SEQ_LEN, Watch, meta_pass, planner_for

ROWS = 6
TORCH_BACKENDS = {m2rnn.TORCH_EFFICIENCY, experts.TORCH_EFFICIENCY}
UNGROUPED = "model.attention.kv_heads=4"  # PyTorch 2.11 cannot count the FLOPs of grouped queries


@pytest.fixture(scope="module")
def compiled():
    before = compiled_graphs()
    planner = planner_for("model.pattern=MER*-ME*", "compile=regional", "train.batch_size=12", UNGROUPED)
    assert compiled_graphs() == before
    return planner


def test_replayed_totals_equal_those_of_tracing_every_layer_at_the_real_size(compiled):
    model = compiled.model
    units = (model.embedding, *model.layers, model.head)
    # A prime, so that the trace's own scale changes nothing.
    rows = 127
    costs = [trace(model, unit, rows, SEQ_LEN, compiled=True).cost(rows) for unit in units]
    assert costs == [compiled.costs(rows)[name] for name in compiled.order]
    assert replay(costs, rebuild_streams=False) == compiled.one_pass(rows)


def test_flops_are_those_that_pytorch_counts_in_the_whole_model(compiled):
    with FlopCounterMode(display=False) as counter:
        meta_pass(compiled.model, ROWS).backward()
    counts = counter.get_flop_counts()["Global"]
    causal_half = sum(flops // 2 for op, flops in counts.items() if "attention" in str(op))
    assert causal_half > 0
    assert (
        sum(compiled.costs(ROWS)[name].flops for name in compiled.order) == sum(counts.values()) - causal_half
    )


def test_the_plan_traces_the_gpu_kernels(compiled):
    traced = {kernel.work.efficiency for cost in compiled.costs(1).values() for kernel in cost.kernels}
    assert {op.EFFICIENCY for op in (mamba3, m2rnn, experts, attention)} <= traced
    assert not TORCH_BACKENDS & traced


@pytest.mark.parametrize(
    "recomputing", ["train.recompute=[]", "train.recompute=[mlp]", "model.streams.recompute=true"]
)
def test_memory_is_what_a_pass_through_every_layer_holds(recomputing):
    overrides = [
        "model.pattern=----------",
        "model.streams.kind=dynamic",
        "model.streams.n=4",
        "model.vocab_size=16",
    ]
    planner = planner_for(*overrides, recomputing)
    checkpoint_activations(planner.model, planner.config.train.recompute)
    planned = planner.one_pass(64)
    with Watch() as watch:
        loss = meta_pass(planner.model, 64)
        kept = watch.live
        loss.backward()
    assert sum(planned.kept) == pytest.approx(kept, rel=0.01)
    assert planned.peak == pytest.approx(watch.peak, rel=0.1)


def test_compiling_keeps_less_and_saves_time():
    eager, fused = (planner_for("model.pattern=-", f"compile={mode}") for mode in ("none", "regional"))
    assert fused.memory(ROWS).activations < eager.memory(ROWS).activations
    assert fused.step_seconds(4, CARDS["h100"]) < eager.step_seconds(4, CARDS["h100"])


@pytest.mark.parametrize("rows", [1, 2, 5, 16, 37])
def test_the_largest_micro_batch_fits_and_the_next_does_not(compiled, rows):
    needed = sum(compiled.memory(rows)) / USABLE_SHARE
    assert compiled.largest_micro_batch(needed + 1) == rows
    assert compiled.largest_micro_batch(needed - 1) == rows - 1
    assert compiled.automatic_micro_batch(needed + 1) == {1: 1, 2: 2, 5: 4, 16: 12, 37: 12}[rows]


def test_a_shorter_last_pass_is_timed_at_its_own_size(compiled):
    card = CARDS["rtx3060"]
    two_even, uneven, three = (compiled.step_seconds(rows, card) for rows in (6, 11, 4))
    assert uneven == pytest.approx(two_even, rel=0.02)
    assert three > 1.05 * uneven


def test_the_fallbacks_are_planned_when_they_are_asked_for():
    planner = planner_for("model.pattern=RE", "kernels=torch", dtype=torch.float32)
    traced = {kernel.work.efficiency for cost in planner.costs(1).values() for kernel in cost.kernels}
    assert traced >= TORCH_BACKENDS
