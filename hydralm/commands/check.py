"""Compare a model's kernels with plain PyTorch and test each of its mixers, on this device."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from hydralm.commands.arguments import config_of, new_parser, parse
from hydralm.common.console import console, output
from hydralm.common.errors import UserError
from hydralm.common.files import to_json

if TYPE_CHECKING:
    from hydralm.checking.compare import Result

ROW = "{:<31} {:<9}{:<10}{:>8}{:>10} {:<11}{:>9}{:>10}  {}"
HEADINGS = ("check", "backend", "result", "output", "gradient", "(worst)", "ms", "torch ms", "")


def main(arguments: Sequence[str]) -> None:
    parser = new_parser("check", __doc__)
    parser.add_argument(
        "--compiled", action="store_true", help="compile the torch backend, which takes a while"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parse(parser, arguments)
    config = config_of(options)

    import torch

    from hydralm.checking.compare import WIDER, Result
    from hydralm.checking.suite import check_model
    from hydralm.config.defaults import Plan, pick_device, with_defaults
    from hydralm.config.overrides import overridden_keys
    from hydralm.experiments.preview import as_trained
    from hydralm.kernels.description import MicroBatch
    from hydralm.model.stack import meta_model
    from hydralm.training.display import device_name

    device = pick_device(config.device)
    config = with_defaults(as_trained(config, overridden_keys(options.overrides)), device)
    plan = Plan.of(config)
    model = meta_model(config.model, config.kernels, device)
    model.kernel_choices(device)  # refuses a named backend that cannot run, as train does
    batch = MicroBatch(plan.micro_batch_size, plan.seq_len, device, model.dtype)
    console.print(
        f"{config.model.name} on {device_name(device)}: "
        f"{batch.rows} × {batch.seq_len} tokens in {batch.dtype}.\n"
        f"An op's errors are relative to its torch backend in {WIDER[batch.dtype]}. "
        f"Its times are {'compiled' if options.compiled else 'without compilation'}.\n"
    )
    show = (lambda _: None) if options.json else (lambda line: output.print(line.rstrip()))
    show(ROW.format(*HEADINGS))
    torch.manual_seed(config.seed)
    results = []
    try:
        for result in check_model(model, config.optim, batch, options.compiled):
            show(_row(result))
            results.append(result)
    except torch.OutOfMemoryError:
        raise UserError("The GPU is out of memory. Lower train.micro_batch_size or train.seq_len.") from None
    except torch.AcceleratorError as error:
        results.append(
            Result("later ops", "all", "failed", {}, note=f"not run: {str(error).splitlines()[0]}")
        )
        show(_row(results[-1]))

    wrong = [f"{result.case} ({result.backend})" for result in results if not result.passed]
    if options.json:
        sys.stdout.write(to_json({"passed": not wrong, "results": [r._asdict() for r in results]}, indent=2))
    if wrong:
        raise UserError(f"These failed, or did not match the reference: {', '.join(wrong)}.")


def _row(result: "Result") -> str:
    from hydralm.checking.compare import OUTPUT

    def cell(value: float | None, form: str) -> str:
        return "" if value is None else format(value, form)

    gradients = {name: error for name, error in result.errors.items() if name != OUTPUT}
    worst = max(gradients, key=gradients.__getitem__, default="")
    errors = cell(result.errors.get(OUTPUT), ".1e"), cell(gradients.get(worst), ".1e"), worst and f"({worst})"
    times = cell(result.ms, ",.3f"), cell(result.fallback_ms, ",.3f")
    status = result.status if result.passed else result.status.upper()
    return ROW.format(result.case, result.backend, status, *errors, *times, result.note)
