"""Each job gets a process of its own.

So no compiled graph, memory or process group outlives it, and the sweep survives what Python
cannot catch: a fault that poisons the CUDA context, or the system's out-of-memory killer.
"""

import multiprocessing
import os
import signal
import threading
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from typing import Any

from hydralm.common.extras import require_extra
from hydralm.common.process import exit_on_user_error, quieten_dependencies
from hydralm.config.schema import RunConfig
from hydralm.experiments.group import SweepGroup, leads
from hydralm.experiments.jobs import Job
from hydralm.model.registry import load_plugins
from hydralm.runs.checkpoint import list_checkpoints
from hydralm.runs.folder import RunFolder
from hydralm.training.signals import StopRequest

POLL_SECONDS = 0.1
GRACE_SECONDS = 10  # for a rank to write down its own error, once another has failed


@dataclass(frozen=True)
class JobSpec:
    config: RunConfig
    overridden: set[str]  # the keys that the user set
    reference: RunConfig | None = None  # whose cost `match` aims for

    @property
    def resumes(self) -> bool:
        return bool(self.config.run_dir and list_checkpoints(RunFolder(self.config.run_dir).checkpoints))

    def check(self) -> None:
        """Refuse bad settings early, unless a stored model is about to replace the preset's."""
        if not (self.resumes or self.config.init_from or self.config.branch_from):
            self.config.check()
        if self.config.eval.tasks:
            require_extra("lm_eval", "eval", "eval.tasks")

    def train(self) -> dict[str, Any]:
        config = self.config
        load_plugins(config.plugins)
        self.check()
        # Megatron takes seconds to import, and the process that runs a sweep has no use for it.
        from hydralm.experiments.matching import matched
        from hydralm.training.launch import train
        from hydralm.training.setup import Request

        if config.match.resizes and not (self.resumes or config.branch_from):
            config = matched(config, self.reference)
        return train(Request(config, self.overridden, _fit_micro_batch, _open_benchmarks, _fit_layout))


def _fit_micro_batch(*arguments: Any, **options: Any) -> int:
    from hydralm.planning.fitting import fitting_micro_batch  # slow to import

    return fitting_micro_batch(*arguments, **options)


def _fit_layout(*arguments: Any, **options: Any) -> Any:
    from hydralm.planning.fitting import fitting_layout

    return fitting_layout(*arguments, **options)


def _open_benchmarks(*arguments: Any) -> Any:
    from hydralm.evaluation.in_training import TrainingBenchmarks  # needs an optional extra

    return TrainingBenchmarks(*arguments)


def run_apart(job: Job, spec: JobSpec, group: SweepGroup) -> int | None:
    """Returns the signal that asked the sweep to stop, if one did. The job has saved its state by then."""
    with StopRequest() as stop, group.rendezvous() as environment:
        process = multiprocessing.get_context("spawn").Process(target=_work, args=(job, spec, environment))
        process.start()
        try:
            while process.is_alive() and stop.signal is None and group.failure() is None:
                process.join(POLL_SECONDS)
            if group.failure() is not None:
                process.join(GRACE_SECONDS)
                process.kill()
        finally:  # also when submitit's handler exits, having put the job back in Slurm's queue
            _stop(process)
    if stop.signal is None and process.exitcode:
        group.report_failure(_cause_of_death(process.exitcode))
    if group.leads:
        job.record_end("failed" if stop.signal is None else "interrupted", group.failure())
    return stop.signal


def _stop(process: BaseProcess) -> None:
    try:
        process.terminate()  # the trainer takes this as a request to save and stop
        process.join()
    finally:  # a second Ctrl-C does not wait
        process.kill()


def _cause_of_death(exit_code: int) -> str:
    if exit_code == -signal.SIGKILL:
        return "The job was killed by SIGKILL, as happens when the host runs out of memory."
    if exit_code < 0:
        return f"The job was killed by signal {-exit_code} ({signal.strsignal(-exit_code)})."
    return f"The job's process exited with code {exit_code}."


def _work(job: Job, spec: JobSpec, environment: dict[str, str]) -> None:
    os.environ.update(environment)
    # Slurm warns every process of the time limit. The sweep's process acts on it, and stops this one.
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    threading.Thread(target=_die_with_the_sweep, daemon=True).start()
    quieten_dependencies()
    with exit_on_user_error():
        try:
            spec.train()
        except Exception as error:
            if leads():
                job.record_end("failed", str(error) or repr(error))
            raise


def _die_with_the_sweep() -> None:
    """An orphan would keep the GPU, and the folder that the next launch wants to resume."""
    if sweep := multiprocessing.parent_process():
        sweep.join()
        os.kill(os.getpid(), signal.SIGKILL)
