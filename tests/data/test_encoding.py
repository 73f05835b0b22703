"""Tokenising in processes, as a large corpus is on many cores."""

import multiprocessing
import os
import signal

import pytest

from hydralm.common.errors import UserError
from hydralm.data import DataConfig, encoding, prepare, tokenizing
from tests.data.support import VOCAB_SIZE, json_lines, stories, write

TEXTS = stories(60)


@pytest.mark.parametrize("max_tokens", [None, 700])
def test_processes_give_the_tokens_that_threads_give(tmp_path, monkeypatch, max_tokens):
    path = write(tmp_path / "a.jsonl", json_lines(TEXTS))

    def fingerprint(cache):
        config = DataConfig(kind="files", path=str(path), cache_dir=str(cache), max_tokens=max_tokens)
        return prepare(config, VOCAB_SIZE).fingerprint

    expected = fingerprint(tmp_path / "threads")
    for name, value in {"_CORES": 2, "_MANY_CORES": 2, "_MANY_BYTES": 1, "_BATCH_CHARACTERS": 300}.items():
        monkeypatch.setattr(tokenizing, name, value)
    monkeypatch.setattr(tokenizing, "in_threads", pytest.fail)
    others = multiprocessing.active_children()
    assert fingerprint(tmp_path / "processes") == expected
    assert multiprocessing.active_children() == others


def test_a_process_that_dies_is_reported(tmp_path, prepared):
    tokenizer = prepared(write(tmp_path / "a.jsonl", json_lines(TEXTS))).tokenizer
    others = set(multiprocessing.active_children())
    batches = encoding.in_processes(([text] for text in TEXTS), tokenizer, 1)
    next(batches)
    (worker,) = set(multiprocessing.active_children()) - others
    os.kill(worker.pid, signal.SIGKILL)
    with pytest.raises(UserError, match="tokenising process died"):
        list(batches)
