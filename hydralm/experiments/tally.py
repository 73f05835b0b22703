"""A sweep's folder, and what happens at its start and its end.

Hydra imports this for every run, before the settings are checked, so it leaves PyTorch until later.
"""

import sys
from collections import Counter
from pathlib import Path
from typing import Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig, ListConfig, OmegaConf

from hydralm.common.console import console
from hydralm.common.errors import UserError
from hydralm.common.files import digest
from hydralm.common.process import exit_on_user_error
from hydralm.config.sweeps import as_typed, grid_of, has_grid, require_a_sound_arm, without

# More seeds, a wider grid of learning rates or more processes add to a sweep, and do not start another.
EXTENDING = ("seed", "optim.lr", "train.take_turns")


def sweep_dir(run_dir: object, experiment: str | None, overrides: ListConfig) -> str:
    """Without `run_dir` the folder follows from the command, so that the same command finds it again."""
    if run_dir is not None:
        return str(Path(str(run_dir)).expanduser())
    name, lines = experiment or "sweep", without(as_typed(overrides), ("experiment", *EXTENDING))
    return f"runs/{name}-{digest(sorted(lines))}" if lines else f"runs/{name}"


# Hydra hands the cached value on to each job, whose own overrides would give another.
OmegaConf.register_new_resolver("sweep_dir", sweep_dir, use_cache=True, replace=True)


def _require_own(path: Path) -> None:
    """Hydra replaces this file. Ours names hydralm, or is empty while another process writes it."""
    if path.exists() and (content := path.read_bytes()) and b"hydralm" not in content:
        raise UserError(f"{path} is not from a hydralm sweep, and would be overwritten. Change run_dir.")


class Tally(Callback):
    """Ends a sweep with what became of its jobs, and exits with 1 if one of this launch's fell short."""

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        self._folder = Path(config.hydra.sweep.dir)
        self._ended_before = self._endings()
        with exit_on_user_error():  # Hydra would turn any other exception into a warning
            _require_own(self._folder / "multirun.yaml")
            if has_grid(hydra := config.hydra):
                lines = [*as_typed(hydra.overrides.hydra), *as_typed(hydra.overrides.task)]
                require_a_sound_arm(grid_of(hydra, lines), hydra.job.config_name)
            from hydralm.experiments.group import leads

            self._leads = leads()
            if self._leads:
                console.print(f"The sweep is in {self._folder}.")

    def on_multirun_end(self, config: DictConfig, **_: Any) -> None:
        if self._leads:
            with exit_on_user_error():
                self._report()

    def _report(self) -> None:
        from hydralm.experiments.jobs import JOB_FILE, jobs_in

        jobs = [job for job in jobs_in(self._folder) if (job.path / JOB_FILE).exists()]
        summaries = {job.path: job.read_summary() for job in jobs}
        counts = Counter(summary["status"] for summary in summaries.values())
        console.print(
            f"\n{self._folder}: " + ", ".join(f"{n} {status}" for status, n in counts.items()) + "."
        )
        ended_now = sorted(path for path, _ in self._endings() - self._ended_before)
        broken = [path for path in ended_now if path in summaries and summaries[path]["status"] != "finished"]
        for path in broken:
            summary = summaries[path]
            console.print(f"  {path.name}: {summary.get('error') or summary['status']}")
        console.print(f"To compare the arms: hydralm report {self._folder}")
        # A grid of learning rates is meant to reach those that diverge.
        if any(summaries[path]["status"] != "diverged" for path in broken):
            sys.exit(1)

    def _endings(self) -> set[tuple[Path, int]]:
        return {(path.parent, path.stat().st_mtime_ns) for path in self._folder.glob("*/summary.json")}
