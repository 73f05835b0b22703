"""From a folder of runs to a page that compares them."""

from collections.abc import Sequence
from pathlib import Path

from hydralm.experiments.report.caveats import caveats
from hydralm.experiments.report.comparison import compare
from hydralm.experiments.report.formats import to_csv, to_html, to_markdown, to_text
from hydralm.experiments.report.plots import write_plots
from hydralm.experiments.report.runs import read_runs
from hydralm.experiments.report.tables import tables

__all__ = ["PAGE", "write_report"]

PAGE = "report.html"


def write_report(folder: Path, out: Path, baseline: Sequence[str] = ()) -> tuple[str, list[str]]:
    """Write the page, its tables and its plots into `out`. Returns the arms as text, and the caveats."""
    comparison = compare(read_runs(folder), baseline)
    title, shown, warnings = folder.resolve().name, tables(comparison), caveats(comparison)
    out.mkdir(parents=True, exist_ok=True)
    images = write_plots(comparison, out)
    files = {
        PAGE: to_html(title, warnings, shown, images),
        "report.md": to_markdown(title, warnings, shown, images),
        **{f"{table.name}.csv": to_csv(table) for table in shown},
    }
    for name, text in files.items():
        (out / name).write_text(text, encoding="utf-8", newline="")
    return to_text(shown[0]), warnings
