"""Scaling laws, on synthetic runs that follow a known one."""

import numpy as np
import pytest
from scipy import stats

from hydralm.experiments.report.power_law import PowerLaw
from tests.experiments.report_support import SWEEP, arm_names, column, summarise, write_run
from tests.experiments.support import hydralm, read_csv

FLOOR, SCALE, EXPONENT = 0.8, 30.0, 0.15
STEPS, TOKENS = 5, 5 * 256


def law(flops, floor=FLOOR):
    return floor + SCALE * flops**-EXPONENT


def write_ladder(family, depths, efficiency=1.0, pace=1e9, floor=FLOOR, budget=10, penalty=0.0, lone=False):
    """A family that does as well as the law does with `efficiency` times its FLOPs, at `pace` FLOP/s."""
    for depth in depths:
        flops = 1e8 * budget * 4**depth
        settings = {"model.name": f"{family}_d{depth}", "model.depth": depth, "model.width": 64 * depth}
        swept = [f"model={family}", f"model.depth={depth}", f"train.tokens_per_parameter={budget}"]
        write_run(
            settings | {"train.tokens_per_parameter": float(budget), "eval.tokens": 4096},
            law(efficiency * flops, floor) + penalty,
            swept=None if lone else swept,
            steps=STEPS,
            step_time=flops / pace / STEPS,
            flops_per_token=flops / TOKENS,
        )


def numbers(rows, name):
    return [float(row[name]) for row in rows]


def test_without_a_floor_the_fit_is_scipys_regression():
    costs, losses = [1e3, 1e4, 2e5, 1e6], [3.0, 2.6, 2.3, 2.0]
    line = stats.linregress(np.log(costs), np.log(losses))
    half = stats.t.ppf(0.975, 2) * line.stderr
    fit = PowerLaw.fit(costs, losses, floor=False)
    assert fit.exponent == pytest.approx((-line.slope, -line.slope - half, -line.slope + half))
    assert fit.scale == pytest.approx(np.exp(line.intercept))


@pytest.mark.parametrize(("points", "floor"), [(4, 0.0), (8, FLOOR)])
def test_the_intervals_hold_the_truth_95_times_in_100(points, floor):
    random, costs, hits = np.random.default_rng(0), np.geomspace(1e9, 1e13, points), []

    def measure(flops):
        return law(flops, floor) * np.exp(random.normal(0, 0.003, np.shape(flops)))

    for _ in range(200):
        slow, fast = (PowerLaw.fit(costs, measure(gain * costs), floor > 0) for gain in (1, 2))
        checks = [
            (slow.exponent, EXPONENT),
            (slow.loss_at(1e14), law(1e14, floor)),
            (slow.loss_at(4e13, of_a_new_point=True), measure(4e13)),
            (fast.saving_over(slow, law(1e12, floor)), 2),
        ]
        hits.append([estimate.low <= truth <= estimate.high for estimate, truth in checks])
    assert np.mean(hits, axis=0) == pytest.approx([0.95] * 4, abs=0.04)


def test_the_report_recovers_a_known_law_and_saving(capsys):
    write_ladder("transformer", range(1, 7))
    write_ladder("hydra", range(1, 7), efficiency=3, pace=0.5e9)
    write_ladder("hydra", [2], budget=20, penalty=0.5)  # trained for too long, so off the frontier
    assert hydralm("report", SWEEP, "--name", "model=hydra", "Hybrid") == 0
    out, printed = SWEEP / "report", capsys.readouterr().err
    assert "warning" not in printed
    assert "model=transformer needs 3 times the FLOPs of Hybrid" in printed

    laws = read_csv(out / "scaling_laws.csv")
    assert [(row["family"], row["cost in"], row["points"]) for row in laws] == [
        (family, unit, "6") for unit in ("FLOPs", "GPU seconds") for family in ("model=transformer", "Hybrid")
    ]
    assert numbers(laws, "exponent") == pytest.approx([EXPONENT] * 4, rel=1e-4)
    assert numbers(laws, "floor") == pytest.approx([FLOOR] * 4, rel=1e-4)
    assert numbers(laws, "scale")[0] == pytest.approx(SCALE, rel=1e-3)

    savings = read_csv(out / "savings.csv")
    assert numbers(savings, "saving") == pytest.approx([3] * 4 + [1.5] * 4, rel=1e-3)
    assert column(savings, "basis")[:4] == [
        "extrapolated for Hybrid",
        "interpolated",
        "interpolated",
        "extrapolated for model=transformer and Hybrid",
    ]
    assert numbers(read_csv(out / "predictions.csv"), "error") == pytest.approx([0] * 4, abs=1e-5)
    left_out = [row["arm"] for row in read_csv(out / "ladder.csv") if row["fitted in FLOPs"] == "no"]
    assert left_out == ["Hybrid model.depth=2 train.tokens_per_parameter=20"]
    assert (out / "scaling_by_flops.pdf").exists() and (out / "scaling_by_time.pdf").exists()


@pytest.mark.parametrize("lone", [False, True])
def test_the_largest_point_has_no_part_in_its_prediction(lone):
    write_ladder("hydra", [1, 2, 3], floor=0, lone=lone)
    write_ladder("hydra", [4], floor=0, penalty=-0.1, lone=lone)
    row, truth = summarise()[0]["predictions"][0], law(1e9 * 4**4, 0)
    assert (row["predicted"], row["measured"]) == (f"{truth:.4f}", f"{truth - 0.1:.4f}")
    assert row["times the largest fitted cost"] == "4"


def test_a_family_with_a_higher_floor_never_catches_up():
    write_ladder("transformer", range(1, 7))
    write_ladder("hydra", range(1, 7), floor=1.3)
    assert column(summarise()[0]["savings"], "basis")[2] == "its fit never gets this low"


def test_too_short_a_ladder_gets_no_law():
    write_ladder("transformer", [1, 2, 3])
    write_ladder("hydra", [1, 2])
    shown, warnings = summarise()
    assert "model=hydra has no scaling law in FLOPs" in warnings
    assert set(column(shown["scaling_laws"], "family")) == {"model=transformer"}
    assert "savings" not in shown and "low" not in shown["predictions"][0]


def test_two_presets_of_different_depths_are_no_ladder():
    write_ladder("transformer", [2])
    write_ladder("hydra", [3])
    assert "ladder" not in summarise()[0]


def test_the_shipped_ladder_is_labelled_by_what_it_sweeps(ordered):
    narrowed = ["seed=0", "model.depth=2,4", "train.tokens_per_parameter=4", f"run_dir={SWEEP}"]
    assert hydralm("train", "experiment=scaling", *narrowed) == 0
    assert [order.config.model.width for order in ordered] == [128, 256] * 2
    expected = [f"model={family} model.depth={n}" for family in ("transformer", "hydra") for n in (2, 4)]
    assert arm_names() == expected
