"""A user's files, stored settings, damaged runs, and runs that end badly."""

import errno
import gc
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import yaml

from hydralm import UserError
from hydralm.cli import main
from hydralm.common import leases
from hydralm.experiments import sweep
from hydralm.experiments.jobs import Job
from hydralm.parallel.world import World
from hydralm.runs import checkpoint as checkpoints
from hydralm.runs.folder import LEASE, RunFolder
from hydralm.runs.source import open_source
from tests.support.runs import assert_same_run, column, write_corpus

SETTINGS = ("model.pattern=-", "checkpoint.every=3", "checkpoint.before_decay=false")


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home-cache"))
    monkeypatch.setattr("sys.argv", ["hydralm"])  # `hydralm train` replaces it


@pytest.fixture(scope="module")
def original(runs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    runs.train(folder, *SETTINGS)
    return folder


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


@pytest.fixture
def hydralm(capsys):
    """Runs a command, and returns its exit status and its messages."""

    def command(*arguments):
        capsys.readouterr()
        try:
            main(list(map(str, arguments)))
        except SystemExit as stopped:
            return stopped.code, capsys.readouterr().err
        return 0, capsys.readouterr().err

    return command


@pytest.fixture
def jobs_end_as(monkeypatch):
    """A sweep's jobs end with this status, without training. Returns the list of those that were started."""

    def patch(status):
        started = []
        monkeypatch.setattr(
            sweep, "run_apart", lambda job, spec, _: started.append(spec) or job.record_end(status)
        )
        return started

    return patch


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def edit(path, section, /, **changes):
    library = yaml.safe_dump if path.suffix == ".yaml" else json.dumps
    stored = (yaml.safe_load if path.suffix == ".yaml" else json.loads)(path.read_text())
    (stored[section] if section else stored).update(changes)
    path.write_text(library(stored))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("run.json", '{"name": "mine"}'),
        ("run.json", '{"format_version": 1}'),
        ("run.json", "[]"),
        *((name, "mine") for name in ("vocabulary.json", "tokenizer.json", "metrics.jsonl", "summary.json")),
        ("trace.json", "mine"),
    ],
)
def test_a_users_file_stops_a_launch_before_it_writes(runs, tmp_path, name, text):
    (folder := tmp_path / "mine").mkdir()
    (folder / name).write_text(text)
    with pytest.raises(UserError, match=name):
        runs.train(folder, *SETTINGS, "profile=true")
    assert contents(folder) == {folder / name: text.encode()}


def test_a_users_tokenizer_stops_a_restart_before_it_writes(runs, run):
    shutil.rmtree(run / "checkpoints")
    (run / "summary.json").unlink()
    (run / "vocabulary.json").write_text("mine")
    before = contents(run)
    with pytest.raises(UserError, match=r"vocabulary\.json"):
        runs.train(run, *SETTINGS, "seed=1")
    assert contents(run) == before


def test_other_files_stay_beside_a_run(runs, tmp_path):
    for name in (".lock", "trace.json"):
        (tmp_path / name).write_text("mine")
    runs.train(tmp_path, *SETTINGS)
    assert (tmp_path / ".lock").read_text() == (tmp_path / "trace.json").read_text() == "mine"


def test_a_sweep_keeps_another_programs_multirun_file(hydralm, jobs_end_as):
    started = jobs_end_as("finished")
    Path("multirun.yaml").write_text("mine")
    status, message = hydralm("train", "-m", "run_dir=.", "seed=0,1")
    assert status == 1 and "multirun.yaml" in message
    assert Path("multirun.yaml").read_text() == "mine" and not started


def test_a_stored_interpolation_stays_text(hydralm, runs, run, monkeypatch):
    monkeypatch.setenv("PRIVATE", "not-for-export")
    name = "${oc.env:PRIVATE}"
    edit(run / "config.yaml", "model", name=name)
    hydralm("export", run, "first")
    hydralm("export", "first", "second")
    runs.train("tuned", "init_from=second", "model.pattern=-", "train.steps=1")
    runs.train(run, *SETTINGS, "train.steps=7")
    assert {open_source(path).config.name for path in ("second", "tuned", run)} == {name}


def test_a_sweep_of_an_earlier_release_keeps_its_stored_text_and_chooses_no_path(hydralm, jobs_end_as):
    started, command = jobs_end_as("interrupted"), ("train", "-m", "run_dir=sweep", "seed=0")
    hydralm(*command)
    (folder,) = (file.parent for file in Path("sweep").glob("*/job.json"))
    folder = folder.rename("sweep/under-other-presets")
    edit(folder / "job.json", None, version="0")
    stored = {"model.name": "${oc.env:HOME} ${", "data.cache_dir": "elsewhere", "run_dir": "elsewhere"}
    edit(folder / "job.json", "settings", **stored, plugins=["nowhere"])
    hydralm(*command)
    config = started[1].config
    assert (config.model.name, config.run_dir) == (stored["model.name"], str(folder.absolute()))
    assert (config.data.cache_dir, config.plugins) == (None, [])


@pytest.mark.parametrize("name", ["x/../../../y", "é" * 300])
def test_a_stored_name_cannot_lead_out_of_the_runs_folder(runs, run, tmp_path, name):
    edit(run / "config.yaml", "model", name=name)
    runs.train(None, f"init_from={run}", "model.pattern=-", "train.steps=1")
    (made,) = Path("runs").iterdir()
    assert RunFolder(made).read_config().model.name == name
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run", "runs"]


def test_a_stored_cache_folder_is_never_written_to(hydralm, runs, run, tmp_path):
    edit(run / "config.yaml", "data", cache_dir="stored")
    assert hydralm("eval", run, "device=cpu")[0] == 0 and (tmp_path / "home-cache/hydralm").is_dir()
    assert hydralm("eval", run, "device=cpu", "data.cache_dir=typed")[0] == 0 and Path("typed").is_dir()
    assert hydralm("train", f"run_dir={run}", "logger=none", "device=cpu", "eval.sample=false")[0] == 0
    assert not Path("stored").exists()


def test_a_stored_wandb_id_cannot_be_a_path(runs, run):
    edit(run / "run.json", None, wandb_id="x/../../y")
    with pytest.raises(UserError, match=r"run\.json is damaged"):
        runs.train(run, *SETTINGS)


def test_eval_refuses_a_corpus_that_is_not_the_runs(hydralm, runs, run):
    edit(run / "config.yaml", "data", path="train.jsonl")
    shutil.copy(runs.home / "corpus.jsonl", "train.jsonl")
    assert hydralm("eval", run, "device=cpu")[0] == 0
    status, message = hydralm("eval", run, "device=cpu", "data.validation_fraction=0.1")
    assert status == 0 and "not the text that" in message

    write_corpus(Path("train.jsonl"), seed=1)
    status, message = hydralm("eval", run, "device=cpu")
    assert status == 1 and "train.jsonl is not the corpus" in message
    advice = message.rpartition("name it: ")[2].strip().removesuffix(".").split()
    assert hydralm("eval", run, "device=cpu", *advice)[0] == 0


def test_a_run_that_ends_worse_than_untrained_has_diverged(hydralm, runs, original):
    status, message = hydralm("train", *runs.arguments("wild", *SETTINGS, "optim.lr=30", "optim=adamw"))
    assert status == 1 and "diverged at step 6" in message and "above an untrained model's" in message
    assert Job("wild").read_summary()["status"] == "diverged"
    assert Job(original).read_summary()["status"] == "finished"


def test_a_sweep_names_a_diverged_job_and_does_not_run_it_again(hydralm, jobs_end_as):
    started = jobs_end_as("diverged")
    first, second = (hydralm("train", "-m", "run_dir=sweep", "optim.lr=1") for _ in range(2))
    assert first[0] == second[0] == 0 and len(started) == 1
    assert "1 diverged" in first[1] and "it has diverged with these settings" in second[1]


@pytest.mark.parametrize("damage", [b"\0" * 8, b"\xff\xfe"])
def test_a_damaged_line_of_the_metrics_does_not_block_resuming(runs, run, original, capsys, damage):
    shutil.rmtree(run / "checkpoints/step-00000006")
    with (run / "metrics.jsonl").open("r+b") as file:
        file.seek(20)
        file.write(damage)
    assert runs.train(run, *SETTINGS)["status"] == "finished"
    assert "dropping 1 damaged line" in capsys.readouterr().err
    assert column(run, "loss") == column(original, "loss")[1:]


@pytest.mark.parametrize("name", ["config.yaml", "run.json"])
@pytest.mark.parametrize("text", ["", "\0\0\0", "{}", "[1]", '{"model": {}}'])
def test_a_damaged_record_is_named(hydralm, runs, run, name, text):
    (run / name).write_text(text)
    for command in (("eval", run), ("train", *runs.arguments(run, *SETTINGS))):
        status, message = hydralm(*command)
        assert status == 1 and f"{name} is damaged" in message


def save_again(run, step):
    writer = checkpoints.CheckpointWriter(run / "checkpoints", 1, World(torch.device("cpu")))
    writer.save(step, {"model.later": torch.ones(1)})
    writer.close()
    return [checkpoint.step for checkpoint in checkpoints.list_checkpoints(run / "checkpoints")]


def test_a_checkpoint_is_not_pruned_while_it_is_open(run, original):
    source = open_source(run)
    assert save_again(run, 9) == [9, 6]
    torch.testing.assert_close(source.read_weights(), open_source(original).read_weights())
    del source
    gc.collect()
    assert save_again(run, 12) == [12]


def test_a_checkpoint_that_is_pruned_as_it_is_opened_gives_way_to_the_newer(run, monkeypatch, capsys):
    def too_late(checkpoint, holding):
        if checkpoint.step == 6:
            save_again(run, 9)

    monkeypatch.setattr(checkpoints.Checkpoint, "hold", too_late)
    assert open_source(run).checkpoint.step == 9
    assert "damaged" not in capsys.readouterr().err


@pytest.fixture
def no_locks(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr("fcntl.flock", refuse)
    monkeypatch.setattr("fcntl.lockf", refuse)


def test_without_locks_a_run_warns_and_trains(runs, original, no_locks, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    runs.train("run", *SETTINGS, "train.take_turns=true", "checkpoint.keep=1")
    assert capsys.readouterr().err.count("has no file locks") == 1
    assert_same_run("run", original)
    assert len(list(Path("run/checkpoints").iterdir())) == 1


@pytest.fixture
def another_node(monkeypatch):
    """Call it to move there. Locks of one process never meet, just as the local ones of two nodes."""
    monkeypatch.setattr(leases, "RENEW_SECONDS", 0.05)
    return lambda: monkeypatch.setattr(leases, "node_name", lambda: "another node")


def test_where_locks_are_local_a_second_node_is_refused_and_deletes_nothing(
    runs, run, another_node, monkeypatch
):
    monkeypatch.setattr(leases, "MISSED_RENEWALS", 2000)
    (draft := run / "checkpoints/.step-00000009").mkdir()
    with RunFolder(run).locked():
        another_node()
        with pytest.raises(UserError, match="Another process"):
            runs.train(run, *SETTINGS, "train.steps=9")
        assert draft.exists() and (run / LEASE).exists()
    assert not (run / LEASE).exists()


@pytest.mark.parametrize("moved", [False, True])
def test_a_killed_job_leaves_its_folder_free_and_only_another_node_waits(run, another_node, capsys, moved):
    with RunFolder(run).locked():
        left = (run / LEASE).read_bytes()
    (run / LEASE).write_bytes(left)
    if moved:
        another_node()
    with RunFolder(run).locked():
        assert ("Waiting up to" in capsys.readouterr().err) == moved


def test_without_locks_a_sweep_runs_and_a_pruned_checkpoint_is_named(hydralm, jobs_end_as, run, no_locks):
    started = jobs_end_as("finished")
    assert hydralm("train", "-m", "run_dir=sweep", "seed=0,1")[0] == 0 and len(started) == 2
    source = open_source(run)
    save_again(run, 9)
    with pytest.raises(UserError, match="deleted while it was being read"):
        source.read_weights()


def test_a_model_that_cannot_fit_is_refused_before_anything_is_written(runs):
    with pytest.raises(UserError, match="parameters need at least"):
        runs.train("run", "model.pattern=-", "model.mlp.width=1e12")
    assert not Path("run").exists()


@pytest.mark.parametrize("sweeping", [(), ("-m",)])
@pytest.mark.parametrize(("rank", "cause"), [("1", "no MASTER_ADDR or MASTER_PORT"), ("x", "name no rank")])
def test_half_of_torchruns_variables_get_a_message(hydralm, runs, monkeypatch, sweeping, rank, cause):
    monkeypatch.setenv("RANK", rank)
    monkeypatch.setenv("WORLD_SIZE", "2")
    status, message = hydralm("train", *sweeping, *runs.arguments("run"))
    assert status == 1 and cause in message and not Path("run").exists()


@pytest.mark.parametrize("variables", [{"RANK": "3"}, {"RANK": "0", "WORLD_SIZE": "1"}])
def test_a_rank_without_others_is_one_process(hydralm, runs, monkeypatch, jobs_end_as, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert runs.train("run", *SETTINGS, "train.steps=1")["ranks"] == 1
    jobs_end_as("finished")
    assert "1 finished" in hydralm("train", "-m", "run_dir=sweep", "seed=0")[1]


def test_control_characters_in_a_name_do_not_reach_the_terminal(hydralm, runs, run):
    edit(run / "config.yaml", "model", name="a\x1b[2J\x9b\rb")
    status, message = hydralm("train", *runs.arguments("tuned", f"init_from={run}", *SETTINGS))
    assert status == 0 and r"a\x1b[2J\x9b\rb" in message and not {"\x1b", "\x9b", "\r"} & set(message)
