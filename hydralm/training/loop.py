"""The training loop."""

import math
from typing import NoReturn

from hydralm.common.console import console, track
from hydralm.common.errors import UserError
from hydralm.data import Batch
from hydralm.runs.checkpoint import CheckpointWriter
from hydralm.training.batches import prefetched
from hydralm.training.display import show_benchmarks, show_validation, step_status
from hydralm.training.extension import step_kept_before_decay
from hydralm.training.faults import first_fault
from hydralm.training.metrics import MetricsLog, Record
from hydralm.training.profiling import Profiler
from hydralm.training.setup import Setup
from hydralm.training.signals import StopRequest
from hydralm.training.trainer import Trainer
from hydralm.training.validation import run_benchmarks, validate
from hydralm.training.watchdog import Watchdog


def run_steps(
    setup: Setup,
    trainer: Trainer,
    log: MetricsLog,
    writer: CheckpointWriter,
    stop: StopRequest,
    watchdog: Watchdog,
) -> None:
    """Train to the last step, or until a signal asks for a stop."""
    config, plan, clock, world = setup.config, setup.plan, trainer.clock, trainer.world
    steps = range(trainer.steps_done + 1, plan.steps + 1)
    skips, before_decay = SkipCounter(), step_kept_before_decay(config)
    tasks_every = plan.eval_every if config.eval.tasks_every is None else config.eval.tasks_every
    with (
        track("training", plan.steps, trainer.steps_done) as advance,
        Profiler(setup, trainer) as profiler,
    ):
        log.listeners += [skips, lambda record: advance(1, step_status(record, plan.steps))]
        clock.restart()
        for step, batch in prefetched(setup.train_samples, steps, plan.batch_size, world):
            clock.lap("time/data")
            values, last = trainer.step(batch), step == plan.steps
            if due(step, config.logger.health_every):
                values |= trainer.health(batch)
                clock.lap("time/health")
            if due(step, plan.eval_every) or last:
                with watchdog.during("together"):
                    scores = validate(trainer, setup.validation)
                show_validation(step, scores)
                values |= scores
                clock.lap("time/validation")
            if setup.benchmarks and (due(step, tasks_every) or last):
                with watchdog.leader_alone():
                    scores = run_benchmarks(trainer, setup.benchmarks)
                show_benchmarks(step, scores)
                values |= scores
                clock.lap("time/tasks")
            if step == steps.start and setup.waited_seconds is not None:
                values["time/waiting"] = setup.waited_seconds
            log.add(step, values)

            stopping, hopeless = world.any(
                stop.signal is not None, skips.in_a_row >= config.train.max_skipped_steps
            )
            if hopeless or (last and not math.isfinite(values["val_loss"])):
                log.flush()
                give_up(trainer, batch, skips.in_a_row)
            permanent = due(step, config.checkpoint.keep_every) or step == before_decay
            if due(step, plan.checkpoint_every) or permanent or last or stopping:
                log.flush()  # a checkpoint is never ahead of the metrics
                if last or not skips.in_a_row:  # weights under suspicion must not push out good ones
                    with watchdog.during("together"):  # it waits for the save before
                        writer.save(step, trainer.state(), permanent)
                    clock.lap("time/checkpoint")
            writer.raise_if_failed()
            profiler.after_step(batch)
            if stopping:
                return


def due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


class SkipCounter:
    def __init__(self) -> None:
        self.in_a_row = 0

    def __call__(self, record: Record) -> None:
        self.in_a_row = self.in_a_row + 1 if record["skipped"] else 0
        if record["skipped"]:
            console.print(f"warning: step {record['step']} was skipped: its loss or gradient is not finite.")


def give_up(trainer: Trainer, batch: Batch, skipped: int) -> NoReturn:
    fault = first_fault(trainer.model, batch, trainer.plan.micro_batch_size, trainer.world)
    cause = f"after {skipped} non-finite steps in a row" if skipped > 1 else "with a loss that is not finite"
    raise UserError(
        f"Stopped {cause}. The first fault is in {fault}. The checkpoints are from before it. "
        "Try a lower optim.lr, or kernels=torch to rule out a kernel."
    )
