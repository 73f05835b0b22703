"""`compile_model` asks for whole graphs, so any graph break fails these tests."""

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from hydralm.common.comparison import TOLERANCES
from hydralm.common.torch_internals import compiled_graphs
from hydralm.kernels import mhc
from hydralm.model.forward_only import forward_only
from hydralm.model.regions import (
    checkpoint_activations,
    compile_model,
    find_regions,
)
from hydralm.model.stack import HydraLM
from hydralm.model.streams import PendingWrite
from hydralm.model.sublayer import mixer_of
from tests.support.models import gradients, random_batch, tiny_config, tiny_model
from tests.support.numerics import assert_close

# On a CPU, tracing without generating code is much quicker.
BACKEND = "inductor" if torch.cuda.is_available() else "aot_eager"


@pytest.fixture(autouse=True)
def no_graphs_left_over():
    torch.compiler.reset()


def assert_same_gradients(model, reference, batch, tolerance=1e-4):
    expected = gradients(reference, batch)
    for name, grad in gradients(model, batch).items():
        assert_close(grad, expected[name], tolerance, name)


def test_regions_group_the_layers_by_letter():
    model = tiny_model("model.pattern=MEME*")
    regions = find_regions(model)
    assert {name: len(members) for name, members in regions.items()} == {
        "embedding": 1,
        "mamba": 2,
        "moe": 2,
        "attention": 1,
        "head": 1,
    }
    assert regions["moe"] == [model.layers[1], model.layers[3]]


@pytest.mark.parametrize("streams", ["static", "dynamic"])
def test_one_graph_a_region_whatever_the_depth_routing_or_boundaries(streams):
    overrides = [f"model.streams.kind={streams}", "model.streams.sinkhorn_iterations=2"]
    pattern = "MER-*" if streams == "static" else "E-"
    before = compiled_graphs()
    shallow, deep = (tiny_model(*overrides, f"model.pattern={pattern * depth}") for depth in (1, 2))
    for model in (shallow, deep):
        compile_model(model, "regional", BACKEND)
        for seed in range(2):
            batch = random_batch(seed=seed)
            gradients(model, batch)
        with forward_only():
            model.loss(batch.tokens, batch.targets, batch.doc_ids)
        assert compiled_graphs() - before == len(pattern) + 2
    assert_same_gradients(deep, tiny_model(*overrides, f"model.pattern={pattern * 2}"), batch)


def test_the_gpu_kernels_trace_without_a_break():
    """On the meta device every op takes the path that it would on a GPU, as far as its fake."""
    config, meta = tiny_config("model.pattern=MER"), torch.device("meta")
    with meta:
        model = HydraLM(config.model, dtype=torch.bfloat16)
    assert all(choice.backend != "torch" for choice in model.kernel_choices(meta).values())
    before = compiled_graphs()
    compile_model(model, "regional", "aot_eager")
    assert all(grad is not None for grad in gradients(model, random_batch(device=meta)).values())
    assert compiled_graphs() - before == 5


@pytest.mark.parametrize(("mode", "graphs"), [("regional", 4), ("full", 1)])
def test_pending_writes_need_no_graphs_of_their_own(mode, graphs):
    config, meta = tiny_config("model.pattern=-R-R-", "model.streams.kind=dynamic"), torch.device("meta")
    with meta:
        model = HydraLM(config.model, dtype=torch.bfloat16)
    batch, before = random_batch(device=meta), compiled_graphs()
    assert isinstance(model.walk(batch.tokens).streams, PendingWrite)
    compile_model(model, mode, "aot_eager")
    assert all(grad is not None for grad in gradients(model, batch).values())
    assert compiled_graphs() - before == graphs


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)], ids=str
)
@pytest.mark.parametrize("streams", ["kind=none", "kind=dynamic", "recompute=true"])
def test_pending_writes_change_no_result(monkeypatch, streams, dtype):
    overrides = [
        "model.pattern=-*---",
        "model.streams={kind:dynamic,sinkhorn_iterations:2}",
        f"model.streams.{streams}",
    ]
    if dtype == torch.float32:  # which only the reference takes
        overrides.append("kernels.mhc=torch")
        monkeypatch.setattr(mhc, "fuses_writes", lambda *_: True)
    model, plain = (tiny_model(*overrides, dtype=dtype) for _ in range(2))
    plain.may_defer_writes = False
    batch, tolerance = random_batch(), TOLERANCES[dtype].gradient
    if not isinstance(model.walk(batch.tokens).streams, PendingWrite):
        assert dtype == torch.bfloat16
        pytest.skip("this GPU does not fuse a write with a read")
    trunk, expected = (each.trunk(batch.tokens, batch.doc_ids) for each in (model, plain))
    assert_close(trunk.streams, expected.streams, tolerance)
    torch.testing.assert_close(trunk.maps, expected.maps, rtol=tolerance, atol=0)
    got, expected = (
        torch.cat([grad.flatten() for grad in gradients(each, batch).values()]) for each in (model, plain)
    )
    assert_close(got, expected, tolerance)


def test_full_compilation_makes_one_graph():
    model = tiny_model("model.pattern=E*", "model.streams.kind=none")
    before = compiled_graphs()
    compile_model(model, "full", BACKEND)
    gradients(model, random_batch())
    assert compiled_graphs() - before == 1
    assert_same_gradients(model, tiny_model("model.pattern=E*", "model.streams.kind=none"), random_batch())


@pytest.mark.gpu
def test_full_compilation_finishes_for_a_deep_model():
    model, eager = (tiny_model("model.pattern=------------R") for _ in range(2))
    compile_model(model, "full")
    assert_same_gradients(model, eager, random_batch(), 1e-3)


@pytest.mark.parametrize("streams_too", [False, True])
def test_recomputation_changes_neither_gradients_nor_expert_loads(streams_too):
    overrides = ["model.moe.balance=aux_loss", "model.streams.kind=dynamic"]
    model = tiny_model(*overrides, f"model.streams.recompute={streams_too}")
    plain = tiny_model(*overrides)
    checkpoint_activations(model, ["mamba", "m2rnn", "attention", "moe", "mlp"])
    calls = []
    model.layers[1].mixer.module.router.register_forward_hook(lambda *_: calls.append(1))
    batch = random_batch()
    assert_same_gradients(model, plain, batch, 1e-5)
    assert len(calls) == 2
    loads = [[layer.load.tolist() for layer in each.loss(*batch[:3])[1]] for each in (model, plain)]
    assert loads[0] == loads[1]


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("regions", [[], ["mlp"]])
def test_a_forward_only_pass_keeps_no_activations_whatever_is_recomputed(streams, regions):
    model = tiny_model("model.pattern=----", f"model.streams.recompute={streams}")
    checkpoint_activations(model, regions)
    seen = []

    def watch(module, inputs, output):
        seen.extend(StorageWeakRef(x.untyped_storage()) for x in (inputs[0], output))

    for layer in model.layers:
        mixer_of(layer).register_forward_hook(watch)
    batch = random_batch(2, 8)
    with forward_only():
        loss, _ = model.loss(batch.tokens, batch.targets, batch.doc_ids)
    assert loss.requires_grad and len(seen) == 8 and all(storage.expired() for storage in seen)
