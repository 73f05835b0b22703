"""`hydralm check` passes sound backends and catches broken ones."""

import dataclasses
import json

import pytest
import torch

from hydralm.checking import compare, mixers, suite
from hydralm.checking.compare import check_case
from hydralm.cli import main
from hydralm.kernels.backend import BackendError
from hydralm.kernels.description import Case, MicroBatch
from hydralm.kernels.registry import OPS
from hydralm.model.stack import HydraLM, meta_model
from tests.planning.support import Watch, meta_pass
from tests.support.models import tiny_config
from tests.support.numerics import DEVICE

BATCH = MicroBatch(3, 8, DEVICE, torch.float32)
SMALL = ["model=hydra_tiny", "train.seq_len=12", "train.micro_batch_size=2"]


def op_cases(*overrides):
    config = tiny_config(*overrides)
    calls = meta_model(config.model, config.kernels, DEVICE).op_calls()
    return [case for op, shape in calls for case in OPS[op].cases(shape, BATCH)]


def broken(fault):
    """A product whose backend `gpu` passes its result through `fault`."""

    def run(tensors, backend):
        product = tensors["x"] @ tensors["weight"]
        return fault(product) if backend == "gpu" else product

    weights = {"weight": BATCH.weight(4, 5, std=1.0)}
    return Case("product", ("gpu",), run, {"x": BATCH.activation(4)}, weights, BATCH.noise(5))


def raising(error):
    def fault(_):
        raise error

    return fault


@pytest.mark.parametrize(
    ("fault", "status", "note"),
    [
        (lambda y: y, "ok", ""),
        (lambda y: y + 1e-3, "mismatch", "output exceeds 0.0001"),
        (lambda y: y + 1e-3 * (y - y.detach()), "mismatch", "x exceeds 0.0001, weight exceeds 0.0001"),
        (lambda y: y + torch.nan, "mismatch", "output exceeds 0.0001"),
        (raising(RuntimeError("illegal address\nat line 3")), "failed", "RuntimeError: illegal address"),
        (raising(BackendError("needs a GPU. Use torch.")), "skipped", "needs a GPU"),
    ],
)
def test_a_backend_is_judged_by_its_output_and_every_gradient(fault, status, note):
    fallback, result = check_case(broken(fault), BATCH)
    assert fallback.status == "ok"
    assert (result.status, result.note) == (status, note)
    assert result.fallback_ms == (fallback.ms if result.errors else None)


def test_dynamic_streams_are_checked_on_the_backend_that_an_h100_takes():
    backends = {
        case.name: case.gpu_backends for case in op_cases("model.pattern=-", "model.streams.kind=dynamic")
    }
    assert backends["mhc"] == backends["mhc collapse"] == ("cuda", "triton")


def test_a_reference_taken_a_row_at_a_time_is_the_same(monkeypatch):
    monkeypatch.setattr(compare, "REFERENCE_TOKENS", BATCH.seq_len)
    (loss,) = op_cases("model.pattern=-", "model.streams.kind=none")
    for case in (loss, broken(None)):
        (result,) = check_case(dataclasses.replace(case, gpu_backends=()), BATCH)
        assert 0 < max(result.errors.values()) < 1e-5


@pytest.mark.parametrize("streams", ["static", "dynamic"])
def test_every_custom_op_that_training_runs_is_in_some_case(streams, monkeypatch):
    config = tiny_config(f"model.streams.kind={streams}")
    with torch.device("meta"):
        model = HydraLM(config.model, config.kernels, torch.bfloat16)
    with Watch() as training:
        meta_pass(model, 2).backward()

    def run_only(case, *_):
        if case.d_output is not None:
            case.run({**case.rows, **case.weights}, case.gpu_backends[-1]).backward(case.d_output)
        return ()

    monkeypatch.setattr(suite, "check_case", run_only)
    monkeypatch.setattr(mixers, "_check_layer", run_only)
    monkeypatch.setattr(mixers, "TESTS", {})
    with Watch() as checking:
        list(suite.check_model(model, config.optim, MicroBatch(2, 8, torch.device("meta"), torch.bfloat16)))
    ours = {op for op in training.ops if op.namespace == "hydralm"}
    assert len(ours) > 8 and ours <= checking.ops


@pytest.fixture
def briefly(monkeypatch):
    """Untimed and, without a GPU, on the torch backend alone: the interpreter would take minutes."""
    monkeypatch.setattr(compare, "milliseconds", lambda *_, **__: 1.0)
    if DEVICE.type == "cpu":
        monkeypatch.setattr("hydralm.kernels.backend._interpreting", lambda: False)


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        [
            "model.streams.kind=dynamic",
            "model.norm=layernorm",
            "model.mamba.rank=1",
            "model.moe.weights=bf16",
            "model.attention.window=5",
            "model.attention.value_embedding=true",
            "optim=muon",
        ],
        ["model.streams.n=1", "model.mamba.output_norm=true", "model.moe.weights=mxfp4_frozen"],
    ],
)
def test_every_op_of_a_model_passes(overrides, briefly, capsys):
    main(["check", *SMALL, *overrides, "--json"])
    report = json.loads(capsys.readouterr().out)
    assert report["passed"]
    checked = {result["case"] for result in report["results"] if result["status"] == "ok"}
    assert {"mhc", "mamba3", "m2rnn", "attention", "experts", "loss"} <= checked
    assert {
        f"{name} {test}" for name in ("mamba", "m2rnn", "attention", "moe") for test in mixers.TESTS
    } <= checked
    assert all(result["note"] for result in report["results"] if result["status"] == "skipped")


def test_a_mismatch_is_shown_and_fails_the_command(briefly, monkeypatch, capsys):
    cases = [broken(lambda y: 1.5 * y), broken(lambda y: y)]
    monkeypatch.setitem(OPS, "loss", dataclasses.replace(OPS["loss"], cases=lambda *_: cases))
    with pytest.raises(SystemExit) as stop:
        main(["check", *SMALL, "model.pattern=-", "model.streams.kind=none"])
    shown = capsys.readouterr()
    assert stop.value.code == 1
    assert [line.split()[2] for line in shown.out.splitlines()[1:5]] == ["ok", "MISMATCH", "ok", "ok"]
    assert "did not match the reference: product (gpu)." in shown.err


def test_a_named_backend_that_cannot_run_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["check", *SMALL, "device=cpu", "kernels.m2rnn=cuda"])
    assert "kernels.m2rnn=cuda needs a CUDA GPU" in capsys.readouterr().err
