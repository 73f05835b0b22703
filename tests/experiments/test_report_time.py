"""Arms that are compared at equal time."""

import pytest

from hydralm.experiments.report.comparison import compare
from hydralm.experiments.report.curves import curve, seconds
from hydralm.experiments.report.runs import read_runs
from tests.experiments.report_support import SWEEP, arm_names, column, summarise, write_run
from tests.experiments.support import hydralm, read_csv

TIMED = {"train.seconds": 30.0, "match.by": "time"}


def write_timed(norm, score, lengths, took=30.0, lone=False, settings=TIMED, **summary):
    for seed, steps in enumerate(lengths):
        own = settings | {"model.norm": norm, "seed": seed}
        swept = None if lone else [f"seed={seed}", f"model.norm={norm}"]
        write_run(own, score + 0.01 * seed, swept=swept, steps=steps, step_time=took / steps, **summary)


@pytest.mark.parametrize("lone", [False, True])
def test_seeds_of_unequal_length_are_one_arm_and_unequal_tokens_are_no_fault(lone):
    write_timed("rmsnorm", 2.0, (199, 212), lone=lone)
    write_timed("layernorm", 1.9, (300, 323), took=30.5, lone=lone)
    shown, warnings = summarise()
    assert column(shown["arms"], "arm") == ["model.norm=rmsnorm", "model.norm=layernorm"]
    assert (column(shown["arms"], "seeds"), column(shown["arms"], "seconds")) == (["2"] * 2, ["30.0", "30.5"])
    assert (warnings, column(shown["differences"], "verdict")) == ("", ["better"])
    assert {"setting": "train.steps", "model.norm=rmsnorm": "199; 212"}.items() < shown["settings"][1].items()


def test_lone_runs_keep_a_warm_up_that_the_user_chose():
    for warmup in (5, 50):
        write_timed("rmsnorm", 2.0, (100, 110), lone=True, settings=TIMED | {"optim.warmup_steps": warmup})
    assert arm_names() == ["optim.warmup_steps=5", "optim.warmup_steps=50"]


def test_unequal_measured_times_are_flagged():
    write_timed("rmsnorm", 2.0, (20, 21))
    write_timed("layernorm", 1.9, (30, 31), took=33.0)
    shown, warnings = summarise()
    assert warnings == (
        "The measured times differ by up to 10%: 30 s for model.norm=rmsnorm; 33 s for model.norm=layernorm."
    )
    assert column(shown["differences"], "verdict") == ["better, with unequal measured times"]


def test_unequal_time_budgets_are_flagged():
    write_timed("rmsnorm", 2.0, (20,))
    write_timed("layernorm", 1.9, (40,), took=60.0, settings=TIMED | {"train.seconds": 60.0})
    assert summarise()[1].startswith("Unequal time budgets: 30 s for")


def test_a_curve_ends_at_the_mean_score_and_counts_every_ranks_seconds():
    write_timed("rmsnorm", 2.0, (200, 215), ranks=2)  # validated four times, and five
    (arm,) = compare(read_runs(SWEEP)).arms
    x, seeds = curve(arm, "val_bits_per_byte", seconds)
    assert x == pytest.approx([15, 30, 45, 60, 60], rel=0.02)
    assert (x[-1], *seeds[:, -1]) == pytest.approx((60, 2.0, 2.01))


def test_the_page_says_equal_time_and_the_curves_come_as_csv(capsys):
    write_timed("rmsnorm", 2.0, (60, 75))
    assert hydralm("report", SWEEP, "--log", "xy", "--name", "model.norm=rmsnorm", "=RMS") == 0
    said, out = "compared at equal time: 30 s", SWEEP / "report"
    assert said in capsys.readouterr().err and said in (out / "report.html").read_text(encoding="utf-8")
    plot = (out / "validation_by_time.svg").read_text(encoding="utf-8")
    assert "GPU seconds of training steps" in plot and "bits per byte" in plot
    rows = read_csv(out / "curves.csv")
    assert len(rows) == 135 and {row["arm"] for row in rows} == {"'=RMS"}
    validated = [row for row in rows if row["val_bits_per_byte"]]
    assert [(row["seed"], row["step"]) for row in validated] == [
        ("0", "50"),
        ("0", "60"),
        ("1", "50"),
        ("1", "75"),
    ]
    assert [float(row["device_seconds"]) for row in validated] == pytest.approx([25, 30, 20, 30])
    assert float(rows[-1]["val_bits_per_byte"]) == 2.01
