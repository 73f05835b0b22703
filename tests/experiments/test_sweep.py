import json
import math
import os
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from hydra import compose, initialize_config_module

from hydralm import conf
from hydralm.config.overrides import CONFIG_PACKAGE, flatten, from_hydra, parse_overrides
from hydralm.experiments.jobs import jobs_in
from hydralm.training.trainer import Trainer
from tests.experiments.support import TINY_TASK, hydralm, read_csv, statuses

SWEEP = Path("sweep")
CONF = Path(conf.__file__).parent
EXPERIMENTS = {
    "compile": 6,
    "expert_precision": 2,
    "kernels": 7,
    "mamba_rank": 3,
    "mixers": 4,
    "optimizer": 10,
    "race": 2,
    "recall": 9,
    "scaling": 16,
    "state_tracking": 12,
    "streams": 3,
    "vs_transformer": 4,
}


def sweep(*overrides):
    return hydralm("train", "-m", *TINY_TASK, f"run_dir={SWEEP}", *overrides)


def test_every_shipped_experiment_is_listed_here():
    assert {file.stem for file in CONF.glob("experiment/*.yaml")} == set(EXPERIMENTS)


@pytest.mark.parametrize(("experiment", "arms"), EXPERIMENTS.items())
def test_an_experiment_pins_its_budget_and_sweeps_real_settings(experiment, arms):
    with initialize_config_module(CONFIG_PACKAGE, version_base="1.3"):
        sweeper = compose("config", [f"experiment={experiment}"], return_hydra_config=True).hydra.sweeper
        axes = [
            [f"{axis.key_or_group}={value}" for value in axis.sweep_string_iterator()]
            for axis in parse_overrides(f"{key}={values}" for key, values in sweeper.params.items())
        ]
        assert axes[0] == ["seed=0", "seed=1", "seed=2"]
        assert math.prod(map(len, axes[1:])) == arms
        last_arm = [f"experiment={experiment}", *(axis[-1] for axis in axes)]
        config = from_hydra(compose("config", last_arm), last_arm)
    assert config.train.seq_len and config.train.lengths and config.eval.tokens
    # The race and the ladder are of the recipe, whose rules choose the batch.
    assert config.train.batch_size or experiment in ("race", "scaling")


def test_an_experiment_runs_every_arm_at_one_seed_before_the_next(ordered):
    assert hydralm("train", "experiment=expert_precision") == 0
    assert [(order.config.seed, order.config.model.moe.weights) for order in ordered] == [
        (seed, weights) for seed in (0, 1, 2) for weights in ("bf16", "mxfp4")
    ]
    assert len(jobs_in(Path("runs/expert_precision"))) == 6


def test_only_jobs_with_new_settings_run_again(ordered):
    sweep("seed=0", "optim.lr=1e-3")
    sweep("optim.lr=0.001", "seed=1,0", "logger.project=elsewhere")
    sweep("seed=0", "optim.lr=2e-3")
    assert [(o.config.seed, o.config.optim.lr) for o in ordered] == [
        (0, 1e-3),
        (1, 1e-3),
        (0, 2e-3),
    ]
    assert len({order.config.run_dir for order in ordered}) == 3


def test_the_same_command_finds_its_folder_and_another_gets_its_own(ordered):
    for overrides in (["seed=0"], ["seed=1"], ["seed=0", "model.norm=layernorm"]):
        hydralm("train", "-m", *TINY_TASK, *overrides)
    first, more_seeds, other = (Path(order.config.run_dir).parent for order in ordered)
    assert first == more_seeds != other
    assert ordered[0].config.logger.group == first.name


def test_taking_turns_starts_neither_another_sweep_nor_another_job(ordered):
    for overrides in (["seed=0"], ["seed=0,1", "train.take_turns=true"]):
        hydralm("train", "-m", *TINY_TASK, *overrides)
    assert [order.config.seed for order in ordered] == [0, 1]
    assert len({Path(order.config.run_dir).parent for order in ordered}) == 1


def test_a_job_that_another_process_holds_is_left_to_it(ordered, capsys):
    sweep("seed=0")
    (job,) = jobs_in(SWEEP)
    job.summary.unlink()
    with FileLock(job.path / ".job.lock"):
        assert sweep("seed=0,1") == 0
    assert [order.config.seed for order in ordered] == [0, 1]
    assert "another process is running it" in capsys.readouterr().err


def test_a_bad_arm_is_recorded_and_does_not_count_against_later_launches(ordered, capsys):
    assert sweep("model.mamba.rank=3,two,1") == 1
    assert statuses(SWEEP) == {"rank-3": "failed", "rank-two": "failed", "rank-1": "finished"}
    assert "model.mamba.rank=3 must be one of" in capsys.readouterr().err.split("1 finished")[-1]
    assert sweep("model.mamba.rank=1") == 0


def test_a_job_that_ran_out_of_memory_resumes_to_the_losses_of_an_unbroken_one(trained, monkeypatch):
    step = Trainer.step

    def fail_once(trainer, batch):
        if len(trained) == 1 and trainer.steps_done == 2:
            raise torch.OutOfMemoryError
        return step(trainer, batch)

    monkeypatch.setattr(Trainer, "step", fail_once)
    overrides = ["checkpoint.keep=1,2", "train.steps=4", "checkpoint.every=2", "model.pattern=R-"]
    assert sweep(*overrides) == 1
    assert statuses(SWEEP) == {"keep-1": "failed", "keep-2": "finished"}
    broken, whole = jobs_in(SWEEP)
    assert "Out of GPU memory" in broken.read_summary()["error"]
    before = broken.read_metrics()

    assert sweep(*overrides) == 0
    assert len(trained) == 3
    assert broken.read_metrics()[:2] == before  # timings included, so these steps did not run again
    assert [step["loss"] for step in broken.read_metrics()] == [step["loss"] for step in whole.read_metrics()]


def test_matched_arms_see_the_same_batches_and_report_by_what_was_swept(trained, monkeypatch):
    step, seen = Trainer.step, {}

    def watch(trainer, batch):
        seen.setdefault(trained[-1].config.seed, []).append(batch.tokens.tolist())
        return step(trainer, batch)

    monkeypatch.setattr(Trainer, "step", watch)
    assert sweep("model.pattern=*-,M-", "seed=0,1", "match.by=active_parameters") == 0
    assert all(batches[:2] == batches[2:] for batches in seen.values())
    assert seen[0] != seen[1]

    assert hydralm("report", SWEEP) == 0
    attention, mamba = read_csv(SWEEP / "report/cost.csv")
    assert (attention["arm"], mamba["arm"]) == ("model.pattern=*-", "model.pattern=M-")
    assert mamba["ops on torch"] == "loss, mamba3, mhc, mlp"
    assert int(attention["active parameters"]) == pytest.approx(int(mamba["active parameters"]), rel=0.02)
    assert "model.mlp.width" in {row["setting"] for row in read_csv(SWEEP / "report/settings.csv")}
    assert len(read_csv(SWEEP / "report/accuracy.csv")) == 8


def test_narrowing_an_experiment_to_one_arm_keeps_what_it_is_matched_to(ordered):
    hydralm(
        "train", "-m", "experiment=recall", "seed=0", "model.pattern=R-R-", "optim.lr=0.01", "model.width=64"
    )
    (order,) = ordered
    assert flatten(order.reference.model) == flatten(order.config.model) | {"pattern": "M-M-"}


def test_a_job_that_submitit_runs_is_recorded_and_counted(monkeypatch):
    pytest.importorskip("submitit")
    monkeypatch.setenv("PYTHONPATH", str(CONF.parents[1]), prepend=os.pathsep)
    overrides = ["model.mamba.rank=3"]  # a job that ends at once, since its process is slow enough to start
    SWEEP.mkdir()
    (SWEEP / "notes.txt").touch()  # in a used folder, which may hold a stored model, only the job checks it
    assert sweep("hydra/launcher=submitit_local", *overrides) == 1
    (job,) = jobs_in(SWEEP)
    assert "model.mamba.rank=3" in json.loads(job.summary.read_text())["error"]
