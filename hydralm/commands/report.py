"""Compare the runs in a folder: one HTML page, with its tables and plots as files beside it."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from hydralm.common.console import console


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("hydralm report", description=__doc__)
    parser.add_argument("folder", metavar="FOLDER", type=Path, help="a sweep, or any folder with runs in it")
    parser.add_argument(
        "--baseline",
        metavar="KEY=VALUE",
        action="append",
        default=[],
        help="a setting that picks the arm to compare with; repeat it if need be (default: the first arm)",
    )
    parser.add_argument("--out", type=Path, help="where to write (default: FOLDER/report)")
    options = parser.parse_args(arguments)
    from hydralm.experiments.report import PAGE, write_report  # slow to import, and --help should not wait

    folder = options.folder.expanduser()
    out = (options.out or folder / "report").expanduser()
    arms, caveats = write_report(folder, out, options.baseline)
    console.print(arms)
    for caveat in caveats:
        console.print(f"warning: {caveat}")
    print(out / PAGE)
