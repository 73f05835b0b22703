import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

import hydralm
from hydralm.model.config import KernelConfig
from hydralm.model.mixers.mlp import MLP
from hydralm.model.registry import MIXER_TYPES
from hydralm.model.stack import meta_model
from hydralm.runs import export as export_format
from hydralm.runs.source import open_source
from tests.inference.support import ON_ANY_DEVICE, write_new_text
from tests.support.models import EVERY_PART, tiny_model
from tests.support.numerics import DEVICE, assert_close, poisoned_memory

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])


def as_trained(run):
    source = open_source(run)
    model = meta_model(source.config, KernelConfig(), DEVICE)
    model.initialise(DEVICE, seed=1)
    model.load_state_dict(source.read_weights())
    return model


@torch.no_grad()
def logits_of(model):
    return model(torch.arange(40, device=model.device).view(2, 20), state=model.new_state(2, 20))


def summary_of(run):
    return json.loads((run / "summary.json").read_text())


@pytest.mark.parametrize("name", ["run", "bf16_run"])
def test_a_run_and_its_export_give_the_trained_models_logits(name, request, command, tmp_path):
    run = request.getfixturevalue(name)
    command("export", run, tmp_path / "new" / "export")
    trained = as_trained(run)
    for path in (run, tmp_path / "new" / "export"):
        with poisoned_memory():
            model, tokenizer = hydralm.load(path)
        assert torch.equal(logits_of(model), logits_of(trained))
        assert tokenizer.fingerprint == hydralm.Tokenizer.load(run).fingerprint
        assert not any(parameter.requires_grad for parameter in model.parameters())
        assert model.head.weight.dtype == model.dtype
    stored = load_file(path / "model.safetensors")
    assert any(key.endswith("_blocks") for key in stored) == (name == "run")


def test_every_optional_part_comes_back_from_an_export(run, tmp_path):
    tokenizer = hydralm.Tokenizer.load(run)
    model = tiny_model(*EVERY_PART, "model.moe.weights=bf16", f"model.vocab_size={tokenizer.vocab_size}")
    export_format.write_export(tmp_path / "export", model.config, tokenizer, 20, model.state_dict())
    assert open_source(tmp_path / "export").read_weights().keys() == model.state_dict().keys()
    assert_close(logits_of(hydralm.load(tmp_path / "export")[0]), logits_of(model), 2e-2)


def test_experts_are_stored_as_gpt_oss_stores_them(run, export):
    stored, masters = load_file(export / "model.safetensors"), open_source(run).read_weights()
    blocks, scales = (stored[f"layers.1.mixer.experts.gate_up_proj_{part}"] for part in ("blocks", "scales"))
    assert (blocks.shape, scales.shape) == ((4, 64, 2, 16), (4, 64, 2))
    assert blocks.dtype == scales.dtype == torch.uint8
    codes = torch.stack([blocks & 15, blocks >> 4], dim=-1).flatten(-2)
    values = E2M1[codes.long()] * 2.0 ** (scales[..., None].float() - 127)
    assert_close(values.flatten(-2), masters["layers.1.mixer.module.experts.gate_up_proj"], 0.15)
    assert "layers.1.mixer.experts.gate_up_proj" not in stored
    assert {"layers.0.mixer.in_proj.weight", "layers.0.junction.norm.weight"} < stored.keys()
    assert json.loads((export / "config.json").read_text())["format_version"] == 1


def test_quantising_reports_the_change_in_loss(command, bf16_run, runs, tmp_path):
    report = command("export", bf16_run, tmp_path / "small", "--quantise")
    before, after = map(float, re.search(r"from (\S+) to (\S+) \(", report).groups())
    assert before == pytest.approx(summary_of(bf16_run)["val_loss"], abs=2e-3) and after != before
    summary = runs.train(
        tmp_path / "next", f"init_from={tmp_path / 'small'}", "train.steps=1", *ON_ANY_DEVICE
    )
    assert after == pytest.approx(summary["initial_val_loss"], abs=2e-3 if DEVICE.type == "cuda" else 1e-4)
    assert open_source(tmp_path / "next").config.moe.weights == "mxfp4"


def test_fine_tuning_an_export_with_frozen_experts(command, export, runs, tmp_path):
    text, tuned = write_new_text(tmp_path / "tools.jsonl", 30, 8), tmp_path / "tuned"
    frozen = (f"init_from={export}", "model.moe.weights=mxfp4_frozen")
    summary = runs.train(tuned, f"data.path={text}", *frozen, "train.steps=4", *ON_ANY_DEVICE)
    assert summary["val_loss"] < summary["initial_val_loss"]
    command("export", tuned, tmp_path / "again")
    before, after = (load_file(path / "model.safetensors") for path in (export, tmp_path / "again"))
    assert before.keys() == after.keys()
    assert all(torch.equal(before[name], after[name]) for name in before if ".experts." in name)
    assert not torch.equal(before["head.weight"], after["head.weight"])
    assert hydralm.load(tuned)[1].fingerprint == hydralm.load(export)[1].fingerprint


def test_init_from_an_export_refuses_another_architecture(export, runs, tmp_path):
    with pytest.raises(hydralm.UserError, match=r"model\.width is 64 there, not 128"):
        runs.train(tmp_path, f"init_from={export}", "model.width=128")


def test_loading_fills_a_mixers_unsaved_buffers_and_draws_nothing(export, monkeypatch):
    class WithTable(MLP):
        def reset_parameters(self):
            super().reset_parameters()
            self.register_buffer("table", self.down_proj.weight.new_full((3,), 7), persistent=False)

    monkeypatch.setitem(MIXER_TYPES, "mlp", WithTable)
    random_state = torch.get_rng_state()
    with poisoned_memory():
        (mixer,) = hydralm.load(export)[0].modules_of(WithTable)
    assert mixer.table.tolist() == [7, 7, 7]
    assert torch.equal(torch.get_rng_state(), random_state)


def replacing(old, new):
    return lambda file: file.write_text(file.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (
            "model.safetensors",
            lambda file: file.write_bytes(file.read_bytes()[:-1] + b"?"),
            "fails its checksum",
        ),
        ("model.safetensors", lambda file: file.unlink(), "is missing"),
        ("tokenizer.json", lambda file: file.unlink(), "tokenizer .* is missing or damaged"),
        ("config.json", lambda file: file.unlink(), "is not a hydralm run or export"),
        ("config.json", lambda file: file.write_text("{"), "is damaged"),
        ("config.json", lambda file: file.write_text('{"model_type": "gpt2"}'), "not from a hydralm export"),
        ("config.json", replacing('"format_version": 1', '"format_version": 2'), "Upgrade hydralm"),
        ("config.json", replacing('"width": 128', '"width": 96'), "do not fit their config: size mismatch"),
        ("config.json", replacing("MER-*E", "MER-*E-"), "do not fit their config: they lack layers.6"),
        ("config.json", replacing("MER-*E", "MER-*"), "they have an unknown layers.5"),
        ("", shutil.rmtree, "does not exist"),
    ],
)
def test_a_damaged_export_is_refused(export, tmp_path, name, damage, message):
    damage(shutil.copytree(export, tmp_path / "copy") / name)
    with pytest.raises(hydralm.UserError, match=message):
        hydralm.load(tmp_path / "copy")


@pytest.mark.parametrize("device", ["tpu", "cuda:99", "cuda:x"])
def test_an_absent_device_is_refused(export, device):
    with pytest.raises(ValueError, match="device="):
        hydralm.load(export, device)


def test_export_overwrites_nothing_and_ignores_nothing(refusal, run, export, tmp_path):
    assert "already exists" in refusal("export", run, export)
    assert "already exists" in refusal("export", run, export / "config.json")
    assert "MXFP4 already" in refusal("export", run, tmp_path, "--quantise")
    assert "no effect without --quantise" in refusal("export", run, tmp_path, "eval.tokens=5")


def test_a_failed_export_leaves_nothing_behind(refusal, run, tmp_path, monkeypatch):
    def fill_the_disk(*arguments):
        raise OSError("No space left on device")

    monkeypatch.setattr(export_format, "save_file", fill_the_disk)
    assert "No space left" in refusal("export", run, tmp_path / "out")
    assert not list(tmp_path.iterdir())
