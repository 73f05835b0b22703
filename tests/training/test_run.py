"""Whole runs, and what they leave in their folders."""

import json
import math
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

from hydralm.common.errors import UserError
from hydralm.config.overrides import load_config
from hydralm.model.stack import HydraLM
from hydralm.runs.folder import RunFolder
from hydralm.training import tracking
from hydralm.training.trainer import Trainer
from tests.support.models import build
from tests.support.runs import column, saved_tensors

ROOT = Path(__file__).parents[2]


def wandb_records(run_dir):
    """A .wandb file is a LevelDB log: 32 KiB blocks of fragments, each behind a 7-byte header."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(run_dir.glob("wandb/offline-run-*/*.wandb")):
        data, position, pending = path.read_bytes(), 7, b""
        while position + 7 <= len(data):
            if -position % 32768 in range(1, 7):
                position += -position % 32768
            _, length, kind = struct.unpack_from("<IHB", data, position)
            pending += data[position + 7 : position + 7 + length]
            position += 7 + length
            if kind in (1, 4):  # a whole record, or its last fragment
                yield Record.FromString(pending)
                pending = b""


def test_the_command_trains_quietly_in_a_new_folder_and_logs_offline(runs, tmp_path):
    ours = ("WANDB", "TRITON", "NETRC")
    environment = {key: value for key, value in os.environ.items() if not key.startswith(ours)}
    arguments = runs.arguments(
        None, "logger=wandb", "logger.health_every=3", "eval.every=3", "eval.sample=true"
    )
    finished = subprocess.run(
        [sys.executable, ROOT / "train.py", *arguments],
        cwd=tmp_path,
        env=environment | {"HOME": str(tmp_path)},  # so there is no login
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert finished.returncode == 0, finished.stderr
    for expected in (
        "parameters",
        "mamba3     torch    no GPU",
        "step 6/6",
        "bits per byte",
        "sample  ",
        "wandb sync",
    ):
        assert expected in finished.stderr
    assert "warning" not in finished.stderr.lower() and "\x1b" not in finished.stderr

    (run_dir,) = (tmp_path / "runs").iterdir()
    summary = json.loads((run_dir / "summary.json").read_text())
    assert summary["status"] == "finished" and summary["compiled_graphs"] == 0
    assert summary["kernels"] == dict.fromkeys(
        ["mhc", "mamba3", "m2rnn", "attention", "experts", "mlp", "loss"], "torch"
    )
    assert 0 < summary["active_parameters"] < summary["parameters"] and "mfu" not in summary
    assert yaml.safe_load((run_dir / "config.yaml").read_text())["train"]["micro_batch_size"] == 4
    assert column(run_dir, "step") == [1, 2, 3, 4, 5, 6]

    records = list(wandb_records(run_dir))
    rows = [
        {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    ]
    assert [row["loss"] for row in rows] == column(run_dir, "loss")
    assert {"tokens", "tokens_per_s", "time/data", "moe/max_load", "streams/gain", "mxfp4/error"} <= rows[
        2
    ].keys()
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [0]


@pytest.mark.parametrize(("streams", "optim"), [("static", "adamw"), ("dynamic", "muon")])
def test_in_50_steps_it_learns_and_the_streams_come_apart(runs, tmp_path, streams, optim):
    overrides = ["train.steps=50", f"model.streams.kind={streams}", f"optim={optim}", "model.pattern=MER*"]
    summary = runs.train(tmp_path, *overrides)
    assert summary["val_loss"] < summary["unigram_entropy"] - 0.5
    assert RunFolder(tmp_path).read_metrics()[-1]["streams/similarity"] < 0.9999

    initial, trained = (
        build(RunFolder(tmp_path).read_config()).state_dict(),
        saved_tensors(tmp_path, "model."),
    )
    mixing = [name for name in trained if name.endswith(("junction.log_alpha", "junction.base"))]
    assert len(mixing) == 4
    assert all((trained[name] - initial[name].cpu()).abs().max() > 2e-3 for name in mixing)


def test_validation_scores_the_same_documents_whatever_the_seed(runs, tmp_path, monkeypatch):
    scored = {0: [], 1: []}
    loss = HydraLM.loss
    for seed, targets in scored.items():
        monkeypatch.setattr(HydraLM, "loss", lambda *args, seen=targets: seen.append(args[2]) or loss(*args))
        runs.train(tmp_path / str(seed), f"seed={seed}", "train.steps=1", "model.pattern=-")
    assert not torch.equal(scored[0][0], scored[1][0])
    assert torch.equal(torch.cat(scored[0][1:]), torch.cat(scored[1][1:]))


def test_bits_per_byte_of_a_uniform_model(runs, tmp_path):
    overrides = ["model.pattern=-", "model.vocab_size=257", "optim.lr=1e-12", "train.micro_batch_size=3"]
    summary = runs.train(tmp_path, *overrides, "model.init.head_std=0")
    assert summary["val_loss"] == pytest.approx(math.log(257), rel=1e-5)
    # A token is a byte, apart from the one that ends each document.
    assert 1 < summary["val_bits_per_byte"] / math.log2(257) < 1.03


def test_non_finite_steps_are_skipped_and_then_stop_the_run_at_the_faulty_sublayer(
    runs, tmp_path, monkeypatch
):
    step = Trainer.step

    def sabotaged(trainer, batch):
        if trainer.steps_done == 2:
            trainer.model.layers[2].mixer.module.register_forward_hook(lambda *args: args[2] * math.nan)
        return step(trainer, batch)

    monkeypatch.setattr(Trainer, "step", sabotaged)
    with pytest.raises(
        UserError, match=r"after 3 non-finite steps in a row.*output of sublayer 2 \(R, m2rnn\)"
    ):
        runs.train(tmp_path, "checkpoint.every=1", "train.max_skipped_steps=3")
    assert column(tmp_path, "skipped") == [False, False, True, True, True]
    assert column(tmp_path, "loss")[2:] == [None] * 3
    assert json.loads((tmp_path / "summary.json").read_text())["status"] == "failed"
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir())[-1] == "step-00000002"
    assert all(tensor.isfinite().all() for tensor in saved_tensors(tmp_path).values())


def test_one_bad_step_is_only_skipped_even_if_it_is_the_last(runs, tmp_path, monkeypatch):
    step = Trainer.step

    def sabotaged(trainer, batch):
        if trainer.steps_done == 5:
            trainer.model.head.weight.register_hook(lambda grad: grad * math.inf)
        return step(trainer, batch)

    monkeypatch.setattr(Trainer, "step", sabotaged)
    assert runs.train(tmp_path, "model.pattern=-")["status"] == "finished"
    assert column(tmp_path, "skipped") == [False] * 5 + [True]
    assert all(tensor.isfinite().all() for tensor in saved_tensors(tmp_path).values())


def test_a_run_that_ends_diverged_does_not_count_as_finished(runs, tmp_path):
    with pytest.raises(UserError, match="loss that is not finite"):
        runs.train(tmp_path, "model.pattern=-", "optim.lr=1e39", "optim.final_lr_fraction=1", "train.steps=1")
    assert not list(tmp_path.glob("checkpoints/*"))


def test_running_out_of_memory_says_what_to_change(runs, tmp_path, monkeypatch):
    monkeypatch.setattr(Trainer, "step", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(UserError, match=r"(?s)Out of host memory.*train.micro_batch_size=2.*train.recompute"):
        runs.train(tmp_path)


def test_a_wandb_failure_does_not_stop_training(runs, tmp_path, monkeypatch, capsys):
    class BrokenRun:
        def log(self, record):
            raise ConnectionError("gone")

    monkeypatch.setattr(tracking.Tracker, "_start", lambda tracker, *_: setattr(tracker, "_run", BrokenRun()))
    assert runs.train(tmp_path, "logger=wandb", "model.pattern=-")["status"] == "finished"
    assert capsys.readouterr().err.count("training goes on without wandb") == 1


def test_a_server_that_never_answers_leaves_an_offline_run(runs, tmp_path, monkeypatch):
    import wandb

    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.delenv("WANDB_MODE")
        monkeypatch.setattr(tracking, "CONNECT_SECONDS", 1)
        wandb.teardown()  # it reads the environment once
        try:
            runs.train(tmp_path / "run", "logger=wandb", "model.pattern=-")
        finally:
            wandb.teardown()
    assert sum(record.HasField("history") for record in wandb_records(tmp_path / "run")) == 6


def test_profiling_writes_a_trace_and_changes_no_loss(runs, tmp_path, capsys):
    runs.train(tmp_path / "profiled", "profile=true", "model.pattern=E-", "train.steps=7")
    printed = capsys.readouterr().err
    assert all(word in printed for word in ("by region", "moe", "mlp", "head", "aten::mm"))
    assert json.loads((tmp_path / "profiled/trace.json").read_text())["traceEvents"]
    runs.train(tmp_path / "plain", "model.pattern=E-", "train.steps=7")
    assert column(tmp_path / "profiled", "loss") == column(tmp_path / "plain", "loss")


def test_the_recorded_config_is_the_one_that_ran(runs, tmp_path):
    runs.train(tmp_path, "model.pattern=-", "train.steps=null", "train.tokens=100")
    recorded, asked = RunFolder(tmp_path).read_config(), load_config(["model=hydra_tiny"])
    assert (recorded.train.steps, recorded.compile.mode, recorded.model.width) == (
        2,
        "none",
        asked.model.width,
    )
