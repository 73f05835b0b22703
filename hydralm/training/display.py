"""What a run prints at its start and its end."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from rich.table import Table

from hydralm.common.console import console
from hydralm.data import Corpus
from hydralm.data.validation import ValidationSets
from hydralm.kernels.backend import Choice
from hydralm.model.costs import Size
from hydralm.parallel.world import World
from hydralm.tasks.accuracy import accuracy_by_length
from hydralm.training.schedule import rates_at
from hydralm.training.setup import Setup


def device_name(device: torch.device) -> str:
    return (
        torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"CPU, {torch.get_num_threads()} threads"
    )


def show_start(setup: Setup, size: Size, choices: Mapping[str, Choice], world: World) -> None:
    config, plan, corpus, layout = setup.config, setup.plan, setup.corpus, setup.layout
    model = config.model
    streams = "no" if model.streams.kind == "none" else f"{model.streams.n} {model.streams.kind}"
    tokens = setup.fork.tokens_at(plan.steps, plan.tokens_per_step)
    epochs = (
        corpus.epochs(tokens - setup.fork.tokens, setup.fork.read, plan.seq_len)
        if isinstance(corpus, Corpus)
        else 0.0
    )
    passes = (
        f"which repeats the data {epochs:.1f} times"
        if epochs >= 0.995
        else f"{100 * epochs:.2g}% of the data"
    )
    about = (
        f"{setup.asked.train.seconds:g} s, to be measured; nominally " if setup.asked.train.seconds else ""
    )
    decay = f"{config.optim.schedule} decay"
    _rows(
        model=f"{model.name}: {model.pattern}, width {model.width}, {streams} streams",
        size=f"{_count(size.parameters)} parameters, {_count(size.active_parameters)} active",
        data=f"{corpus.describe()} Unigram entropy {corpus.unigram_entropy():.3f} nats.",
        packing=(corpus.describe_packing(plan.seq_len) or None) if isinstance(corpus, Corpus) else None,
        validation=_validation(setup.validation) if isinstance(setup.validation, ValidationSets) else None,
        weights=setup.source.name if setup.source and not config.branch_from else None,
        branch=_branch(setup) if config.branch_from else None,
        device=f"{device_name(world.device)}, compile={config.compile.mode}",
        ranks=layout.describe() if world.distributed else None,
        batch=f"{plan.batch_size} × {plan.seq_len} tokens, in micro-batches of {plan.micro_batch_size}",
        length=f"{about}{plan.steps:,} steps, {_count(tokens)} tokens, {passes}",
        optim=f"{config.optim.name}, lr {plan.lr:g}, {plan.warmup_steps} warm-up steps, {decay}",
        run_dir=config.run_dir,
    )
    table = Table("op", "backend", "why", box=None, pad_edge=False)
    for op, choice in choices.items():
        table.add_row(op, choice.backend, choice.reason)
    console.print("", table, "", sep="\n")


def _validation(sets: ValidationSets) -> str:
    parts = {"": sets.held_out} | {f"{name}: ": part for name, part in sets.parts.items()}
    return "\n".join(
        f"{name}{part.tokens:,} tokens of {part.documents:,} document{'s' * (part.documents != 1)}"
        for name, part in parts.items()
    )


def _branch(setup: Setup) -> str:
    config, plan, fork = setup.config, setup.plan, setup.fork
    first, last = (rates_at(step, config.optim, plan).lr for step in (fork.step + 1, plan.steps))
    lines = [f"from {config.branch_from} at step {fork.step:,}; lr from {first:.3g} to {last:.3g}"]
    if isinstance(setup.corpus, Corpus):
        for name, read in zip(config.data.source_names(), setup.corpus.tokens_read(fork.read), strict=True):
            lines.append(
                f"{name} goes on after {read:,} tokens"
                if read
                else f"{name} is new, and is read from its start"
            )
    return "\n".join(lines)


def step_status(record: Mapping[str, Any], steps: int) -> str:
    return f"step {record['step']}/{steps}  loss {record['loss']:.3f}  {record['tokens_per_s']:,.0f} tokens/s"


def show_validation(step: int, scores: Mapping[str, float]) -> None:
    def figures(suffix: str) -> str:
        bits = scores[f"val_bits_per_byte{suffix}"]
        return f"loss {scores[f'val_loss{suffix}']:.4f}" + f", {bits:.3f} bits per byte" * math.isfinite(bits)

    accuracy = "".join(f", {share:.1%} at length {n}" for n, share in accuracy_by_length(scores).items())
    console.print(f"step {step}: validation {figures('')}{accuracy}")
    for name in (key.removeprefix("val_loss/") for key in scores if key.startswith("val_loss/")):
        console.print(f"  {name}: {figures(f'/{name}')}")


def show_benchmarks(step: int, scores: Mapping[str, float]) -> None:
    for key, value in scores.items():
        console.print(f"step {step}: {key} {value:,.4f}")


def show_sample(text: str) -> None:
    console.print()
    # A young model writes any byte, terminal escapes too.
    _rows(sample="".join(char if char.isprintable() or char == "\n" else " " for char in text))


def show_end(summary: Mapping[str, Any], folder: Path, checkpoint: Path | None, wandb: str | None) -> None:
    again = "; the same command with this run_dir resumes it" if summary["status"] == "interrupted" else ""
    console.print()
    _rows(
        status=f"{summary['status']} at step {summary['step']}{again}",
        cause=summary.get("error"),
        run_dir=f"{folder} (config.yaml, metrics.jsonl, summary.json)",
        checkpoint=checkpoint,
        wandb=wandb,
    )


def _rows(**rows: object) -> None:
    for label, value in rows.items():
        if value is not None:
            console.print(f"{label:<12}" + str(value).replace("\n", "\n" + " " * 12))


def _count(number: int) -> str:
    return f"{number / 1e6:,.1f}M" if number >= 1e6 else f"{number:,}"
