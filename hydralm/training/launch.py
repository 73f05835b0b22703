"""One run from start to finish: its folder, its model, its loggers and its summary."""

import statistics
from collections.abc import Collection
from contextlib import ExitStack, closing, suppress
from typing import Any

import torch

from hydralm.config.defaults import pick_device
from hydralm.config.schema import RunConfig
from hydralm.console import console
from hydralm.model.costs import flops_per_token, size_of
from hydralm.model.regions import compile_model, compiled_graphs, recompute_regions
from hydralm.model.stack import HydraLM, meta_model
from hydralm.runs.checkpoint import CheckpointWriter, list_checkpoints
from hydralm.runs.folder import RunFolder
from hydralm.training import display
from hydralm.training.faults import explaining_out_of_memory
from hydralm.training.loop import run_steps
from hydralm.training.metrics import MetricsLog, Throughput
from hydralm.training.setup import Setup, set_up
from hydralm.training.signals import StopRequest
from hydralm.training.tracking import Tracker
from hydralm.training.trainer import Trainer
from hydralm.training.validation import validate


def train(config: RunConfig, typed: Collection[str] = ()) -> dict[str, Any]:
    """Run or resume, and return the summary. `typed` holds the keys that the user set."""
    device = pick_device(config.device)
    with ExitStack() as held:
        # A folder is made only once the run has passed its checks, but one that exists is locked first.
        folder = RunFolder(config.run_dir) if config.run_dir else None
        if folder is not None and folder.path.exists():
            held.enter_context(folder.locked())
            setup = set_up(config, typed, folder, device)
        else:
            setup = set_up(config, typed, None, device)
            folder = folder or RunFolder.fresh(setup.config.model.name)
            held.enter_context(folder.locked(must_be_new=True))
        setup.config.run_dir = str(folder.path)
        folder.write(setup.config, setup.record)
        if setup.checkpoint is None:
            setup.corpus.tokenizer.save(folder.path)
        return _run(setup, folder, device)


def _run(setup: Setup, folder: RunFolder, device: torch.device) -> dict[str, Any]:
    config, plan = setup.config, setup.plan
    model = meta_model(config.model, config.kernels, device)
    size, choices = size_of(model), model.kernel_choices(device)
    display.show_start(config, plan, setup.corpus, size, choices, device)
    facts = {
        **size._asdict(),
        "flops_per_token": flops_per_token(model, plan.seq_len),
        "kernels": {op: choice.backend for op, choice in choices.items()},
        "device": display.device_name(device),
        "unigram_entropy": setup.corpus.unigram_entropy(),
    }
    folder.summary.unlink(missing_ok=True)
    folder.rewind_metrics(setup.checkpoint.step if setup.checkpoint else 0)
    tracker = Tracker(config, folder.path, setup.record["wandb_id"], {"resolved": facts})
    graphs_before = compiled_graphs()
    summary: dict[str, Any] = {"status": "failed"}
    try:
        with explaining_out_of_memory(config), StopRequest() as stop:
            summary |= _train(model, setup, folder, device, tracker, stop)
    except KeyboardInterrupt:
        summary["status"] = "interrupted"
        raise
    except Exception as error:
        summary["error"] = str(error)
        raise
    finally:
        summary |= _results(folder) | facts | {"compiled_graphs": compiled_graphs() - graphs_before}
        tracker.finish(summary)
        # On a full disk, the error that is already on its way says more than this one would.
        with suppress(*([OSError] if summary["status"] == "failed" else [])):
            folder.write_summary(summary)
    newest = next((checkpoint.path for checkpoint in list_checkpoints(folder.checkpoints)), None)
    display.show_end(summary, folder.path, newest, tracker.whereabouts)
    return summary


def _train(
    model: HydraLM, setup: Setup, folder: RunFolder, device: torch.device, tracker: Tracker, stop: StopRequest
) -> dict[str, Any]:
    config, plan = setup.config, setup.plan
    trainer = _build_trainer(model, setup, device)
    if setup.source is not None:
        scores = validate(model, setup.validation_samples, plan.micro_batch_size)
        display.show_validation(0, scores)
        tracker.log({"step": 0, "tokens": 0, **scores})
        folder.write(config, setup.record | {"initial_val_loss": scores["val_loss"]})

    throughput = Throughput.on(device, plan.tokens_per_step, flops_per_token(model, plan.seq_len))
    with (
        closing(MetricsLog(folder.metrics, trainer.clock, throughput)) as log,
        closing(CheckpointWriter(folder.checkpoints, config.checkpoint.keep)) as writer,
    ):
        log.listeners.append(tracker.log)
        run_steps(setup, trainer, log, writer, stop)
    if trainer.steps_done < plan.steps:
        return {"status": "interrupted", "signal": stop.signal}
    return {"status": "finished"}


def _build_trainer(model: HydraLM, setup: Setup, device: torch.device) -> Trainer:
    config = setup.config
    if device.type == "cuda":
        total_gib = torch.cuda.get_device_properties(device).total_memory / 2**30
        torch.cuda.set_per_process_memory_fraction(
            min(1.0, (config.train.memory_cap_gib or total_gib) / total_gib)
        )
        torch.cuda.reset_peak_memory_stats()
    model.initialise(device, config.seed)
    if setup.source is not None:
        model.load_state_dict(setup.source.read_weights())
    compile_model(model, config.compile.mode)
    recompute_regions(model, config.train.recompute)
    trainer = Trainer(model, config, setup.plan)
    if setup.checkpoint is not None:
        trainer.restore(setup.checkpoint)
        console.print(f"Resuming from {setup.checkpoint.path}.")
    if config.compile.mode != "none" and trainer.steps_done < setup.plan.steps:
        console.print("The first step compiles the model.")
    return trainer


def _results(folder: RunFolder) -> dict[str, Any]:
    """From the metrics, so that a resumed run's summary covers its earlier launches too."""
    records = folder.read_metrics()
    last = records[-1] if records else {}
    validated: dict[str, Any] = next((record for record in reversed(records) if "val_loss" in record), {})
    results = {
        "step": last.get("step", 0),
        "tokens": last.get("tokens", 0),
        "loss": last.get("loss"),
        "val_loss": validated.get("val_loss"),
        "val_bits_per_byte": validated.get("val_bits_per_byte"),
        "initial_val_loss": folder.read_record().get("initial_val_loss"),
    }
    for key, combine in (
        ("tokens_per_s", statistics.median),
        ("mfu", statistics.median),
        ("memory_mib", max),
    ):
        if values := [record[key] for record in records if key in record]:
            results[key] = combine(values)
    return results
