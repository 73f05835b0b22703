"""Whole training runs for tests: tiny, on a corpus of their own, in this process or in a forked one."""

import json
import multiprocessing
import random
from dataclasses import dataclass
from pathlib import Path

import torch

from hydralm.config.overrides import load_config, overridden_keys
from hydralm.experiments.worker import JobSpec
from hydralm.runs.checkpoint import latest_checkpoint
from hydralm.runs.folder import RunFolder

# Children are forked from a server that has done the slow imports once.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    [__name__, "hydralm.experiments.sweep", "hydralm.training.launch", "torch._dynamo"]
)

WORDS = "the a cat dog bird sees hears chases small old red runs sleeps and then near river hill".split()  # noqa: SIM905


def write_corpus(path, seed=0, documents=200):
    """Short documents whose next word depends on the one before, so that a model has something to learn."""
    generator = random.Random(seed)
    with path.open("w") as file:
        for _ in range(documents):
            index, words = generator.randrange(len(WORDS)), []
            for _ in range(generator.randrange(3, 30)):
                index = (5 * index + generator.choice([1, 1, 1, 4])) % len(WORDS)
                words.append(WORDS[index])
            file.write(json.dumps({"text": " ".join(words) + "."}) + "\n")
    return path


@dataclass(frozen=True)
class Runs:
    """Makes the overrides of small runs that share one corpus and one token cache."""

    home: Path

    def __post_init__(self):
        write_corpus(self.home / "corpus.jsonl")

    def arguments(self, run_dir, *overrides):
        defaults = {
            "model": "hydra_tiny",
            "data": "files",
            "data.path": self.home / "corpus.jsonl",
            "data.cache_dir": self.home / "cache",
            "data.validation_fraction": 0.05,
            "device": "cpu",
            "logger": "none",
            "eval.sample": "false",
            "train.steps": 6,
            "train.seq_len": 16,
            "train.batch_size": 4,
            "run_dir": run_dir,
        }
        typed = overridden_keys(overrides)
        kept = [f"{key}={value}" for key, value in defaults.items() if key not in typed and value is not None]
        return [*kept, *overrides]

    def train(self, run_dir, *overrides):
        arguments = self.arguments(run_dir, *overrides)
        return JobSpec(load_config(arguments), overridden_keys(arguments)).train()


def column(run_dir, key):
    return [record[key] for record in RunFolder(run_dir).read_metrics()]


def saved_tensors(run_dir, prefix=""):
    return latest_checkpoint(RunFolder(run_dir).checkpoints).read(prefix)


def assert_same_run(run_dir, expected_dir):
    """Each step once, with the same losses and the same last checkpoint, bit for bit."""
    for key in ("step", "loss", "grad_norm", "lr"):
        assert column(run_dir, key) == column(expected_dir, key), key
    torch.testing.assert_close(saved_tensors(run_dir), saved_tensors(expected_dir), rtol=0, atol=0)
