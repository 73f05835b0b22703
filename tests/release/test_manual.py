"""The Python examples of the released manual run as they were printed."""

import shutil
from importlib.metadata import version

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state

from hydralm import layers
from tests.release.support import STORED


def run_example(page):
    path, names = STORED / "manual" / f"{page}.txt", {"__name__": __name__}
    exec(compile(path.read_text(encoding="utf-8"), path, "exec"), names)
    return names


def test_the_api_examples_run(in_a_copy):
    shutil.copytree("run", "runs/first")
    assert run_example("api")["logits"].isfinite().all()


@pytest.mark.parametrize(("page", "result"), [("mamba3", "y"), ("m2rnn", "y_next"), ("mhc", "streams")])
def test_a_kernels_example_runs(page, result):
    assert run_example(page)[result].isfinite().all()


@pytest.mark.skipif(version("megatron-core") != "0.16.1", reason="it calls that release's MambaStack")
def test_the_megatron_example_runs(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        parallel_state.initialize_model_parallel()
        output = run_example("scaling")["output"]
    finally:
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()
    assert output.shape == (32, 1, 64) and output.isfinite().all()


def test_the_example_of_a_new_mixer_runs():
    names = run_example("architecture")
    mixer, x = names["Shift"](8, names["ShiftConfig"](), residual_branches=4), torch.randn(1, 5, 8)
    mixer.reset_parameters()
    torch.testing.assert_close(mixer(x)[:, 1:], mixer.out_proj((x[:, 1:] + x[:, :-1]) / 2))
    with pytest.raises(layers.SettingError, match="must be from 0 to 1"):
        names["ShiftConfig"](share=2).check(8)
