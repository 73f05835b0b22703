import numpy as np
import pytest
import torch
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

from hydralm.data import SourceConfig, Tokenizer, indexed
from hydralm.errors import UserError
from hydralm.model.settings import SettingError
from tests.data.support import json_lines, stored_documents, stories, write

DOCUMENTS = [[1 + n % 7, *range(10, 10 + n), 9] for n in range(20)]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(indexed, "_CHUNK", 7)


def build(prefix, documents=DOCUMENTS, dtype=np.uint16):
    """With Megatron's builder, and two sequences a document."""
    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype)
    for document in documents:
        builder.add_item(torch.tensor(document[:1]))
        builder.add_item(torch.tensor(document[1:]))
        builder.end_document()
    builder.finalize(f"{prefix}.idx")
    return prefix


def test_megatron_reads_the_cache_and_so_does_data_indexed(tmp_path, prepared):
    texts = stories(30)
    corpus = prepared(write(tmp_path / "a.jsonl", json_lines(texts)))
    (prefix,) = (path.with_suffix("") for path in tmp_path.rglob("tokens.idx"))
    dataset = IndexedDataset(str(prefix))
    expected = [[*corpus.tokenizer.encode(text), corpus.tokenizer.eod] for text in texts]
    assert [dataset[n].tolist() for n in range(len(dataset))] == expected
    assert dataset.document_indices.tolist() == list(range(31))

    again = prepared(prefix, "indexed", given=corpus.tokenizer)
    assert stored_documents(again) == expected
    assert again.unigram_entropy() == corpus.unigram_entropy()
    assert again.train_samples(16, seed=0).batch(range(1)).target_bytes > 0


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.int32, np.int64])
@pytest.mark.parametrize("named", ["web.v1", "web.v1.bin", "web.v1.idx"])
def test_megatron_files_are_read_without_empty_documents(tmp_path, prepared, dtype, named):
    build(tmp_path / "web.v1", [[], *DOCUMENTS, []], dtype)
    assert stored_documents(prepared(tmp_path / named, "indexed")) == DOCUMENTS


@pytest.mark.parametrize("pattern", ["", "part*.bin"])
def test_a_folder_or_glob_of_shards(tmp_path, prepared, pattern):
    build(tmp_path / "part1", DOCUMENTS[:3])
    build(tmp_path / "part2", DOCUMENTS[3:], np.int32)
    assert stored_documents(prepared(tmp_path / pattern, "indexed")) == DOCUMENTS


def test_without_a_tokenizer_there_are_only_ids(tmp_path, prepared):
    corpus = prepared(build(tmp_path / "ended"), "indexed")
    assert (corpus.tokenizer.vocab_size, corpus.tokenizer.eod) == (29, 9)
    assert corpus.train_samples(16, seed=0).batch(range(2)).target_bytes == 0
    assert corpus.tokenizer.decode([3, 4]) == "3 4"
    with pytest.raises(UserError, match="cannot read text"):
        corpus.tokenizer.encode("text")


def test_documents_that_do_not_end_alike_are_opened_by_a_new_id(tmp_path, prepared):
    corpus = prepared(build(tmp_path / "a", [[1, 2], [3, 4, 5]]), "indexed", validation_fraction=1.0)
    batch = corpus.validation_samples(6).batch(range(1))
    assert batch.tokens.tolist() == [[6, 3, 4, 6, 1, 6]]
    assert batch.targets.tolist() == [[3, 4, 5, 1, 2, -100]]
    assert batch.doc_ids[0, :5].tolist() == [0, 0, 0, 1, 1]


def test_a_rewritten_file_is_noticed(tmp_path, prepared):
    before = prepared(build(tmp_path / "a", [[1, 9], [2, 9]]), "indexed").fingerprint
    assert prepared(build(tmp_path / "a", [[2, 9], [1, 9]]), "indexed").fingerprint != before


def test_ids_must_fit_the_tokenizer(tmp_path, prepared):
    with pytest.raises(UserError, match="token id 28, and the tokenizer has only 28"):
        prepared(build(tmp_path / "a"), "indexed", given=Tokenizer(None, 28, eod=9))
    with pytest.raises(UserError, match="holds -1, which cannot be a token id"):
        prepared(build(tmp_path / "b", [[-1, 2]], np.int32), "indexed")
    text = SourceConfig(path=str(write(tmp_path / "a.txt", "text")))
    with pytest.raises(SettingError, match=r"set data\.tokenizer"):
        prepared(blend=[text, SourceConfig(kind="indexed", path=str(tmp_path / "a"))])


@pytest.mark.parametrize(
    ("suffix", "damage", "message"),
    [
        (".bin", lambda data: data[:-2], "the index describes 460 bytes, and the .bin has 458"),
        (".idx", lambda data: data[:-1], "cut short"),
        (".idx", lambda data: b"TNTIDX" + data, "does not start with MMIDIDX"),
        (".idx", lambda data: data[:17] + b"\7" + data[18:], "not integers"),
        (".idx", lambda data: data[:-8] + bytes(8), "do not cover"),
        (".idx", None, r"Cannot read .*a\.idx"),
    ],
)
def test_damaged_files_are_named(tmp_path, prepared, suffix, damage, message):
    path = build(tmp_path / "a").with_suffix(suffix)
    if damage is None:
        path.unlink()
    else:
        write(path, damage(path.read_bytes()))
    with pytest.raises(UserError, match=message):
        prepared(tmp_path / "a", "indexed")
