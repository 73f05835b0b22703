"""A function run by several processes, which meet on 127.0.0.1 as they would under torchrun."""

import os
import socket
import time

import torch
import torch.distributed as dist
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException, start_processes

import tests.support.runs  # noqa: F401  (tells the fork server what to import)
from hydralm.common.console import console
from hydralm.model.regions import compile_model
from hydralm.training import trainer

HOST = "127.0.0.1"
LIMIT_SECONDS = 600


def run_ranks(function, size, *arguments, codes=None, grace_seconds=60, start_method="forkserver"):
    """Call `function(rank, *arguments)` on each rank. They must exit with `codes`, or else with zeros.

    Once one has failed, the others have `grace_seconds` to stop by themselves.
    """
    # The port is held to the end. One that was only free a moment ago can go to any of gloo's sockets.
    listener = socket.create_server((HOST, 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(HOST, port, is_master=True, master_listen_fd=listener.detach())
    ranks = start_processes(
        as_rank, (size, store.port, function, arguments), size, join=False, start_method=start_method
    )
    deadline, cause = time.monotonic() + LIMIT_SECONDS, "No rank failed."
    try:
        while not ranks.join(1, grace_seconds):
            assert time.monotonic() < deadline, f"The ranks still ran after {LIMIT_SECONDS} s."
    except (ProcessExitedException, ProcessRaisedException) as error:
        cause = str(error)
    finally:
        for process in ranks.processes:
            process.kill()
    assert [process.exitcode for process in ranks.processes] == (codes or [0] * size), cause


def as_rank(rank, size, port, function, arguments):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), TORCHELASTIC_USE_AGENT_STORE="True")
    os.environ.update(MASTER_ADDR=HOST, MASTER_PORT=str(port))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    function(rank, *arguments)


def train_on_ranks(size, runs, jobs, prepare=None, codes=None):
    """Train the jobs in turn, on nodes of two ranks. Each rank calls `prepare(rank)` first."""
    run_ranks(train_on_rank, size, runs, jobs, prepare, codes=codes)


def train_on_rank(rank, runs, jobs, prepare):
    torch.set_num_threads(1)
    os.environ["LOCAL_WORLD_SIZE"] = "2"
    # Tracing is what parallelism can break. Generating C++ would only add minutes.
    trainer.compile_model = lambda *args, **kwargs: compile_model(*args, backend="aot_eager", **kwargs)
    if prepare:
        prepare(rank)
    for job in jobs:
        torch.compiler.reset()
        with console.capture() as printed:
            runs.train(*job)
        if rank == 0 and job[0]:
            (job[0] / "printed.txt").write_text(printed.get())
        assert not dist.is_initialized()
