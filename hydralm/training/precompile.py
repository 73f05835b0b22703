"""Fills the compilers' disk caches from several processes while the run prepares its data.

The first step would compile each region, and each of our kernels, one after another. Here a worker for
each region runs a model of that one layer, and the run then finds the results in the caches. It
needs nothing else from the workers: whatever they have not compiled, it compiles itself.
"""

import contextlib
import hashlib
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

import hydralm
from hydralm.common.console import console
from hydralm.common.locks import Lock, file_lock
from hydralm.common.torch_internals import compiler_cache_folder
from hydralm.config.defaults import Plan
from hydralm.config.schema import RunConfig
from hydralm.kernels.gradients import accumulate_in_place
from hydralm.model.config import KernelConfig, ModelConfig
from hydralm.model.regions import compile_model, kernel_source_digest
from hydralm.model.registry import load_plugins
from hydralm.model.stack import meta_model
from hydralm.parallel.world import World
from hydralm.training.accumulation import with_aux_losses

CORES_PER_WORKER = 2
GPU_BYTES_PER_WORKER = 4 * 2**30
COMPILER_THREADS = 4
PATIENCE_SECONDS = 300
# These kernels' launches can be left out, because nothing that does run takes an index from them.
SKIPPABLE = (
    "hydralm.kernels.attention",
    "hydralm.kernels.mamba3",
    "hydralm.kernels.mhc",
    "hydralm.kernels.loss",
)


class Job(NamedTuple):
    model: ModelConfig
    kernels: KernelConfig
    mode: str
    shape: tuple[int, int]
    plugins: list[str]
    checkpointed: bool = False


class Precompiler:
    def __init__(self, world: World) -> None:
        self._world = world
        self._workers: list[tuple[subprocess.Popen[bytes], IO[bytes], Path]] = []
        self._claims = contextlib.ExitStack()

    @property
    def running(self) -> bool:
        return bool(self._workers)

    def start(self, config: RunConfig) -> None:
        device = self._world.device
        if device.type != "cuda" or self._world.distributed:
            return
        free_bytes = min(torch.cuda.mem_get_info(device)[0], (config.train.memory_cap_gib or 2**20) * 2**30)
        room = (
            int(min(len(os.sched_getaffinity(0)) // CORES_PER_WORKER, free_bytes // GPU_BYTES_PER_WORKER)) - 1
        )
        for job in jobs_for(config)[: max(room, 0)]:
            self.start_job(job, _marker(job, device))

    def start_job(self, job: Job, marker: Path) -> None:
        """Unless the job has succeeded before, which `marker` records, or another run is doing it now."""
        if marker.exists():
            return
        if self._claims.enter_context(file_lock(marker.with_suffix(".lock"))) is not Lock.BUSY:
            self._workers.append((*_spawn(job), marker))

    def wait(self) -> None:
        """Call it before the first step, which may need the GPU memory that the workers hold."""
        for process, output, _ in self._workers:
            with contextlib.suppress(subprocess.TimeoutExpired):
                if process.wait(PATIENCE_SECONDS):
                    output.seek(0)
                    cause = (output.read().decode(errors="replace").strip().splitlines() or ["killed"])[-1]
                    console.print(f"note: compiling ahead failed, so the first step takes longer: {cause}")
        self.close()

    def close(self) -> None:
        for process, output, marker in self._workers:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            output.close()
            if process.returncode == 0:
                marker.touch()
        self._workers = []
        self._claims.close()


def jobs_for(config: RunConfig) -> list[Job]:
    """First one without Inductor, which reaches all our kernels soonest. Then one for each region."""
    letters = "".join(dict.fromkeys(config.model.pattern))
    work = [(letters, "none")]
    if config.compile.mode == "regional":  # the run itself is busy with the first letters meanwhile
        work += [(letter, "regional") for letter in reversed(letters)]
    plan = Plan.of(config)
    shape = (plan.micro_batch_size, plan.seq_len)
    checkpointed = any(spec.is_among(config.train.recompute) for spec in config.model.specs().values())
    return [
        Job(replace(config.model, pattern=pattern), config.kernels, mode, shape, config.plugins, checkpointed)
        for pattern, mode in work
    ]


def _marker(job: Job, device: torch.device) -> Path:
    """The file that says that this job's results are in the caches."""
    versions = (kernel_source_digest(), torch.__version__, os.environ.get("TRITON_CACHE_DIR"))
    name = hashlib.sha256(repr((job, versions, torch.cuda.get_device_name(device))).encode()).hexdigest()
    return compiler_cache_folder() / f"hydralm-{name[:32]}.done"


def _spawn(job: Job) -> tuple[subprocess.Popen[bytes], IO[bytes]]:
    output = tempfile.TemporaryFile()  # noqa: SIM115
    search_path = filter(None, [str(Path(hydralm.__file__).parents[1]), os.environ.get("PYTHONPATH")])
    # Inductor's own pool would be ready only after the worker had finished.
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(search_path),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=output,
        env=environment,
        start_new_session=True,
    )
    assert process.stdin is not None
    with process.stdin:
        pickle.dump(tuple(job), process.stdin)
    return process, output


@contextlib.contextmanager
def compiling_in_threads() -> Iterator[None]:
    """Skippable Triton kernels are compiled in the background, and not launched."""
    import triton
    from triton.compiler import ASTSource

    compiles: dict[tuple[Any, str], Future[Any]] = {}

    def build(function: Any, request: dict[str, Any], target: Any) -> None:
        options = json.loads(request["specialization_data"])["options"]
        options = {
            name: tuple(value) if isinstance(value, list) else value for name, value in options.items()
        }
        options["extern_libs"] = request["extern_libs"]
        source = ASTSource(function, request["signature"], request["constants"], request["configs"][0])
        kernel = triton.compile(source, target=target, options=options)
        triton.runtime.driver.active.launcher_cls(source, kernel.metadata)  # C code, which is cached too

    def defer(*, key: str, fn: Any, compile: dict[str, Any], **_: Any) -> bool:
        if not fn.module.startswith(SKIPPABLE):
            return False
        if (fn.jit_function, key) not in compiles:
            target = triton.runtime.driver.active.get_current_target()
            compiles[fn.jit_function, key] = threads.submit(build, fn.jit_function, compile, target)
        return True

    with ThreadPoolExecutor(COMPILER_THREADS) as threads, triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_cache_hook = defer
        yield
    for compiled in compiles.values():
        compiled.result()


def run(job: Job, device: torch.device) -> None:
    load_plugins(job.plugins)
    model = meta_model(job.model, job.kernels, device)
    model.initialise(device, seed=0)
    accumulate_in_place(model.parameters())
    model.may_defer_writes = not job.checkpointed
    compile_model(model, job.mode)
    tokens = torch.zeros(job.shape, dtype=torch.int64, device=device)
    with compiling_in_threads():
        loss, all_stats = model.loss(tokens, tokens.clone(), tokens.int())
        with_aux_losses(loss, all_stats).backward()


if __name__ == "__main__":
    run(Job(*pickle.load(sys.stdin.buffer)), torch.device("cuda"))
