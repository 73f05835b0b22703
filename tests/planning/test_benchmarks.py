"""The benchmarks need a GPU to run, but their inputs and models can be made without one."""

import importlib
from pathlib import Path

import pytest
import torch

from hydralm.config.overrides import load_config
from hydralm.model.costs import size_of
from hydralm.model.stack import meta_model

META = torch.device("meta")


@pytest.fixture
def benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    return lambda name: importlib.import_module(f"benchmarks.{name}")


@pytest.mark.parametrize(
    ("module", "case", "shapes"),
    [
        ("attention", "attention_window", {"q": (4, 4096, 8, 128), "k": (4, 4096, 2, 128)}),
        ("loss", "loss", {"hidden": (4, 4096, 1024), "weight": (32768, 1024)}),
        ("mhc", "mhc_dynamic", {"streams": (4, 4096, 4, 1024)}),
        ("mhc", "mhc_static", {"streams": (4, 4096, 2, 1024)}),
        ("m2rnn", "m2rnn_long", {"v": (1, 16384, 64, 16), "k": (1, 16384, 1, 64)}),
        ("mamba3", "mamba3_mimo_packed", {"q": (4, 4096, 4, 1, 128), "angles": (4, 4096, 32, 32)}),
    ],
)
def test_a_case_has_its_published_shapes(module, case, shapes, benchmarks, monkeypatch):
    monkeypatch.setattr(benchmarks("harness"), "DEVICE", META)
    gradients = benchmarks(module).CASES[case]().ours()
    assert {name: gradients[name].shape for name in shapes} == shapes


def test_the_model_of_step_base_is_fixed(benchmarks):
    config = load_config(benchmarks("harness").BASE_MODEL)
    assert config.model.name == "custom"
    assert size_of(meta_model(config.model, config.kernels, META)).parameters == 1_003_621_221
