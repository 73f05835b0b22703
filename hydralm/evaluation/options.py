"""The benchmarks' part of `hydralm eval`."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydralm.common.errors import UserError
from hydralm.common.extras import require_extra
from hydralm.common.files import to_json

if TYPE_CHECKING:
    from hydralm.model.stack import HydraLM
    from hydralm.runs.source import Source

PICTURES = (".png", ".svg", ".pdf")
# The options that each benchmark takes.
OPTIONS = {
    "tasks": ("include_path", "limit", "num_fewshot", "max_length", "samples"),
    "needle": ("lengths", "depths", "trials", "haystack"),
}


def add_benchmark_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("lm-evaluation-harness").add_argument
    add("--tasks", type=_listed(str), metavar="A,B", help="score these tasks in place of a corpus")
    add("--include-path", type=_path, metavar="DIR", help="a folder of your own tasks")
    add("--limit", type=_integer(1), metavar="N", help="only the first N items of each task")
    add("--num-fewshot", type=_integer(0), metavar="N", help="solved examples before each item")
    add("--max-length", type=_integer(1), metavar="N", help="tokens read at once (default: as in training)")
    add("--samples", type=_path, metavar="FILE", help="write each item's result, as JSON Lines")
    add = parser.add_argument_group("needle in a haystack").add_argument
    add(
        "--needle",
        type=_path,
        metavar="PICTURE",
        help=f"run it, and draw its heat map: {', '.join(PICTURES)}",
    )
    add(
        "--lengths",
        type=_listed(_integer(1)),
        metavar="N,N",
        help="in tokens (default: 0.5 to 8 × training's)",
    )
    add("--depths", type=_listed(_integer(0, 100)), metavar="P,P", help="percent (default: 0,25,50,75,100)")
    add("--trials", type=_integer(1), metavar="N", help="needles for each length and depth (default: 20)")
    add("--haystack", type=_path, metavar="FILE", help="UTF-8 text in place of the built-in sentences")


def wants_benchmarks(options: argparse.Namespace) -> bool:
    """Also refuses options that would have no effect, and results that could not be written."""
    for benchmark, names in OPTIONS.items():
        for name in names:
            if getattr(options, name) is not None and getattr(options, benchmark) is None:
                raise UserError(f"--{name.replace('_', '-')} has no effect without --{benchmark}.")
    if not (options.tasks or options.needle):
        return False
    for override in options.overrides:
        if override.lstrip("+~").startswith(("data", "eval")):
            raise UserError(f"{override} has no effect with --tasks or --needle, which bring their own text.")
    if options.needle and options.needle.suffix not in PICTURES:
        raise UserError(f"--needle {options.needle} must end in one of: {', '.join(PICTURES)}.")
    for path in filter(None, (options.samples, options.needle)):
        if path.is_dir() or not path.parent.is_dir():
            raise UserError(f"Cannot write {path}. Name a file in a folder that exists.")
    if options.tasks:
        require_extra("lm_eval", "eval", "--tasks")
    return True


def run_benchmarks(options: argparse.Namespace, source: "Source", model: "HydraLM") -> str:
    """What to print."""
    source.tokenizer.encode("")  # refuses a model that has only token ids
    results: dict[str, Any] = {"step": source.step}
    tables = []
    if options.tasks:
        results["tasks"], table = _run_tasks(options, source, model)
        tables.append(table)
    if options.needle:
        results["needle"], table = _run_needle(options, source, model)
        tables.append(table)
    return to_json(results, indent=2) if options.json else "\n".join(tables)


def _run_tasks(options: argparse.Namespace, source: "Source", model: "HydraLM") -> tuple[Any, str]:
    from hydralm.evaluation import harness
    from hydralm.evaluation.adapter import HarnessLM

    lm = HarnessLM(model, source.tokenizer, options.max_length or source.seq_len)
    record = harness.Tasks(options.tasks, options.include_path).run(lm, options.limit, options.num_fewshot)
    if options.samples:
        harness.write_samples(record, options.samples)
    scores = harness.scores_of(record)
    return scores, harness.describe(scores)


def _run_needle(options: argparse.Namespace, source: "Source", model: "HydraLM") -> tuple[Any, str]:
    from hydralm.evaluation import needle
    from hydralm.evaluation.heat_map import heat_map

    try:
        text = options.haystack and options.haystack.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"--haystack {options.haystack} is not UTF-8: {error}.") from None
    haystack = needle.Haystack(source.tokenizer, text, options.trials or needle.TRIALS)
    lengths = sorted(options.lengths or haystack.default_lengths(source.seq_len))
    cells = needle.search(model, haystack, lengths, sorted(options.depths or needle.DEPTHS))
    heat_map(cells, source.seq_len).savefig(options.needle, dpi=150)
    return [cell._asdict() for cell in cells], needle.describe(cells)


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _integer(least: int, most: int | None = None) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least or (most is not None and int(text) > most):
            bounds = f"of {least} or more" if most is None else f"from {least} to {most}"
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number {bounds}")
        return int(text)

    return parse


def _listed(item: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    def parse(text: str) -> list[Any]:
        parts = [part.strip() for part in text.split(",")]
        if not all(parts):
            raise argparse.ArgumentTypeError(f"{text!r} has an empty entry")
        return list(dict.fromkeys(map(item, parts)))

    return parse
