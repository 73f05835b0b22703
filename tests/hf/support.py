"""One run and its export, which the tests of transformers and of the harness share."""

import functools

import datasets
import huggingface_hub.constants
import pytest

from hydralm.cli import main

# Every kind of decoding state: Mamba-3's, M2RNN's, a whole and a windowed cache, and the n-grams' history.
EVERY_STATE = (
    "model.pattern=MERW*",
    "+model.mixers.W={type:attention,window:4}",
    "model.embedding={ngram_orders:[3],ngram_rows:97,ngram_width:8}",
)


@functools.cache
def trained_run(runs):
    runs.train(runs.home / "every_state", "train.steps=20", *EVERY_STATE)
    return runs.home / "every_state"


@functools.cache
def exported(run):
    folder = run.with_name(f"{run.name}_hf")
    main(["export", str(run), str(folder), "--format", "hf"])
    return folder


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
