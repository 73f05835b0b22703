"""Compare the runs in a folder: one HTML page, with its tables and plots as files beside it."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from hydralm.common.console import console
from hydralm.common.errors import UserError


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("hydralm report", description=__doc__)
    parser.add_argument("folder", metavar="FOLDER", type=Path, help="a sweep, or any folder with runs in it")
    parser.add_argument(
        "--baseline",
        metavar="KEY=VALUE",
        action="append",
        default=[],
        help="a setting or name of the arm to compare with; repeat it if need be (default: the first arm)",
    )
    parser.add_argument(
        "--name",
        metavar=("KEY=VALUE", "NAME"),
        nargs=2,
        action="append",
        default=[],
        help="what to call the arm or arms with this setting; quote several settings as one argument",
    )
    parser.add_argument("--log", choices=("x", "y", "xy"), default="", help="the curves' logarithmic axes")
    parser.add_argument("--out", type=Path, help="where to write (default: FOLDER/report)")
    options = parser.parse_args(arguments)
    from hydralm.common.console import printable
    from hydralm.experiments.report import PAGE, write_report  # slow to import, and --help should not wait

    folder = options.folder.expanduser()
    out = (options.out or folder / "report").expanduser()
    try:
        results, caveats = write_report(folder, out, options.baseline, options.name, options.log)
    except UserError as error:  # it may quote a path or a file
        raise UserError(printable(str(error), keep="\n")) from None
    console.print(results)
    for caveat in caveats:
        console.print(f"warning: {caveat}")
    print(printable(str(out / PAGE)))
