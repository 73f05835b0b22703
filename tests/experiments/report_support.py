"""Run folders as the report finds them, and what it makes of them."""

import json
import math
from dataclasses import asdict
from pathlib import Path

import torch
import yaml

from hydralm.common.files import to_json
from hydralm.config.defaults import with_defaults
from hydralm.config.overrides import flatten
from hydralm.config.schema import RunConfig, with_changes
from hydralm.experiments.jobs import Job
from hydralm.experiments.report.caveats import caveats
from hydralm.experiments.report.comparison import compare
from hydralm.experiments.report.runs import read_runs
from hydralm.experiments.report.tables import tables
from hydralm.training.summary import results_of
from tests.experiments.support import write_job

SWEEP = Path("sweep")


def write_arm(settings, *by_seed, **summary):
    return [write_job(SWEEP, settings | {"seed": n}, score, **summary) for n, score in enumerate(by_seed)]


def write_run(settings, score, *, swept=None, steps=None, step_time=0.5, **summary):
    """A run whose defaults follow from `settings` as in training. It is a lone run unless `swept` lists
    its overrides. `steps` stands for the length that `train.seconds` or `.tokens_per_parameter` came to."""
    asked = with_changes(RunConfig(), {"train.seq_len": 64, "train.batch_size": 4} | settings)
    length = {"train.steps": steps, "train.seconds": None, "train.tokens_per_parameter": None}
    config = with_defaults(with_changes(asked, length if steps else {}), torch.device("cpu"))
    number = len(list(SWEEP.glob("*")))
    job = Job(SWEEP / f"run-{number:02}")
    job.path.mkdir(parents=True)
    if swept is not None:
        job.describe(number, swept, flatten(asked))
    record = {"format_version": 1, "version": "0", "corpus": "c0ffee", "seconds": asked.train.seconds}
    (job.path / "run.json").write_text(to_json(record))
    (job.path / "config.yaml").write_text(yaml.safe_dump(asdict(config)))
    size, last, lines = config.train.batch_size * config.train.seq_len, config.train.steps, []
    for step in range(1, last + 1):
        bits = score - 0.2 * math.log(step / last)
        line = {"step": step, "tokens": step * size, "loss": 2 * bits, "step_time": step_time}
        line["tokens_per_s"] = size / step_time
        if step % config.eval.every == 0 or step == last:
            line |= {"val_loss": 2 * bits, "val_bits_per_byte": bits}
        lines.append(to_json(line))
    job.metrics.write_text("".join(lines))
    job.write_summary({"status": "finished", "device": "NVIDIA H100"} | results_of(job) | summary)
    return job


def edit_description(job, **settings):
    description = job.read_description()
    description["settings"] |= settings
    (job.path / "job.json").write_text(json.dumps(description))


def summarise(*baseline, names=()):
    """The tables by name, with their cells as the page shows them, and the caveats as one text."""
    comparison = compare(read_runs(SWEEP), baseline, names)
    shown = {
        t.name: [{c: str(row[c] or "") for c in t.columns} for row in t.rows] for t in tables(comparison)
    }
    return shown, "\n".join(caveats(comparison))


def column(rows, name):
    return [row[name] for row in rows if row.get("measure") != "tokens/s"]


def arm_names(names=()):
    return [arm.name for arm in compare(read_runs(SWEEP), names=names).arms]
