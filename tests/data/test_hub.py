import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from hydralm.common.errors import UserError
from hydralm.data import Tokenizer, hub_dataset
from hydralm.data.bpe import EOD_TOKEN, train_bpe
from tests.data.mock_hub import MockHub
from tests.data.support import json_lines, stored_texts, stories, write

TEXTS = stories(400)
CARD = """---
configs:
- config_name: long
  data_files:
  - {split: train, path: long/train-*}
  - {split: test, path: long/test-*}
- config_name: short
  data_files: short/*
---
"""


def write_dataset(folder, texts=TEXTS):
    write(folder / "README.md", CARD)
    parts = {
        "long/train-0": texts[:300],
        "long/train-1": texts[300:],
        "long/test-0": ["a", None],
        "short/0": ["b"],
    }
    for name, part in parts.items():
        table = pyarrow.table({"id": range(len(part)), "Text": part})
        pyarrow.parquet.write_table(table, write(folder / f"{name}.parquet", b""), row_group_size=20)
    return folder


def test_a_local_folder_with_configs_and_splits(tmp_path, prepared):
    folder = write_dataset(tmp_path / "stories")
    assert stored_texts(prepared(folder, "hf", config="long")) == TEXTS
    test_split = prepared(folder, "hf", config="long", split="test")
    assert stored_texts(test_split) == ["a"] and "null records: 1" in test_split.describe()
    write_dataset(folder, TEXTS[::-1])
    assert stored_texts(prepared(folder, "hf", config="long")) == TEXTS[::-1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "'long', 'short'"),
        ({"config": "long", "split": "dev"}, "'train', 'test'"),
        ({"config": "long", "column": "body"}, "It has: 'id', 'Text'"),
    ],
)
def test_a_wrong_name_lists_the_right_ones(tmp_path, prepared, settings, message):
    with pytest.raises(UserError, match=message):
        prepared(write_dataset(tmp_path / "stories"), "hf", **settings)


def test_a_folder_from_save_to_disk(tmp_path, prepared):
    datasets.DatasetDict(train=datasets.Dataset.from_dict({"text": TEXTS})).save_to_disk(tmp_path / "saved")
    assert stored_texts(prepared(tmp_path / "saved", "hf")) == TEXTS
    assert stored_texts(prepared(tmp_path / "saved/train", "hf")) == TEXTS


def prepare_from_hub(tmp_path, configs, outages=()):
    with MockHub(tmp_path / "hub") as hub:
        hub.outages.update(outages)
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {k: v for k, v in os.environ.items() if not k.startswith("HF_") and "proxy" not in k.lower()}
        env |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "HF_HUB_DISABLE_TELEMETRY": "1"}
        command = [sys.executable, "-m", "tests.data.mock_hub", json.dumps(configs)]
        root = Path(__file__).parents[2]
        process = subprocess.run(command, env=env, cwd=root, capture_output=True, text=True, timeout=300)
        hub.shutdown()

    assert process.returncode == 0, process.stderr
    return hub, process


def test_streaming_from_a_hub_downloads_only_the_start_and_prints_nothing(tmp_path):
    write_dataset(tmp_path / "hub/someone/stories")
    tokenizer = Tokenizer.from_spec(train_bpe(TEXTS, 280), [EOD_TOKEN])
    write(tmp_path / "hub/someone/model/tokenizer.json", tokenizer.spec)
    start = {"kind": "hf", "path": "someone/stories", "config": "long", "max_tokens": 1000}
    start |= {"tokenizer": "someone/model", "cache_dir": str(tmp_path / "cache")}
    configs = [start, start | {"path": "someone/typo"}, start | {"tokenizer": "someone/typo"}]
    chats = pyarrow.table({"id": [0, 1], "prompt": ["a", "b"], "completion": ["c", "d"]})
    pyarrow.parquet.write_table(chats, write(tmp_path / "hub/someone/chats/train.parquet", b""))
    template = "{% for m in messages %}{{ m.content }}:<|end|>{% endfor %}"
    write(tmp_path / "hub/someone/model/chat_template.jinja", template)
    configs.append(start | {"kind": "chat", "path": "someone/chats", "config": None})

    hub, process = prepare_from_hub(tmp_path, configs)
    streamed, no_dataset, no_tokenizer, chat = map(json.loads, process.stdout.splitlines())
    assert chat.get("texts") == ["a:c:", "b:d:"], chat
    assert "error" not in streamed, streamed["error"]
    *whole, _ = streamed["texts"]
    assert len(whole) > 5 and whole == TEXTS[: len(whole)]
    assert streamed["tokenizer"] == tokenizer.fingerprint
    assert "train-0.parquet" in hub.downloaded and "train-1.parquet" not in hub.downloaded
    assert "Cannot read the data set someone/typo" in no_dataset["error"]
    assert "data.tokenizer=someone/typo is not a local path" in no_tokenizer["error"]
    assert all(line.startswith("Tokenising") for line in process.stderr.splitlines()), process.stderr


def test_an_outage_is_waited_out_aloud_and_loses_nothing(tmp_path):
    write_dataset(tmp_path / "hub/someone/stories")
    write(tmp_path / "hub/someone/down/train.jsonl", json_lines(TEXTS))
    tokenizer = write(tmp_path / "tokenizer.json", train_bpe(TEXTS, 280))
    start = {"kind": "hf", "tokenizer": str(tokenizer), "cache_dir": str(tmp_path / "cache")}
    configs = [start | {"path": "someone/stories", "config": "long"}, start | {"path": "someone/down"}]
    # Each outlasts the libraries' own retries.
    outages = {"train-1.parquet": [*[502] * 8, *[429] * 130, *[0] * 130], "train.jsonl": [502] * 10_000}
    hub, process = prepare_from_hub(tmp_path, configs, outages)

    resumed, down = map(json.loads, process.stdout.splitlines())
    assert resumed.get("texts") == TEXTS, resumed.get("error")
    assert not hub.outages["train-1.parquet"]
    assert "Gave up on someone/down" in down["error"] and "HTTP 502" in down["error"]
    for notice in ("which limits the rate of requests", "someone/stories: the connection to the hub is lost"):
        assert notice in process.stderr


def test_reading_goes_on_from_the_middle_of_a_shard(tmp_path, prepared, monkeypatch):
    tokenizer, rows = (
        Tokenizer.from_spec(train_bpe(TEXTS, 280), [EOD_TOKEN]),
        datasets.IterableDataset.__iter__,
    )
    failures, read = [50, 20, 120, 300, 10], []

    def failing(dataset):
        fail_at = failures.pop(0) if failures else None
        for number, row in enumerate(rows(dataset)):
            if number == fail_at:
                raise ConnectionError("Server Disconnected")
            read.append(row["Text"])
            yield row

    monkeypatch.setattr(datasets.IterableDataset, "__iter__", failing)
    monkeypatch.setattr(hub_dataset, "_PAUSES_IN_SECONDS", (0, 0))
    assert (
        stored_texts(prepared(write_dataset(tmp_path / "a"), "hf", config="long", given=tokenizer)) == TEXTS
    )
    assert read.count(TEXTS[299]) == 1  # a finished shard is not read again


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv", "arrow"])
def test_other_columns_may_change_between_shards(tmp_path, prepared, suffix):
    for number, others in enumerate([{"meta": 1}, {"meta": "x", "new": 2.5}, {"meta": {"a": [1]}}, {}]):
        table = pyarrow.Table.from_pylist([{"text": f"shard {number}", **others}])
        path = write(tmp_path / f"shards/train-{number}.{suffix}", b"")
        if suffix == "jsonl":
            write(path, json.dumps(table.to_pylist()[0]))
        elif suffix == "parquet":
            pyarrow.parquet.write_table(table, path)
        elif suffix == "csv":
            table.to_pandas().to_csv(path, index=False)
        else:
            with pyarrow.ipc.new_stream(str(path), table.schema) as writer:
                writer.write_table(table)
    assert stored_texts(prepared(tmp_path / "shards", "hf")) == [f"shard {number}" for number in range(4)]
