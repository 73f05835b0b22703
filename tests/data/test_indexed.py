import numpy as np
import pytest
import torch
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

from hydralm.common.errors import UserError
from hydralm.common.settings import SettingError
from hydralm.data import SourceConfig, Tokenizer, indexed
from tests.data.support import json_lines, llama_spec, stored_documents, stories, write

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


@pytest.fixture
def chat_tokenizer(tmp_path):
    """As SmolLM2's does, it declares another end (id 1) than the one that pretraining files use (id 0)."""
    write(tmp_path / "model/tokenizer_config.json", '{"eos_token": "</s>"}')
    return str(write(tmp_path / "model/tokenizer.json", llama_spec()))


def flat(path, ids, dtype="<u2", header=None):
    start = b"" if header is None else np.array([*header, len(ids), *[0] * 253], "<i4").tobytes()
    return write(path, start + np.array(ids, dtype).tobytes())


@pytest.mark.parametrize("has_index", [True, False])
def test_the_files_decide_which_special_token_ends_a_document(tmp_path, prepared, chat_tokenizer, has_index):
    documents = [[5, 6, 0], [7, 0]]
    path = build(tmp_path / "a", documents) if has_index else flat(tmp_path / "a.bin", [5, 6, 0, 7, 0])
    corpus = prepared(path, "indexed", tokenizer=chat_tokenizer)
    assert corpus.tokenizer.eod == 0 and stored_documents(corpus) == documents
    with pytest.raises(UserError, match=r"eod_token=</s> has id 1.*with <unk> \(id 0\)"):
        prepared(path, "indexed", tokenizer=chat_tokenizer, eod_token="</s>")


def test_files_that_end_documents_differently_need_a_choice(tmp_path, prepared, chat_tokenizer):
    build(tmp_path / "a", [[5, 0], [6, 0]])
    build(tmp_path / "b", [[5, 1], [6, 1]])
    with pytest.raises(UserError, match=r"<unk> \(id 0\) and </s> \(id 1\)"):
        prepared(tmp_path, "indexed", tokenizer=chat_tokenizer)
    assert prepared(tmp_path, "indexed", tokenizer=chat_tokenizer, eod_token="<unk>").tokenizer.eod == 0


def test_an_end_that_is_never_a_target_gets_a_warning(tmp_path, prepared, chat_tokenizer, capsys):
    path = build(tmp_path / "a")
    prepared(path, "indexed")
    assert "warning" not in capsys.readouterr().err
    # Id 9 is text to the named tokenizer, and a stored model's tokenizer cannot change.
    for settings in ({"tokenizer": chat_tokenizer}, {"given": Tokenizer(None, 30, eod=1)}):
        assert prepared(path, "indexed", **settings).tokenizer.eod == 1
        assert "will not teach a model to stop" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("first", "layout", "settings"),
    [
        ([], {}, {}),
        ([], {"dtype": "<u4"}, {"dtype": "uint32"}),
        ([50_256], {"header": (20240520, 1)}, {}),
        ([50_256], {"header": (20240801, 7), "dtype": "<u4"}, {}),
    ],
    ids=["nanoGPT", "nanoGPT uint32", "llm.c", "llm.c uint32"],
)
def test_files_without_an_index_are_divided_at_the_end_of_each_document(
    tmp_path, prepared, first, layout, settings
):
    documents = [[*document, 50_256] for document in DOCUMENTS] + [[3, 4]]
    flat(tmp_path / "train.bin", first + [token for document in documents for token in document], **layout)
    for path in (tmp_path / "train.bin", tmp_path):
        corpus = prepared(path, "indexed", **settings)
        assert stored_documents(corpus) == documents
        assert (corpus.tokenizer.vocab_size, corpus.tokenizer.eod) == (50_257, 50_256)
    batch = corpus.train_samples(16, seed=0).batch(range(8))
    assert torch.equal(batch.doc_ids.diff(), (batch.tokens[:, 1:] == 50_256).int())


def test_a_file_without_separators_is_cut_into_passages(tmp_path, prepared):
    ids = [n % 65 for n in range(1000)]
    corpus = prepared(flat(tmp_path / "train.bin", ids), "indexed")
    assert stored_documents(corpus) == [ids[start : start + 64] for start in range(0, 1000, 64)]
    assert corpus.tokenizer.eod == 65


@pytest.mark.parametrize(
    ("layout", "cut", "message"),
    [
        ({}, 1, "not a whole number of uint16"),
        ({}, 400, "there are no tokens"),
        ({"dtype": "<i4"}, 0, r"Restore the \.idx.*data\.dtype=uint32"),
        ({"header": (20240520, 1)}, 2, "describes 1,424 bytes, and it has 1,422"),
        ({"header": (20240520, 2)}, 0, "unknown version 2"),
    ],
)
def test_a_bad_file_without_an_index_is_named(tmp_path, prepared, layout, cut, message):
    path = flat(tmp_path / "train.bin", range(200), **layout)
    write(path, path.read_bytes()[: path.stat().st_size - cut])
    with pytest.raises(UserError, match=message):
        prepared(path, "indexed")


def test_a_shard_that_has_lost_its_index_is_not_taken_for_a_bare_array(tmp_path, prepared):
    build(tmp_path / "a")
    build(tmp_path / "b").with_suffix(".idx").unlink()
    with pytest.raises(UserError, match=r"Cannot read .*b\.idx"):
        prepared(tmp_path, "indexed")
    assert stored_documents(prepared(tmp_path, "indexed", exclude="b.bin")) == DOCUMENTS
