"""From a folder of runs to a page that compares them."""

from collections.abc import Sequence
from pathlib import Path

from hydralm.experiments.report.caveats import caveats
from hydralm.experiments.report.comparison import compare
from hydralm.experiments.report.curves import curve_rows
from hydralm.experiments.report.formats import Page, rows_to_csv, to_csv, to_html, to_markdown, to_text
from hydralm.experiments.report.output import PAGE, write_files
from hydralm.experiments.report.plots import draw_plots
from hydralm.experiments.report.runs import read_runs
from hydralm.experiments.report.tables import findings, tables

__all__ = ["PAGE", "write_report"]


def write_report(
    folder: Path,
    out: Path,
    baseline: Sequence[str] = (),
    names: Sequence[tuple[str, str]] = (),
    log_axes: str = "",
) -> tuple[str, list[str]]:
    """Write the page, its tables and its plots into `out`. Returns the results as text, and the caveats.

    `names` pairs KEY=VALUE terms with a name for them. `log_axes` is x, y or xy, for the curves.
    """
    comparison = compare(read_runs(folder), baseline, names)
    images = draw_plots(comparison, log_axes)
    page = Page(folder.resolve().name, findings(comparison), caveats(comparison), tables(comparison), images)
    texts = {
        PAGE: to_html(page),
        "report.md": to_markdown(page),
        **{f"{table.name}.csv": to_csv(table) for table in page.tables},
        **({"curves.csv": rows_to_csv(curve_rows(comparison))} if comparison.finished_arms else {}),
    }
    files = {name: text.encode() for name, text in texts.items()}
    for image in images:
        files |= {f"{image.name}.svg": image.svg, f"{image.name}.pdf": image.pdf}
    write_files(out, files)
    scores = [to_text(t) for t in page.tables if t.name in ("arms", "validation_sets", "benchmarks")]
    return "\n".join(["\n\n".join(scores), *page.findings]), page.caveats
