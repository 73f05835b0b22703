"""One trace per region, scaled and added up, against running every layer."""

import collections

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from hydralm.common.cards import CARDS
from hydralm.common.torch_internals import compiled_graphs
from hydralm.kernels.attention import description as attention
from hydralm.kernels.description import Efficiency
from hydralm.kernels.experts import description as experts
from hydralm.kernels.m2rnn import description as m2rnn
from hydralm.kernels.mamba3 import description as mamba3
from hydralm.model.regions import checkpoint_activations
from hydralm.model.sublayer import Context, run_sublayer
from hydralm.planning.activations import activations_of
from hydralm.planning.operators import FP32_MATMUL
from hydralm.planning.planner import USABLE_SHARE
from hydralm.planning.tracing import trace
from tests.planning.support import SEQ_LEN, Watch, meta_pass, planner_for
from tests.support.models import build
from tests.support.numerics import DEVICE

ROWS = 6
TORCH_BACKENDS = {m2rnn.TORCH_EFFICIENCY, experts.TORCH_EFFICIENCY}
UNGROUPED = "model.attention.kv_heads=4"  # PyTorch 2.11 cannot count the FLOPs of grouped queries


@pytest.fixture(scope="module")
def compiled():
    before = compiled_graphs()
    planner = planner_for("model.pattern=MER*-ME*", "compile=regional", "train.batch_size=12", UNGROUPED)
    assert compiled_graphs() == before
    return planner


def test_totals_equal_those_of_tracing_every_layer_at_the_real_size(compiled):
    model = compiled.model
    units = (model.embedding, *model.layers, model.head)
    # A prime, so that the trace's own scale changes nothing.
    rows = 127
    costs = [trace(model, unit, rows, SEQ_LEN, compiled=True).cost(rows) for unit in units]
    assert costs == [compiled.costs(rows)[name] for name in compiled.order]
    assert activations_of(costs, rebuild_streams=False) == compiled.activations(rows)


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
    assert {*mamba3.EFFICIENCY.values()} & traced
    assert {op.EFFICIENCY for op in (m2rnn, experts, attention)} <= traced
    assert not TORCH_BACKENDS & traced


@pytest.mark.parametrize(
    "checkpointing", ["train.recompute=[]", "train.recompute=[mlp]", "model.streams.recompute=true"]
)
def test_memory_is_what_a_pass_through_every_layer_holds(checkpointing):
    overrides = [
        "model.pattern=----------",
        "model.streams.kind=dynamic",
        "model.streams.n=4",
        "model.vocab_size=16",
    ]
    planner = planner_for(*overrides, checkpointing)
    checkpoint_activations(planner.model, planner.config.train.recompute)
    planned = planner.activations(64)
    with Watch() as watch:
        loss = meta_pass(planner.model, 64)
        kept = watch.live
        loss.backward()
    assert sum(planned.kept) == pytest.approx(kept, rel=0.01)
    assert planned.peak == pytest.approx(watch.peak, rel=0.1)


def test_compiling_keeps_less_and_saves_time():
    eager, fused = (planner_for("model.pattern=-", f"compile={mode}") for mode in ("none", "regional"))
    assert fused.memory(ROWS).activations < eager.memory(ROWS).activations
    assert fused.computing_seconds(4, CARDS["h100"]) < eager.computing_seconds(4, CARDS["h100"])


@pytest.mark.parametrize("rows", [1, 2, 5, 16, 37])
def test_the_largest_micro_batch_fits_and_the_next_does_not(compiled, rows):
    needed = sum(compiled.memory(rows)) / USABLE_SHARE
    assert compiled.largest_micro_batch(needed + 1) == rows
    assert compiled.largest_micro_batch(needed - 1) == rows - 1
    assert compiled.automatic_micro_batch(needed + 1) == {1: 1, 2: 2, 5: 4, 16: 12, 37: 12}[rows]


def test_a_shorter_last_micro_batch_is_timed_at_its_own_size(compiled):
    card = CARDS["rtx3060"]
    two_even, uneven, three = (compiled.computing_seconds(rows, card) for rows in (6, 11, 4))
    assert uneven == pytest.approx(two_even, rel=0.02)
    assert three > 1.05 * uneven


def test_the_fallbacks_are_planned_when_they_are_asked_for():
    planner = planner_for("model.pattern=RE", "kernels=torch", dtype=torch.float32)
    traced = {kernel.work.efficiency for cost in planner.costs(1).values() for kernel in cost.kernels}
    assert traced >= TORCH_BACKENDS


def plugin_planner(mixer, *overrides):
    plugin = ["plugins=[tests.planning.plugins]", f"+model.mixers.X={{type:{mixer}}}", "model.pattern=X"]
    return planner_for(*plugin, "model.streams.kind=none", *overrides)


def test_a_plugin_of_ordinary_modules_is_planned_as_autocast_would_run_it():
    planner = plugin_planner("test_plain", "optim=muon")
    tokens, width = ROWS * SEQ_LEN, planner.config.model.width
    cost, flops = planner.costs(ROWS)["test_plain_X"], collections.Counter()
    for kernel in cost.kernels:
        flops[kernel.work.efficiency] += kernel.work.flops
    assert flops == {Efficiency(): 6 * tokens * 8 * width**2, FP32_MATMUL: 6 * tokens * width}
    assert planner.weights.dense_matrices == {(4 * width, width): 1, (width, 4 * width): 1, (1, width): 1}

    layer = build(planner.config, torch.bfloat16).layers[0]
    streams = torch.randn(ROWS, SEQ_LEN, 1, width, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)
    with Watch() as watch:
        output = run_sublayer(layer, streams, Context()).streams
    assert cost.saved == pytest.approx(watch.live - output.nbytes, rel=0.02)


def test_a_plugins_attention_is_planned_on_a_fused_kernel():
    kernels = plugin_planner("test_attention").costs(1)["test_attention_X"].kernels
    assert sum(kernel.work.efficiency == attention.EFFICIENCY for kernel in kernels) == 2


def test_two_expert_widths_are_planned_as_each_is_alone():
    both = planner_for(
        "model.pattern=EF", "+model.mixers.F={type:moe,width:64,top_k:3}", "train.recompute=[moe]"
    )
    for region, overrides in (("moe", []), ("moe_F", ["model.moe.width=64", "model.moe.top_k=3"])):
        alone = planner_for("model.pattern=E", "train.recompute=[moe]", *overrides)
        assert both.costs(ROWS)[region] == alone.costs(ROWS)["moe"]
        assert both.member_weights[region] == alone.member_weights["moe"]
    assert both.costs(ROWS)["moe"].flops < both.costs(ROWS)["moe_F"].flops


def test_the_embeddings_parts_are_planned():
    parts = "model.embedding={tied:true,norm:true,skip:'*',ngram_orders:[2,3],ngram_rows:64}"
    planner = planner_for("model.pattern=*-*-", "model.attention.value_embedding=true", parts, UNGROUPED)
    with FlopCounterMode(display=False) as counter:
        meta_pass(planner.model, ROWS).backward()
    counts, costs = counter.get_flop_counts()["Global"], planner.costs(ROWS)
    works = (kernel.work for name in planner.order for kernel in costs[name].kernels)
    planned = sum(work.flops for work in works if work.efficiency != attention.EFFICIENCY)
    assert planned == sum(flops for op, flops in counts.items() if "attention" not in str(op))
    with Watch() as watch:
        loss = meta_pass(planner.model, ROWS)
    table = planner.model.embedding.weight.nbytes  # the tied head's copy lasts until the loss is known
    assert loss.requires_grad
    assert sum(planner.activations(ROWS).kept) == pytest.approx(watch.live + table, rel=0.01)
