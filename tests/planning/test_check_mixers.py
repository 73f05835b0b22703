"""`hydralm check` passes a user's sound mixer, and names the fault of an unsound one."""

import contextlib
import json

import pytest
import torch

from hydralm.checking.mixers import check_mixer
from hydralm.cli import main
from hydralm.kernels.description import MicroBatch
from hydralm.model.stack import meta_model
from tests.support.models import tiny_config
from tests.support.numerics import DEVICE

ALONE = ["plugins=[tests.planning.plugins]", "model.pattern=X", "model.streams.kind=none"]


@pytest.fixture
def check(capsys):
    def run(mixer):
        with contextlib.suppress(SystemExit):
            main(["check", "model=hydra_tiny", *ALONE, f"+model.mixers.X={mixer}", "device=cpu", "--json"])
        report = json.loads(capsys.readouterr().out)
        rows = (result for result in report["results"] if "_X " in result["case"])
        return report["passed"], {result["case"].split()[1]: result for result in rows}

    return run


@pytest.fixture(autouse=True)
def no_ops(monkeypatch):
    monkeypatch.setattr("hydralm.checking.suite.check_case", lambda *_: ())


@pytest.mark.parametrize(
    ("fault", "failures"),
    [
        ("none", set()),
        ("leaky", {"isolation"}),
        ("mixes_rows", {"isolation"}),
        ("looks_ahead", {"causality", "decoding"}),
        ("batch_norm", {"causality"}),
        ("stale", {"decoding"}),
        ("unused", {"gradients"}),
    ],
)
def test_each_fault_fails_its_own_check(check, fault, failures):
    passed, results = check(f"{{type:test_shift,fault:{fault}}}")
    assert passed == (not failures)
    assert {name: result["status"] for name, result in results.items()} == {
        name: "mismatch" if name in failures else "ok"
        for name in ("causality", "isolation", "decoding", "gradients")
    }
    assert fault != "unused" or results["gradients"]["note"].endswith("for unused")


def test_a_mixer_that_cannot_decode_passes_and_says_so(check):
    passed, results = check("{type:test_plain}")
    assert passed and results["decoding"]["status"] == "skipped"
    assert "does not define new_state" in results["decoding"]["note"]


@pytest.mark.parametrize(("fault", "wrong"), [("none", []), ("leaky", ["isolation fp32", "isolation"])])
def test_a_mixer_is_also_tested_in_the_models_precision(fault, wrong):
    config = tiny_config(*ALONE, f"+model.mixers.X={{type:test_shift,fault:{fault}}}")
    model, batch = meta_model(config.model, config.kernels, DEVICE), MicroBatch(2, 64, DEVICE, torch.bfloat16)
    results = list(check_mixer(config.model.specs()["X"], {}, model, batch))
    assert len(results) == 8
    assert [result.case.partition(" ")[2] for result in results if result.status != "ok"] == wrong


def test_a_layer_whose_router_rounds_is_judged_in_its_own_precision(monkeypatch):
    monkeypatch.setattr("hydralm.checking.mixers.TESTS", {})
    monkeypatch.setattr("hydralm.checking.compare.milliseconds", lambda *_, **__: 1.0)
    config = tiny_config("model.pattern=E*", "model.moe.experts=16", "kernels=torch")
    model, batch = (
        meta_model(config.model, config.kernels, DEVICE),
        MicroBatch(2, 256, DEVICE, torch.bfloat16),
    )
    moe, attention = (
        next(check_mixer(spec, mixer.op_shape(), model, batch))
        for spec, mixer in zip(config.model.specs().values(), model.mixers, strict=True)
    )
    assert moe.status == attention.status == "ok"
    assert moe.note.startswith("the reference, since fp32 differs") and not attention.note
    assert attention.errors["output"] > 1e-3
