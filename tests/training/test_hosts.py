"""Hosts unlike ours: another vendor's GPU, an old driver, and launches that end early."""

import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from hydralm.common.settings import SettingError
from hydralm.config.defaults import pick_device
from hydralm.kernels import hardware
from hydralm.kernels.backend import BackendError
from hydralm.model.stack import meta_model
from hydralm.parallel.world import World
from hydralm.training import precompile
from tests.support.models import tiny_config

ROOT = Path(__file__).parents[2]


def test_a_rocm_build_takes_the_torch_backends_and_says_why(monkeypatch):
    card, device = SimpleNamespace(major=9, minor=4, multi_processor_count=304), torch.device("cuda", 0)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(hardware, "_describe", hardware._describe.__wrapped__)  # it caches
    config = tiny_config()
    model = meta_model(config.model, config.kernels, device)
    assert model.dtype == torch.bfloat16
    for choice in model.kernel_choices(device).values():
        assert choice.backend == "torch" and "ROCm" in choice.reason
    model.kernels.mamba3 = "triton"
    with pytest.raises(BackendError, match="needs an NVIDIA GPU"):
        model.kernel_choices(device)


@pytest.mark.parametrize(
    ("built_for", "driver", "advice"),
    [
        ("13.0", 12040, "whl/cu126"),
        (None, 13010, "whl/cu130"),
        ("12.6", 11080, "Update the driver"),
        ("12.8", 12040, None),
        ("13.0", 0, None),
    ],
)
def test_a_wheel_that_does_not_suit_the_driver_is_named(monkeypatch, capsys, built_for, driver, advice):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", built_for)
    monkeypatch.setattr(hardware, "_driver_version", lambda: driver)
    assert pick_device("cpu").type == "cpu" and not capsys.readouterr().err
    assert pick_device("auto").type == "cpu"
    warning = capsys.readouterr().err
    assert advice in warning if advice else not warning
    with pytest.raises(SettingError, match=advice or "sees none; use device=cpu"):
        pick_device("cuda")


def test_precompiling_is_skipped_only_while_it_runs_and_once_it_has_succeeded(tmp_path, monkeypatch):
    def launch(script):
        def spawn(_):
            return subprocess.Popen(["sh", "-c", script], start_new_session=True), tempfile.TemporaryFile()

        monkeypatch.setattr(precompile, "_spawn", spawn)
        precompiler = precompile.Precompiler(World(torch.device("cpu")))
        precompiler.start_job(None, tmp_path / "job.done")
        return closing(precompiler)

    with launch("sleep 60") as ends_early, launch("true") as concurrent:
        assert ends_early.running and not concurrent.running
    for script, runs in (("false", True), ("true", True), ("true", False)):
        with launch(script) as precompiler:
            assert precompiler.running == runs
            precompiler.wait()


def test_the_documented_command_takes_vectors_from_outside_the_checkout(tmp_path):
    assert "`--vectors=DIR`" in (ROOT / "docs/kernels/README.md").read_text(encoding="utf-8")
    command = [sys.executable, "-m", "pytest", "-m", "vectors", f"--vectors={tmp_path}"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert f"--vectors={tmp_path} holds no .safetensors files" in result.stderr
