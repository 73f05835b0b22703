from contextlib import closing

import pytest
import torch

from hydralm.config.defaults import with_defaults
from hydralm.kernels.loss import head_cross_entropy
from hydralm.parallel.world import World
from hydralm.training.precompile import Precompiler, compiling_in_threads, jobs_for
from tests.support import aot
from tests.support.models import tiny_config
from tests.support.numerics import DEVICE


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("regional", [("ME*", "none"), ("*", "regional"), ("E", "regional"), ("M", "regional")]),
        ("none", [("ME*", "none")]),
        ("full", [("ME*", "none")]),
    ],
)
def test_there_is_a_job_for_our_kernels_and_one_for_each_compiled_region(mode, expected):
    config = tiny_config("model.pattern=MEME*E", f"compile={mode}")
    jobs = jobs_for(with_defaults(config, DEVICE))
    assert [(job.model.pattern, job.mode) for job in jobs] == expected


def launch_twice():
    import triton

    hits = []
    triton.knobs.compilation.listener = lambda *, cache_hit, **_: hits.append(cache_hit)
    inputs = torch.randn(4, 8), torch.randn(20, 8), torch.zeros(4, dtype=torch.int64)
    with compiling_in_threads():
        head_cross_entropy(*inputs, "triton")
    head_cross_entropy(*inputs, "triton")
    assert hits == [False, False, True, True], hits


def test_kernels_compiled_ahead_are_found_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    assert len(aot.compile_launches(launch_twice, "sm_90")["sm_90"]) == 2


@pytest.mark.gpu
def test_workers_run_once_for_each_cache(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    config = tiny_config("model.pattern=-", "compile=none")
    for expected in (True, False):
        with closing(Precompiler(World(DEVICE))) as precompiler:
            precompiler.start(with_defaults(config, DEVICE))
            assert precompiler.running == expected
            precompiler.wait()
    assert "failed" not in capsys.readouterr().err
