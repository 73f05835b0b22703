"""One run from start to finish: its folder, its model, its loggers and its summary."""

import os
import signal
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import Any

import torch

from hydralm.common.console import console
from hydralm.common.errors import UserError
from hydralm.common.torch_internals import compiled_graphs
from hydralm.config.defaults import pick_device
from hydralm.data.validation import ValidationSets
from hydralm.inference.text import closing_sample
from hydralm.model.costs import flops_per_token, size_of
from hydralm.model.forward_only import forward_only
from hydralm.model.mixer import CannotDecode
from hydralm.model.stack import HydraLM, meta_model
from hydralm.parallel.world import World, join_world
from hydralm.runs.checkpoint import CheckpointWriter, list_checkpoints
from hydralm.runs.folder import RunFolder
from hydralm.training import display
from hydralm.training.batches import micro_batches
from hydralm.training.calibration import steps_that_fit, trial_steps
from hydralm.training.device_lock import device_lock
from hydralm.training.faults import explaining_out_of_memory
from hydralm.training.folders import begin_folder, placed, reopen_folder
from hydralm.training.loop import run_steps
from hydralm.training.metrics import MetricsLog, Throughput
from hydralm.training.precompile import Precompiler
from hydralm.training.setup import Request, Setup, set_up
from hydralm.training.signals import StopRequest
from hydralm.training.summary import outcome_of, results_of
from hydralm.training.tracking import Tracker
from hydralm.training.trainer import Trainer, build_trainer
from hydralm.training.validation import try_benchmarks, validate
from hydralm.training.watchdog import Watchdog

LEAST_BYTES_PER_PARAMETER = 12  # an fp32 weight, its gradient and one moment


def train(request: Request) -> dict[str, Any]:
    """Run or resume, and return the summary."""
    request.config.parallel.check()
    with (
        join_world(pick_device(request.config.device)) as world,
        Watchdog(world, request.config.parallel.timeout_seconds) as watchdog,
        ExitStack() as locks,
        closing(Precompiler(world)) as precompiler,
    ):
        # A folder that exists is locked first. A new one is made only once the run has passed its checks.
        folder, checkpoint = reopen_folder(request.config, locks, world)
        setup = set_up(request, checkpoint, world, precompiler)
        model = meta_model(setup.config.model, setup.config.kernels, world.device)
        _require_room(model, world)
        folder = world.from_leader(lambda: begin_folder(setup, folder, checkpoint, locks))
        return _run(placed(setup, folder), model, folder, world, precompiler, watchdog)


def _require_room(model: HydraLM, world: World) -> None:
    """Refuse what cannot fit in any layout. A host that runs out of memory gives no error to explain."""
    count = sum(parameter.numel() for parameter in model.parameters())
    if world.device.type == "cuda":
        memory = torch.cuda.get_device_properties(world.device).total_memory
    else:
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if (needed := count * LEAST_BYTES_PER_PARAMETER / world.size) > memory:
        raise UserError(
            f"The model's {count:,} parameters need at least {needed / 2**30:,.0f} GiB per rank for weights, "
            f"gradients and optimizer state, and the device has {memory / 2**30:,.0f} GiB. "
            "Use a smaller model or more ranks: `hydralm plan` shows what fits."
        )


def _run(
    setup: Setup,
    model: HydraLM,
    folder: RunFolder,
    world: World,
    precompiler: Precompiler,
    watchdog: Watchdog,
) -> dict[str, Any]:
    config = setup.config
    size, choices = size_of(model), model.kernel_choices(world.device)
    display.show_start(setup, size, choices, world)
    facts = {
        **size._asdict(),
        "flops_per_token": flops_per_token(model, setup.plan.seq_len),
        "kernels": {op: choice.backend for op, choice in choices.items()},
        "device": display.device_name(world.device),
        "ranks": world.size,
        "unigram_entropy": setup.corpus.unigram_entropy(),
    }
    if isinstance(sets := setup.validation, ValidationSets):
        facts |= {"val_tokens": sets.held_out.tokens, "val_documents": sets.held_out.documents}
    tracker = Tracker()
    if world.leads:
        tracker.start(config, folder.path, setup.record["wandb_id"], {"resolved": facts})
    graphs_before = compiled_graphs()
    summary: dict[str, Any] = {"status": "failed"}
    try:
        with (
            explaining_out_of_memory(config),
            StopRequest() as stop,
            ExitStack() as locks,
            watchdog.during("stepping"),
        ):
            weights = setup.source.read_weights if setup.source and not setup.checkpoint else None
            with watchdog.during("together" if weights else "stepping"):  # a disk may be slow
                trainer = build_trainer(model, config, setup.layout, world, weights)
            with watchdog.during("together"):
                _get_ready(trainer, setup, precompiler)
            if setup.benchmarks:
                with watchdog.leader_alone():
                    try_benchmarks(trainer, setup.benchmarks)
            if setup.asked.train.seconds or config.train.take_turns:
                setup = _time_alone(trainer, setup, locks, stop, watchdog)
                world.from_leader(lambda: folder.write(setup.config, setup.record))
            _train(trainer, setup, folder, tracker, stop, watchdog)
        stopped = {"status": "interrupted", "signal": stop.signal or signal.SIGTERM}
        if trainer.steps_done < setup.plan.steps:
            summary |= stopped
        else:
            summary |= world.from_leader(lambda: outcome_of(folder, config.model.vocab_size))
    except KeyboardInterrupt:
        summary["status"] = "interrupted"
        raise
    except Exception as error:
        summary["error"] = str(error)
        raise
    finally:
        summary |= results_of(folder) | facts | {"compiled_graphs": compiled_graphs() - graphs_before}
        tracker.finish(summary)
        # On a full disk, the error that is already on its way says more than this one would.
        with suppress(*([OSError] if summary["status"] == "failed" else [])):
            if world.leads:
                folder.write_summary(summary)
    # A sharded model could only be sampled by all ranks together; `hydralm generate` reads its checkpoint.
    if config.eval.sample and setup.corpus.tokenizer.has_text and not (world.distributed or stop.signal):
        try:
            display.show_sample(closing_sample(model, setup.corpus.tokenizer))
        except CannotDecode as error:
            console.print(f"There is no sample. {error}")
        except torch.OutOfMemoryError:
            console.print("There is no GPU memory left for a sample. `hydralm generate` will give one.")
    newest = next((checkpoint.path for checkpoint in list_checkpoints(folder.checkpoints)), None)
    display.show_end(summary, folder.path, newest, tracker.whereabouts)
    return summary


def _get_ready(trainer: Trainer, setup: Setup, precompiler: Precompiler) -> None:
    if setup.checkpoint is not None:
        trainer.restore(setup.checkpoint)
        console.print(f"Resuming from {setup.checkpoint.path}.")
    if setup.config.compile.mode != "none" or trainer.world.device.type == "cuda":
        console.print("Compiling. This is quicker once the caches are warm.")
    if precompiler.running:
        # Tracing the model is work that only this process can do, and a forward pass takes little memory.
        rows, first = setup.plan.micro_batch_size, trainer.steps_done * setup.plan.batch_size
        (part,) = micro_batches(
            setup.train_samples.batch(range(first, first + rows)), rows, trainer.world.device
        )
        with forward_only():
            trainer.model.loss(*part)
        precompiler.wait()


def _time_alone(
    trainer: Trainer, setup: Setup, locks: ExitStack, stop: StopRequest, watchdog: Watchdog
) -> Setup:
    """Finish compiling in a trial step, take the device lock, and fix the length for `train.seconds`."""
    with trial_steps(trainer, setup.train_samples) as run:
        run(1)
        if setup.config.train.take_turns:
            began = time.perf_counter()
            with watchdog.during("alone"):
                locks.enter_context(device_lock(trainer.world.device, stop))
            setup = replace(setup, waited_seconds=time.perf_counter() - began)
        if (seconds := setup.asked.train.seconds) is None:
            return setup
        steps = steps_that_fit(seconds, run)
    console.print(f"{steps:,} steps fit in {seconds:g} s.")
    setup = setup.with_steps(steps, trainer.world)
    trainer.config, trainer.plan = setup.config, setup.plan
    return setup


def _train(
    trainer: Trainer, setup: Setup, folder: RunFolder, tracker: Tracker, stop: StopRequest, watchdog: Watchdog
) -> None:
    config, plan, world = setup.config, setup.plan, trainer.world
    if setup.source is not None:
        with watchdog.during("together"):
            scores = validate(trainer, setup.validation)
        display.show_validation(setup.fork.step, scores)
        tracker.log({"step": setup.fork.step, "tokens": setup.fork.tokens, **scores})
        world.from_leader(
            lambda: folder.write(config, setup.record | {"initial_val_loss": scores["val_loss"]})
        )

    throughput = Throughput.on(world, plan.tokens_per_step, flops_per_token(trainer.model, plan.seq_len))
    with (
        closing(
            MetricsLog(folder.metrics if world.leads else None, trainer.clock, throughput, setup.fork)
        ) as log,
        closing(CheckpointWriter(folder.checkpoints, config.checkpoint.keep, world)) as writer,
    ):
        log.listeners.append(tracker.log)
        writer.reserve(trainer.state())
        run_steps(setup, trainer, log, writer, stop, watchdog)
        with watchdog.during("together"):
            writer.wait()
