import json

import pytest

from hydralm import cli
from hydralm.config.sweeps import load_run_or_sweep
from hydralm.experiments.pricing import describe_sweep, price_sweep

TINY = ["model=hydra_tiny", "model.pattern=-", "model.streams.kind=none", "train.seq_len=64", "--json"]


def test_a_sweep_costs_the_sum_of_its_jobs_plans(capsys):
    cli.main(["plan", *TINY, "train.steps=100"])
    one = json.loads(capsys.readouterr().out)
    cli.main(["plan", "-m", *TINY, "seed=0,1,2", "train.steps=100,-1"])
    sweep = json.loads(capsys.readouterr().out)
    sound, refused = sweep["arms"]
    assert (sound["overrides"], sound["jobs"], sound["plan"]) == (["train.steps=100"], 3, one)
    assert refused["error"] == "train.steps=-1 must be greater than 0."
    assert sweep["seconds"] == pytest.approx(3 * 100 * one["batch_size"] * 64 / one["tokens_per_s"])
    assert "refused   train.steps=-1: train.steps=-1 must" in describe_sweep(sweep)


def test_an_experiment_is_priced_with_the_users_lists_and_its_budget_in_seconds():
    arms = load_run_or_sweep(["experiment=race", "seed=0,1", "optim.lr=0.1,0.2"], None, multirun=False)
    traced = []

    def estimate(config):
        traced.append(config.model.name)
        return {"steps": 7, "batch_size": 1, "seq_len": 1, "tokens_per_s": 1e3, "layout": {"ranks": 4}}

    sweep = price_sweep(arms, estimate)
    assert traced == ["hydra_small", "transformer_small"]
    seconds = 8 * arms[0].config.train.seconds
    assert (sweep["jobs"], sweep["seconds"], sweep["gpu_hours"]) == (8, seconds, 4 * seconds / 3600)


def test_arms_are_priced_at_their_matched_sizes():
    overrides = [*TINY[:-1], "match.by=active_parameters", "model.mlp.activation=swiglu,relu2"]

    def estimate(config):
        shape = {"steps": 1, "batch_size": 1, "seq_len": 1, "tokens_per_s": 1, "layout": {"ranks": 1}}
        return shape | {"width": config.model.mlp.width}

    sweep = price_sweep(load_run_or_sweep(overrides, None, multirun=True), estimate)
    three_matrices, two_matrices = (arm["plan"]["width"] for arm in sweep["arms"])
    assert 3 * three_matrices == pytest.approx(2 * two_matrices, rel=0.1)
