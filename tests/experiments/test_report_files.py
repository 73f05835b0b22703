"""What the report does with files that are damaged, or are not its own."""

import io
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
from matplotlib.figure import Figure

from hydralm.common.errors import UserError
from hydralm.experiments.report.output import write_files
from tests.experiments.report_support import SWEEP, column, summarise, write_arm
from tests.experiments.support import hydralm, read_csv

OUT = Path("out")
REPORT = {"report.html": b"page", "report.md": b"text", "arms.csv": b"table"}


def contents():
    return {path.name: path.read_bytes() for path in OUT.iterdir() if not path.name.startswith(".hydralm")}


def test_a_users_file_is_kept_and_nothing_is_written(capsys):
    write_arm({}, None)
    OUT.mkdir()
    (OUT / "report.md").write_bytes(b"# My notes")
    assert hydralm("report", SWEEP, "--out", OUT) == 1
    assert "would overwrite report.md in out" in capsys.readouterr().err
    assert [path.name for path in OUT.iterdir()] == ["report.md"]
    assert contents() == {"report.md": b"# My notes"}


def test_an_earlier_report_is_replaced_whole_beside_a_users_files():
    write_files(OUT, REPORT | {"failures.csv": b"stale"})
    (OUT / "notes.txt").write_bytes(b"mine")
    write_files(OUT, REPORT | {"arms.csv": b"newer"})
    assert contents() == REPORT | {"arms.csv": b"newer", "notes.txt": b"mine"}


def test_a_file_that_was_edited_or_linked_is_the_users():
    write_files(OUT, REPORT)
    (OUT / "report.md").write_bytes(b"text, and my conclusions")
    (OUT / "arms.csv").unlink()
    (OUT / "arms.csv").symlink_to("elsewhere.csv")
    with pytest.raises(UserError, match=r"overwrite arms\.csv, report\.md in"):
        write_files(OUT, REPORT)
    assert (OUT / "report.md").read_bytes() == b"text, and my conclusions"


def test_a_released_report_is_replaced():
    Figure().savefig(plot := io.BytesIO(), format="pdf")
    released = {
        "report.html": "<!doctype html>\n<title>sweep · hydralm</title>".encode(),
        "report.md": b"# sweep\n\n## Arms\n\nMeans over seeds, on held-out data",
        "arms.csv": b"arm,status\r\n",
        "quality.pdf": plot.getvalue(),
        "cost.csv": b"item,euros\n",
    }
    OUT.mkdir()
    for name, data in released.items():
        (OUT / name).write_bytes(data)
    with pytest.raises(UserError, match=r"overwrite cost\.csv in"):
        write_files(OUT, REPORT | {"cost.csv": b"new"})
    write_files(OUT, REPORT | {"quality.pdf": b"new"})
    assert contents() == REPORT | {"quality.pdf": b"new", "cost.csv": b"item,euros\n"}


def test_control_characters_are_spelt_out_everywhere(capsys):
    hostile, shown = "a\x1b[2J\x00\x9b\u202e\uffffé", r"a\x1b[2J\x00\x9b\u202e\uffffé"
    write_arm({"model.name": hostile}, 2.0)
    write_arm({"model.name": "plain"}, 2.0, device=hostile)
    write_arm({"model.name": "broken"}, None, error=hostile)
    folder = SWEEP.rename("swe\x1bep")
    assert hydralm("report", folder, "--name", "model.name=plain", "b\x07ell") == 0
    assert hydralm("report", folder, "--baseline", "no\x1b=ne") == 1
    texts = [path.read_text(encoding="utf-8") for path in folder.glob("report/*") if path.suffix != ".pdf"]
    printed = "".join(capsys.readouterr())
    assert not any(re.search("[\x00-\x09\x0b-\x1f\x9b\u202e\uffff]", text) for text in (printed, *texts))
    assert shown in printed
    assert column(read_csv(folder / "report/arms.csv"), "arm")[:2] == [f"model.name={shown}", r"b\x07ell"]
    assert {ElementTree.parse(svg).getroot().tag[-3:] for svg in folder.glob("report/*.svg")} == {"svg"}


@pytest.mark.parametrize("offset", [0, 10])
def test_nuls_in_the_metrics_cost_only_their_line(offset):
    job, _ = write_arm({}, 2.0, 2.2)
    data = bytearray(job.metrics.read_bytes())
    start = data.index(b'{"step": 3') + offset
    data[start : start + 4] = b"\0\0\xff\0"
    job.metrics.write_bytes(data)
    shown, warnings = summarise()
    assert warnings == "job-0/metrics.jsonl has 1 damaged line(s), which its curves omit."
    assert column(shown["arms"], "bits per byte") == ["2.1000"]


@pytest.mark.parametrize("text", ["", "\0\0\0", '{"someone": "else"}'])
@pytest.mark.parametrize("name", ["config.yaml", "summary.json", "run.json", "job.json"])
def test_a_run_that_cannot_be_read_is_named_and_left_out(name, text):
    job, _ = write_arm({}, 2.0, 2.2)
    (job.path / name).write_text(text)
    shown, warnings = summarise()
    assert warnings.startswith("job-0 is left out.")
    assert text.startswith("{") or str(job.path / name) in warnings
    assert column(shown["arms"], "bits per byte") == ["2.2000"]
    assert [(row["run"], row["status"]) for row in shown["failures"]] == [("job-0", "damaged")]


def test_runs_without_metrics_still_get_a_page():
    (job,) = write_arm({}, 2.0)
    job.metrics.write_bytes(bytes(100) + b"\n")
    assert hydralm("report", SWEEP, "--log", "xy") == 0
    assert read_csv(SWEEP / "report/arms.csv")[0]["bits per byte"] == "2.0"
