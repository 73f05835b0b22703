import base64
import re
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from hydralm.common.errors import UserError
from hydralm.experiments.report.comparison import compare
from hydralm.experiments.report.curves import curve, seconds
from hydralm.experiments.report.intervals import difference
from hydralm.experiments.report.runs import read_runs
from tests.experiments.report_support import SWEEP, column, summarise, write_arm
from tests.experiments.support import hydralm, read_csv, write_job

scores = st.lists(st.integers(0, 1000), min_size=2, max_size=6, unique=True)


@settings(max_examples=15)
@given(scores, scores)
def test_intervals_agree_with_scipys_tests(first, second):
    apart = difference(dict(enumerate(first)), dict(enumerate(second, start=10)))
    welch = stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    assert (apart.mean - apart.margin, apart.mean + apart.margin) == pytest.approx(welch)

    base = [7 * seed**2 for seed in range(len(first))]
    arm = [value + gap for value, gap in zip(base, first, strict=True)]
    paired = difference(dict(enumerate(arm)), dict(enumerate([*base, 5000])))
    student = stats.ttest_rel(arm, base).confidence_interval()
    assert (paired.mean - paired.margin, paired.mean + paired.margin) == pytest.approx(student)
    assert (apart.method, paired.method, paired.seeds) == ("Welch's t", "paired t", str(len(first)))


def test_verdicts_follow_the_paired_interval():
    write_arm({"model.width": 64}, 2.0, 2.5, 3.0)
    write_arm({"model.width": 128}, 1.89, 2.4, 2.91)  # small beside the seeds' spread, but at every seed
    write_arm({"model.width": 192}, 1.5, 2.7, 2.4)
    write_arm({"model.width": 256}, 1.0)
    write_arm({"model.width": 320}, 2.0, 2.5, 3.0, tokens_per_s=100.0)
    shown, _ = summarise()
    assert column(shown["arms"], "sd")[:4:3] == ["0.5000", ""]
    verdicts = ["better", "within the noise", "too few seeds to tell", "within the noise"]
    assert column(shown["differences"], "verdict") == verdicts
    assert shown["differences"][0] == {
        "arm": "model.width=128",
        "measure": "bits per byte",
        "difference": "-0.1000",
        "low": "-0.1248",
        "high": "-0.0752",
        "seeds": "3",
        "interval": "paired t",
        "verdict": "better",
    }
    assert shown["differences"][-1]["verdict"] == "worse"
    assert column(summarise("model.width=128")[0]["differences"], "verdict")[0] == "worse"


def test_each_arm_is_compared_at_its_best_rate_and_an_edge_is_flagged():
    grids = {"adamw": [(2.3, 2.3), (2.1, 2.1), (1.0, None)], "muon": [(2.4, 2.4), (2.2, 2.2), (2.0, 2.0)]}
    for name, grid in grids.items():
        for lr, by_seed in zip((1e-3, 2e-3, 4e-3), grid, strict=True):
            write_arm({"optim.name": name, "optim.lr": lr}, *by_seed)
    shown, warnings = summarise()
    assert column(shown["arms"], "arm") == ["optim.name=adamw", "optim.name=muon"]
    assert column(shown["arms"], "lr") == ["0.002", "0.004"]
    assert column(shown["differences"], "difference") == ["-0.1000"]
    assert column(shown["learning_rates"], "choice") == ["", "best", "", "", "", "best, at the grid's edge"]
    assert "optim.name=muon is best at optim.lr=0.004, the highest" in warnings
    assert "adamw is best" not in warnings


def test_learning_rates_are_the_arms_when_nothing_else_differs():
    write_arm({"optim.lr": 1e-3}, 2.0)
    write_arm({"optim.lr": 1e3}, None)
    shown, warnings = summarise("optim.lr=1e-3")
    assert column(shown["arms"], "status") == ["finished", "failed"]
    assert "the lowest tried" in warnings


def test_failed_and_unfinished_runs_are_shown_and_not_counted():
    write_arm({"model.width": 64}, None, None)
    write_arm({"model.width": 128}, 2.0, 2.2)
    *_, killed = write_arm({"model.width": 192}, 3.0, 9.0)
    killed.summary.unlink()
    write_arm({"model.width": 256}, 1.0, status="interrupted")
    write_arm({"model.width": 320}, 1.0, val_loss=None)
    shown, warnings = summarise()
    expected = ["failed", "finished", "1 finished, 1 unfinished", "interrupted", "failed"]
    assert column(shown["arms"], "status") == expected
    assert column(shown["arms"], "bits per byte") == ["", "2.1000", "3.0000", "", ""]
    assert column(shown["differences"], "arm") == ["model.width=192"]
    assert column(shown["failures"], "cause")[0] == "Out of GPU memory."
    assert "5 of the 8 runs" in warnings
    with pytest.raises(UserError, match="no finished run"):
        summarise("model.width=64")


@pytest.mark.parametrize(
    ("settings", "summary", "term"),
    [
        ({"train.steps": 9}, {}, "token budgets"),
        ({"train.seq_len": 128, "train.batch_size": 2}, {}, "batches"),
        ({}, {"corpus": "decaf"}, "data or tokenizers"),
        ({}, {"device": "NVIDIA H200"}, "devices"),
    ],
)
def test_unequal_terms_are_flagged(settings, summary, term):
    write_arm({"model.width": 64}, 2.0)
    write_arm({"model.width": 128}, 2.0)
    assert summarise()[1] == ""
    write_arm({"model.width": 192} | settings, 1.0, **summary)
    shown, warnings = summarise()
    assert re.fullmatch(f"Unequal {term}: .*", warnings)
    assert [term in verdict for verdict in column(shown["differences"], "verdict")] == [False, True]


def test_lone_runs_are_compared_and_a_repeated_seed_counts_once():
    for job in (
        write_arm({"model.norm": "rmsnorm"}, 2.0)
        + write_arm({}, 2.0)
        + write_arm({"model.norm": "layernorm"}, 3.0)
    ):
        (job.path / "job.json").rename(job.path / "unused.json")
    shown, warnings = summarise()
    assert column(shown["arms"], "seeds") == ["1", "1"]
    assert "model.norm=rmsnorm has 1 run(s) that repeat a seed" in warnings


@pytest.mark.parametrize("summary", [{"status": "diverged"}, {"val_loss": 30.0}], ids=["named", "released"])
def test_a_diverged_run_is_never_the_best(summary):
    write_arm({"model.width": 64}, 2.0, **summary)
    write_arm({"model.width": 128}, 2.5, 2.6)
    for arm in ({"model.width": 128, "optim.lr": 1.0}, {"model.width": 192}):
        write_arm(arm, 1.0, 1.1)
        write_job(SWEEP, arm | {"seed": 2}, 1.0, **summary)
    shown, _ = summarise()
    assert column(shown["arms"], "status") == ["diverged", "finished", "2 finished, 1 diverged"]
    assert column(shown["arms"], "bits per byte")[:2] == ["", "2.5500"]
    assert column(shown["differences"], "verdict") == ["none, as 1 run(s) diverged"]
    assert column(shown["failures"], "status") == ["diverged"] * 3


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_page_stands_alone_and_hostile_names_stay_text():
    hostile = '=HYPERLINK("x")|</td><script>alert(1)</script> $\\bad{$ ![a](b) ${oc.env:HOME}'
    for lr in (1e-3, 2e-3):
        write_arm({"model.name": "plain", "optim.lr": lr}, 2.0, 2.1, mfu=0.3, memory_mib=900.0)
        write_arm({"model.name": hostile, "optim.lr": lr}, 1.0, 1.2, mfu=0.2, memory_mib=700.0)
    write_arm({"model.name": "broken"}, None, error=hostile)
    assert hydralm("report", SWEEP, "--out", "out") == 0

    page, out = Page(Path("out/report.html")), Path("out")
    assert hostile in page.text
    assert not page.tags & {"script", "link", "a"}
    plots = {"quality", "differences", "loss_by_tokens", "loss_by_time", "speed", "learning_rates"}
    plots |= {"validation_by_tokens", "validation_by_time"}
    assert {path.stem for path in out.glob("*.pdf")} == {path.stem for path in out.glob("*.svg")} == plots
    embedded = {
        base64.b64decode(source.removeprefix("data:image/svg+xml;base64,")) for source in page.sources
    }
    assert embedded == {path.read_bytes() for path in out.glob("*.svg")}
    assert not any("script" in node.tag for svg in embedded for node in ElementTree.fromstring(svg).iter())

    assert read_csv(out / "failures.csv")[0]["cause"] == f"'{hostile}"
    assert read_csv(out / "settings.csv")[0][f"model.name={hostile}"] == f"'{hostile}"
    assert float(read_csv(out / "differences.csv")[0]["difference"]) == pytest.approx(-0.95)
    unescaped = re.sub(r"\\.", "", (out / "report.md").read_text().partition("## Plots")[0])
    assert not re.search(r"<|\[|\$", unescaped)
    assert len({line.count("|") for line in unescaped.split("\n\n## ")[1].splitlines() if "|" in line}) == 1


def test_loss_against_time_does_not_charge_an_arm_for_compiling():
    cold, _ = write_arm({}, 2.0, 2.1)
    cold.metrics.write_text(cold.metrics.read_text().replace('"step_time": 0.5', '"step_time": 90', 1))
    (arm,) = compare(read_runs(SWEEP)).arms
    assert arm.values("first_step_time") == {0: 90, 1: 0.5}
    assert curve(arm, "loss", seconds).x.tolist() == [0.5, 1, 1.5, 2, 2.5]


def test_a_sweep_in_which_everything_failed_still_gets_a_page():
    write_arm({}, None)
    assert hydralm("report", SWEEP) == 0
    assert "Out of GPU memory" in Page(SWEEP / "report/report.html").text


def test_mistakes_get_a_short_message(capsys):
    def refusal(*arguments):
        assert hydralm("report", *arguments) == 1
        return capsys.readouterr().err

    assert "is not a folder" in refusal(SWEEP)
    SWEEP.mkdir()
    assert "holds no runs" in refusal(SWEEP)
    jobs = write_arm({"model.width": 64}, 2.0) + write_arm({"model.width": 128}, 2.0)
    assert "model.width=128" in refusal(SWEEP, "--baseline", "model.width=7")
    assert "fits 2 of the arms" in refusal(SWEEP, "--baseline", "model.norm=rmsnorm")
    for job in jobs:
        job.summary.write_text("{")
    assert f"{jobs[0].summary} is damaged" in refusal(SWEEP)
