"""Score a trained model on benchmarks, on all of a corpus or, by default, on the run's validation text."""

import sys
from collections.abc import Sequence
from typing import Any

from hydralm.commands.arguments import CORPUS_KEYS, MODEL_KEYS, config_of, new_parser, parse
from hydralm.common.console import console
from hydralm.common.files import to_json
from hydralm.evaluation.options import add_benchmark_options, run_benchmarks, wants_benchmarks


def main(arguments: Sequence[str]) -> None:
    parser = new_parser("eval", __doc__, takes_run=True)
    parser.add_argument("--json", action="store_true", help="print the scores as one JSON object")
    add_benchmark_options(parser)
    options = parse(parser, arguments, (*CORPUS_KEYS, *MODEL_KEYS))
    benchmarks, config = wants_benchmarks(options), config_of(options)

    from hydralm.config.defaults import pick_device
    from hydralm.inference.arguments import explaining_out_of_memory, held_out_text
    from hydralm.runs.source import open_source

    device, source = pick_device(config.device), open_source(options.run)

    # Megatron takes seconds to import: mistakes come first.
    from hydralm.inference.loading import build_model
    from hydralm.inference.scoring import loss_by_position, score_sets

    with explaining_out_of_memory():
        model = build_model(source.config, source.read_weights(), device, config.kernels)
        if benchmarks:
            console.print(f"Scoring {source.name}.")
            sys.stdout.write(run_benchmarks(options, source, model))
            return
        sets = held_out_text(source, config, options.overrides)
        scores, parts = score_sets(model, sets)
        results = scores._asdict() | {"documents": sets.held_out.documents}
        results |= {"step": source.step, "seq_len": source.seq_len}
        results["sets"] = {
            name: part._asdict() | {"documents": sets.parts[name].documents} for name, part in parts.items()
        }
        results["by_position"] = [
            span._asdict() for span in loss_by_position(model, sets.held_out, source.tokenizer.eod)
        ]
    sys.stdout.write(to_json(results, indent=2) if options.json else _describe(results))


def _describe(results: dict[str, Any]) -> str:
    bits = results["bits_per_byte"]
    lines = [
        *([] if results["step"] is None else [f"step           {results['step']:,}"]),
        f"tokens         {results['tokens']:,}",
        f"documents      {results['documents']:,}",
        f"loss           {results['loss']:.4f} nats",
        f"perplexity     {results['perplexity']:,.2f}",
        f"bits per byte  {'unknown with this tokenizer' if bits is None else format(bits, '.4f')}",
        "",
        *_describe_sets(results["sets"]),
        f"{'position':<15}{'tokens':>11}{'loss':>9}",
    ]
    for span in results["by_position"]:
        positions = f"{span['first']}-{span['last']}"
        if span["loss"] is None:
            loss = f"{'-':>9}  no document is this long"
        else:
            loss = f"{span['loss']:9.4f}" + (
                "  past the training length" * (span["first"] > results["seq_len"])
            )
        lines.append(f"{positions:<15}{span['tokens']:>11,}{loss}")
    return "\n".join(lines) + "\n"


def _describe_sets(sets: dict[str, dict[str, Any]]) -> list[str]:
    if not sets:
        return []
    width = max(15, *map(len, sets))
    lines = [f"{'set':<{width}}{'tokens':>11}{'documents':>11}{'loss':>9}{'bits per byte':>15}"]
    for name, each in sets.items():
        bits = "-" if each["bits_per_byte"] is None else format(each["bits_per_byte"], ".4f")
        lines.append(
            f"{name:<{width}}{each['tokens']:>11,}{each['documents']:>11,}{each['loss']:9.4f}{bits:>15}"
        )
    return [*lines, ""]
