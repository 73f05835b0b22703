"""Mixers from outside hydralm."""

import importlib
import sys
from dataclasses import dataclass, replace

import pytest
import torch
from torch import nn

import hydralm
from hydralm.cli import main
from hydralm.kernels.registry import OPS
from hydralm.layers import CannotDecode, Mixer, SettingError, register_mixer
from hydralm.model import registry
from hydralm.model.regions import compile_model, kernel_source_digest
from hydralm.model.roles import roles_of
from tests.support.docs import python_examples
from tests.support.models import gradients, random_batch, tiny_model
from tests.support.numerics import DEVICE, assert_close, poisoned_memory

PLAIN = ("model.pattern=P-P", "+model.mixers.P={type:plain,hidden:24}")
MODULE = """
from dataclasses import dataclass
from torch import nn
from hydralm.layers import Mixer, register_mixer

@register_mixer("mine")
class Mine(Mixer):
    @dataclass
    class Config:
        gain: float = {gain}

    def __init__(self, width, config):
        super().__init__()
        self.gain, self.linear = config.gain, nn.Linear(width, width)

    def forward(self, x, doc_ids=None):
        return self.gain * self.linear(x)
"""


class Plain(Mixer):
    @dataclass
    class Config:
        hidden: int = 8

    def __init__(self, width, config):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(width, config.hidden), nn.GELU(), nn.Linear(config.hidden, width))
        self.gain = nn.Parameter(torch.full((width,), 0.5))
        self.register_buffer("ramp", torch.linspace(0, 1, width), persistent=False)

    def forward(self, x, doc_ids=None):
        return self.body(x) * self.gain * self.ramp


@pytest.fixture(autouse=True)
def registered():
    before = dict(registry.MIXER_TYPES)
    register_mixer("plain")(Plain)
    yield
    registry.MIXER_TYPES.clear()
    registry.MIXER_TYPES.update(before)
    sys.modules.pop("my_mixers", None)


def test_ordinary_modules_get_their_initial_values_and_roles():
    with poisoned_memory():
        first, _, second = tiny_model(*PLAIN).mixers
    assert first.gain.eq(0.5).all() and first.ramp[-1] == 1
    assert first.body[0].weight.isfinite().all() and not torch.equal(
        first.body[0].weight, second.body[0].weight
    )
    kinds = {name: (role.kind, role.decays) for name, role in roles_of(first).items()}
    assert (kinds["body.0.weight"], kinds["gain"]) == (("matrix", True), ("small", False))


@pytest.mark.parametrize("mode", ["none", "regional"])
def test_ordinary_modules_run_in_bf16(mode):
    model, batch = tiny_model(*PLAIN, dtype=torch.bfloat16), random_batch()
    compile_model(model, mode, "aot_eager")
    name = "layers.0.mixer.module.body.0.weight"
    assert_close(gradients(model, batch)[name], gradients(tiny_model(*PLAIN), batch)[name], 5e-2)


def test_a_mixer_without_a_state_refuses_to_decode():
    with pytest.raises(CannotDecode, match="Plain cannot generate text"):
        tiny_model(*PLAIN).new_state(1, 8)


def test_a_name_is_taken_once_and_only_by_a_mixer():
    with pytest.raises(SettingError, match="are both named attention"):
        register_mixer("attention")(Plain)
    with pytest.raises(SettingError, match="must subclass Mixer"):
        register_mixer("linear")(nn.Linear)


def test_a_run_names_its_plugin_never_imports_it_and_keeps_its_settings(runs, tmp_path, monkeypatch, capsys):
    def forget():
        del registry.MIXER_TYPES["mine"], sys.modules["my_mixers"]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my_mixers.py").write_text(MODULE.format(gain=3.0))
    runs.train(
        "run", "plugins=[my_mixers]", "model.pattern=X", "+model.mixers.X={type:mine}", "eval.sample=true"
    )
    assert "There is no sample. The mixer Mine cannot generate" in capsys.readouterr().err
    main(["export", "run", "export"])
    forget()
    for use in (lambda: hydralm.load("run"), lambda: hydralm.load("export"), lambda: runs.train("run")):
        with pytest.raises(hydralm.UserError, match=r"needs the plugin my_mixers.*plugins=\[my_mixers\]"):
            use()
    assert "my_mixers" not in sys.modules

    (tmp_path / "my_mixers.py").write_text(MODULE.format(gain=0.125))
    main(["eval", "run", "plugins=[my_mixers]"])
    assert hydralm.load("export", DEVICE)[0].mixers[0].gain == 3


def test_an_entry_point_registers_a_class(tmp_path, monkeypatch):
    (info := tmp_path / "mine-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[hydralm.mixers]\ninstalled = {__name__}:Plain\n")
    monkeypatch.syspath_prepend(tmp_path)
    registry._load_entry_points.cache_clear()
    (mixer,) = tiny_model("model.pattern=I", "+model.mixers.I={type:installed}").mixers
    assert isinstance(mixer, Plain)


def test_the_manuals_mixer_joins_the_model_and_isolates_documents():
    (source,) = python_examples("mixers.md")
    exec(source, {"__name__": __name__})
    model = tiny_model("model.pattern=S-S", "+model.mixers.S={type:shift,share:0.3}")
    tokens, doc_ids = random_batch(1, 10).tokens, (torch.arange(10, device=DEVICE) >= 4).int()[None]
    assert_close(model(tokens, doc_ids)[:, 4:], model(tokens[:, 4:]), 1e-5)
    assert all(grad.any() for grad in gradients(model, random_batch()).values())


def test_editing_a_plugins_op_changes_the_key_of_the_compilers_cache(tmp_path, monkeypatch):
    (file := tmp_path / "my_mixers.py").write_text("def select(*_): ...")
    monkeypatch.syspath_prepend(tmp_path)
    op = replace(OPS["loss"], name="mine", select=importlib.import_module("my_mixers").select)
    monkeypatch.setitem(OPS, "mine", op)
    before = kernel_source_digest()
    file.write_text("def select(*_): return 1")
    assert kernel_source_digest() != before
