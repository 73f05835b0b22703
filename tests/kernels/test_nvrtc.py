"""Building and launching CUDA sources."""

import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from hydralm.kernels import nvrtc

pytestmark = pytest.mark.skipif(bool(nvrtc.obstacle()), reason=nvrtc.obstacle())

SOURCE = """
#include "offset.cuh"
extern "C" __global__ void fill(float* out, const float* base, int count, float scale) {
  extern __shared__ float staged[];
  const int i = threadIdx.x;
  staged[16000 + i] = (base ? base[i] : 0) + scale * i + OFFSET + EXTRA;
  __syncthreads();
  if (i < count) out[i] = staged[16000 + count - 1 - i];
}
extern "C" __global__ void spill(int* x) {
  __shared__ int tile[32];
  volatile int table[1000];
  for (int i = 0; i < 1000; ++i) table[i] = x[i];
  tile[threadIdx.x] = table[x[threadIdx.x]];
  __syncthreads();
  x[0] = tile[x[1]];
}
"""


@pytest.fixture(autouse=True)
def sources(tmp_path, monkeypatch):
    (tmp_path / "example.cu").write_text(SOURCE)
    (tmp_path / "offset.cuh").write_text("#define OFFSET 1\n")
    monkeypatch.setattr(nvrtc, "SOURCES", tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path


@pytest.mark.parametrize("architecture", ["sm_86", "sm_90"])
def test_build_reports_what_each_kernel_uses(architecture):
    usage = nvrtc.build("example.cu", architecture, EXTRA=0).usage
    assert usage["fill"].registers > 0
    assert usage["fill"].spilled_bytes == 0
    assert usage["spill"].spilled_bytes >= 4000
    assert usage["spill"].shared_memory == 128


def test_a_failed_build_shows_the_compilers_message():
    with pytest.raises(nvrtc.CudaError, match=r'(?s)example\.cu.*"EXTRA" is undefined'):
        nvrtc.build("example.cu", "sm_86")


def test_the_cache_builds_again_only_when_something_changed(sources):
    with mock.patch.object(nvrtc, "build", wraps=nvrtc.build) as build:
        cubins = [nvrtc.cached_cubin("example.cu", "sm_86", EXTRA=extra) for extra in (0, 0, 5)]
        cubins.append(nvrtc.cached_cubin("example.cu", "sm_90", EXTRA=0))
        (sources / "offset.cuh").write_text("#define OFFSET 2\n")
        cubins.append(nvrtc.cached_cubin("example.cu", "sm_86", EXTRA=0))
    assert build.call_count == len(set(cubins)) == 4


def test_builders_that_start_at_once_agree_and_leave_one_file(sources):
    with ThreadPoolExecutor(4) as pool:
        cubins = set(pool.map(lambda _: nvrtc.cached_cubin("example.cu", "sm_86", EXTRA=0), range(8)))
    assert [path.read_bytes() for path in sources.glob("cache/hydralm/cubins/*")] == list(cubins)


def test_a_cache_that_cannot_be_written_does_not_stop_the_build(sources):
    (sources / "cache").write_text("a file, where the folder should be")
    assert nvrtc.cached_cubin("example.cu", "sm_86", EXTRA=0).startswith(b"\x7fELF")


def test_missing_bindings_are_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.setattr(nvrtc, "_architectures", nvrtc._architectures.__wrapped__)
    assert nvrtc.obstacle() == "needs the cuda-bindings package"
    with pytest.raises(nvrtc.CudaError, match="cuda-bindings"):
        nvrtc.cached_cubin("example.cu", "sm_86", EXTRA=0)


@pytest.mark.gpu
def test_launches_work_from_a_new_thread_and_in_a_graph():
    out, base = torch.zeros(2, 32, device="cuda")
    kernel = nvrtc.load("example.cu", "fill", out.device, EXTRA=2)
    expected = (0.5 * torch.arange(20, device="cuda") + 3).flip(0)

    def launch(base):
        kernel.launch((1,), 32, out, base, 20, 0.5, shared_memory=65536)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(launch, None).result()
    assert torch.equal(out[:20], expected)
    assert not out[20:].any()

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        launch(base)
    base.fill_(10)
    graph.replay()
    assert torch.equal(out[:20], expected + 10)
    with pytest.raises(ValueError, match="a tensor on cpu"):
        launch(base.cpu())
