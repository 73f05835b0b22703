"""Sweeps without their cost: run folders with chosen results, and jobs that train in this process."""

import contextlib
import csv
import struct
from dataclasses import asdict

import yaml
from wandb.proto.wandb_internal_pb2 import Record

from hydralm import cli
from hydralm.common.files import to_json
from hydralm.config.overrides import flatten
from hydralm.config.schema import RunConfig
from hydralm.experiments.jobs import Job
from hydralm.experiments.matching import with_changes

TINY_TASK = ["model=hydra_tiny", "data=parity", "train.seq_len=8", "train.batch_size=2", "train.steps=2"]
TINY_TASK += ["eval.tokens=64", "logger=none", "device=cpu"]
PINNED = {"train.seq_len": 64, "train.batch_size": 4, "train.steps": 5, "eval.tokens": 4096, "optim.lr": 1e-3}


def hydralm(*arguments):
    """Run a command, and return its exit status."""
    try:
        cli.main([str(argument) for argument in arguments])
    except SystemExit as exit:
        return exit.code
    return 0


def run_here(job, order, group):
    """Stands in for `run_apart`, whose new process takes seconds to import PyTorch."""
    with contextlib.suppress(SystemExit), cli.exit_on_user_error():
        order.train()
    job.record_end("failed")


def statuses(sweep):
    """By the jobs' labels."""
    return {
        p.parent.name.rpartition("_")[0]: Job(p.parent).read_summary()["status"]
        for p in sweep.glob("*/job.json")
    }


def write_job(sweep, settings, score, **summary):
    """A job that ended with `score` bits per byte, or that failed before it began if that is None."""
    config = with_changes(RunConfig(), PINNED | settings)
    number = len(list(sweep.glob("*/job.json")))
    job = Job(sweep / f"job-{number}")
    job.path.mkdir(parents=True)
    job.describe(number, [], flatten(config))
    if score is None:
        job.record_end("failed", summary.get("error", "Out of GPU memory."))
        return job
    record = {"format_version": 1, "version": "0", "corpus": summary.pop("corpus", "c0ffee")}
    (job.path / "run.json").write_text(to_json(record))
    (job.path / "config.yaml").write_text(yaml.safe_dump(asdict(config)))
    size = config.train.batch_size * config.train.seq_len
    steps = [
        {"step": step, "tokens": step * size, "step_time": 0.5, "loss": 2 * score + 3 / step}
        for step in range(1, config.train.steps + 1)
    ]
    steps[-1]["val_loss"] = 2 * score
    job.metrics.write_text("".join(map(to_json, steps)))
    results = {"status": "finished", "val_bits_per_byte": score, "tokens_per_s": 2.0 * size, "device": "CPU"}
    job.write_summary(steps[-1] | results | {"parameters": 2000, "active_parameters": 1000} | summary)
    return job


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_wandb(folder):
    """The records of a run's offline log: 32 KiB blocks of fragments, each behind a 7-byte header."""
    (path,) = folder.glob("wandb/offline-run-*/*.wandb")
    data, position, records, pieces = path.read_bytes(), 7, [], b""
    while position + 7 <= len(data):
        if (left := -position % 32768) < 7 and left:
            position += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        pieces += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # a whole record, or its last fragment
            records.append(Record.FromString(pieces))
            pieces = b""
    return records
