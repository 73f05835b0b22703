import math
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hydralm.common.errors import UserError
from hydralm.data import IGNORE_INDEX, DataConfig, SourceConfig, Tokenizer, prepare
from hydralm.data.split import held_out, position_keys
from tests.data.support import (
    VOCAB_SIZE,
    json_lines,
    llama_spec,
    stored_documents,
    stored_texts,
    stories,
    write,
)

TEXTS = stories(120)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    path = write(folder / "a.jsonl", json_lines(TEXTS))
    config = DataConfig(kind="files", path=str(path), validation_fraction=0.2, cache_dir=str(folder))
    return prepare(config, VOCAB_SIZE)


def held_out_texts(corpus, seq_len=16, max_tokens=None):
    samples = corpus.validation_samples(seq_len, max_tokens)
    targets = samples.batch(range(len(samples))).targets
    targets = targets[targets != IGNORE_INDEX].numpy()
    *documents, rest = np.split(targets, np.flatnonzero(targets == corpus.tokenizer.eod) + 1)
    assert len(rest) == 0
    return [corpus.tokenizer.decode(document) for document in documents]


def spelled(tokens):
    return "".join(map(chr, tokens))


@settings(max_examples=30)
@given(seq_len=st.integers(1, 200), seed=st.integers(-(2**63), 2**64), start=st.integers(0, 10**9))
def test_rows_are_pieces_of_training_documents(corpus, seq_len, seed, start):
    tokenizer, eod = corpus.tokenizer, corpus.tokenizer.eod
    training = set(TEXTS) - set(held_out_texts(corpus))
    documents = [spelled([eod, *tokenizer.encode(text), eod]) for text in training]
    batch = corpus.train_samples(seq_len, seed).batch(range(start, start + 3))
    assert [tensor.dtype for tensor in batch[:3]] == [torch.int64, torch.int64, torch.int32]
    assert batch.tokens.shape == batch.targets.shape == batch.doc_ids.shape == (3, seq_len)
    assert torch.equal(batch.tokens[:, 1:], batch.targets[:, :-1])
    assert not batch.doc_ids[:, 0].any()
    assert torch.equal(batch.doc_ids.diff(), (batch.tokens[:, 1:] == eod).int())
    for tokens, targets, doc_ids in zip(*batch[:3], strict=True):
        for doc_id in doc_ids.unique():
            piece = spelled([*tokens[doc_ids == doc_id].tolist(), int(targets[doc_ids == doc_id][-1])])
            assert any(piece in document for document in documents)


def test_a_row_depends_only_on_its_index_and_the_seed(corpus):
    whole = corpus.train_samples(64, seed=3).batch(range(400)).tokens
    samples = corpus.train_samples(64, seed=3)
    slices = [range(390, 400), range(1, 400, 4), range(50, 150), range(0)]
    with ThreadPoolExecutor(4) as pool:
        for indices, batch in zip(slices, pool.map(samples.batch, slices), strict=True):
            assert torch.equal(batch.tokens, whole[list(indices)])
    assert not torch.equal(corpus.train_samples(64, seed=4).batch(range(400)).tokens, whole)


def test_each_epoch_sees_each_token_once_in_a_new_order(corpus):
    training = set(TEXTS) - set(held_out_texts(corpus))
    expected = Counter(t for text in training for t in [*corpus.tokenizer.encode(text), corpus.tokenizer.eod])
    assert expected.total() == corpus.train_tokens
    rows = corpus.train_tokens // 32
    first, second = corpus.train_samples(32, seed=0).batch(range(2 * rows)).targets.view(2, -1)
    assert not torch.equal(first, second)
    for epoch in (first, second):
        assert Counter(epoch.tolist()) <= expected
    assert corpus.epochs(3 * corpus.train_tokens) == 3


def test_neighbouring_rows_do_not_come_from_one_long_document(tmp_path, prepared):
    corpus = prepared(write(tmp_path / "a.jsonl", json_lines(f"{letter}1" * 2000 for letter in "abcdefgh")))
    tokens = corpus.train_samples(16, seed=0).batch(range(16)).tokens
    assert len(set(tokens.max(dim=1).values.tolist())) > 3


@settings(max_examples=30)
@given(seq_len=st.integers(1, 3000), max_tokens=st.none() | st.integers(150, 3000))
def test_validation_scores_whole_documents_once(corpus, seq_len, max_tokens):
    texts = held_out_texts(corpus, seq_len, max_tokens)
    assert texts and len(set(texts)) == len(texts) and set(texts) <= set(held_out_texts(corpus)) < set(TEXTS)
    samples = corpus.validation_samples(seq_len, max_tokens)
    batch = samples.batch(range(len(samples)))
    scored = batch.targets != IGNORE_INDEX
    assert scored[:-1].all() and scored[-1, 0] and scored.sum() <= (max_tokens or math.inf)
    assert batch.target_bytes == len("".join(texts).encode())
    assert batch.tokens[0, 0] == corpus.tokenizer.eod and batch.tokens.min() >= 0
    assert batch.doc_ids[~scored].unique().numel() <= 1


def test_validation_cuts_a_document_only_if_none_fits(corpus):
    assert (corpus.validation_samples(8, max_tokens=2).batch(range(1)).targets != IGNORE_INDEX).sum() == 2


def test_the_split_ignores_order_tokenizer_and_copies(tmp_path, corpus):
    path = write(tmp_path / "a.jsonl", json_lines(TEXTS[::-1] * 2))
    config = DataConfig(kind="files", path=str(path), validation_fraction=0.2, cache_dir=str(tmp_path))
    assert held_out_texts(prepare(config, 257))[::2] == held_out_texts(corpus)


@given(count=st.integers(2, 2000), fraction=st.floats(1e-9, 1, exclude_max=True))
def test_neither_side_of_the_split_is_empty(count, fraction):
    held = held_out(position_keys(count), fraction).sum()
    assert 0 < held < count
    assert abs(held - fraction * count) < 6


def test_unigram_entropy(corpus):
    counts = Counter(token for document in stored_documents(corpus) for token in document)
    expected = -sum(n / counts.total() * math.log(n / counts.total()) for n in counts.values())
    assert corpus.unigram_entropy() == pytest.approx(expected)


@pytest.mark.parametrize("weights", [(5, 3, 2), (0.01, 1, 1), (None, None, None)])
def test_a_blend_keeps_its_shares_in_every_stretch(tmp_path, prepared, weights):
    blend = []
    for letter, count, weight in zip("xyz", (20, 100, 300), weights, strict=True):
        path = write(tmp_path / f"{letter}.jsonl", json_lines(stories(count, words=[letter])))
        blend.append(SourceConfig(path=str(path), weight=weight))
    corpus = prepared(blend=blend)
    sizes = np.array([store.train_tokens for store in corpus._stores])
    shares = np.array(weights) / sum(weights) if weights[0] else sizes / sizes.sum()

    def letters(batch):
        return [min(set(corpus.tokenizer.decode(row[row >= 0])) & set("xyz")) for row in batch.targets]

    for start in (0, 77, 10**8):
        seen = Counter(letters(corpus.train_samples(32, seed=0).batch(range(start, start + 100))))
        assert [seen[letter] for letter in "xyz"] == pytest.approx(100 * shares, abs=2)
    assert corpus.epochs(10**6) == pytest.approx(max(10**6 * shares / sizes))
    validation = corpus.validation_samples(1000)
    assert letters(validation.batch(range(len(validation)))) == ["x", "y", "z"]


def test_a_small_corpus_says_how_much_is_needed(tmp_path, prepared, corpus):
    corpus.train_samples(corpus.train_tokens, seed=0)
    with pytest.raises(UserError, match=r"too small.*Add at least 100 tokens \(about 400 bytes"):
        corpus.train_samples(corpus.train_tokens + 100, seed=0)
    with pytest.raises(UserError, match=r"one distinct document.*At least 2"):
        prepared(write(tmp_path / "a.jsonl", json_lines(["the same", "the same"]))).validation_samples(4)


def test_everything_can_be_held_out_for_evaluation(tmp_path, prepared, corpus):
    path = write(tmp_path / "a.jsonl", json_lines(TEXTS))
    everything = prepared(path, given=corpus.tokenizer, validation_fraction=1.0)
    assert sorted(held_out_texts(everything)) == sorted(TEXTS)
    with pytest.raises(UserError, match="leaves nothing to train on"):
        everything.train_samples(8, seed=0)


def validation_bytes(corpus, seq_len=7):
    samples = corpus.validation_samples(seq_len)
    return sum(samples.batch(range(row, row + 1)).target_bytes for row in range(len(samples)))


@pytest.mark.parametrize("style", ["llama", "byte level"])
def test_a_space_that_the_tokenizer_adds_is_not_a_byte_of_the_text(tmp_path, prepared, corpus, style):
    prefixed = corpus.tokenizer.spec.replace('"add_prefix_space": false', '"add_prefix_space": true')
    tokenizer = Tokenizer.from_spec(llama_spec() if style == "llama" else prefixed, ["</s>"])
    texts = [*TEXTS, " indented", "  more"]
    scored = prepared(
        write(tmp_path / "a.jsonl", json_lines(texts)), given=tokenizer, validation_fraction=1.0
    )
    assert tokenizer.adds_space
    assert validation_bytes(scored) == len("".join(texts).encode())


def test_bytes_are_counted_without_the_text_too(tmp_path, prepared):
    settings = {"given": Tokenizer.from_spec(llama_spec(), ["</s>"]), "validation_fraction": 1.0}
    cut = prepared(
        write(tmp_path / "a.jsonl", json_lines(["the one", "the other"])), max_tokens=8, **settings
    )
    assert stored_texts(cut) == ["the one", "the"]
    assert validation_bytes(cut) == 10
    assert validation_bytes(prepared(next(tmp_path.rglob("tokens.idx")), "indexed", **settings)) == 10


@pytest.mark.parametrize(("normalizer", "text"), [("Lowercase", "The"), ("NFKC", "x²"), ("NFC", "e\u0301")])
def test_a_tokenizer_that_loses_text_counts_no_bytes(tmp_path, prepared, capsys, normalizer, text):
    tokenizer = Tokenizer.from_spec(llama_spec({"type": normalizer}), ["</s>"])
    settings = {"given": tokenizer, "validation_fraction": 1.0}
    assert (
        validation_bytes(prepared(write(tmp_path / "a.jsonl", json_lines([*TEXTS, text])), **settings)) == 0
    )
    assert "the tokenizer loses text" in capsys.readouterr().err
    assert validation_bytes(prepared(next(tmp_path.rglob("tokens.idx")), "indexed", **settings)) == 0
    assert validation_bytes(prepared(write(tmp_path / "b.jsonl", json_lines(["the", "x"])), **settings)) == 4


@pytest.mark.parametrize("budget", [5, 64, 100])
def test_a_spread_sample_takes_rows_from_all_over_the_held_out_text(corpus, budget):
    everything = corpus.validation_samples(16)
    rows = everything.batch(range(len(everything))).targets.tolist()
    samples = corpus.validation_samples(16, budget, spread=True)
    taken = [row[row != IGNORE_INDEX].tolist() for row in samples.batch(range(len(samples))).targets]
    assert sum(map(len, taken)) == samples.tokens == budget
    for number, row in enumerate(taken):
        middle = int((number + 0.5) * len(rows) / len(taken))
        assert row == rows[middle][: len(row)]
    assert samples.documents == sum(1 + row[:-1].count(corpus.tokenizer.eod) for row in taken)
    assert sum(map(len, samples.beginnings(8))) == budget


def test_a_budget_that_holds_everything_samples_nothing(corpus):
    everything, spread = corpus.validation_samples(16), corpus.validation_samples(16, 10**6, spread=True)
    assert torch.equal(*(each.batch(range(len(each))).targets for each in (everything, spread)))
    assert spread.documents == len(held_out_texts(corpus))


@pytest.mark.parametrize(("wanted", "fraction"), [(0, 0.01), (1, 0.01), (6, 0.05), (1000, 0.1)])
def test_a_small_corpus_holds_out_more_documents_up_to_a_tenth(tmp_path, prepared, corpus, wanted, fraction):
    path, given = write(tmp_path / "a.jsonl", json_lines(TEXTS)), corpus.tokenizer
    raised = prepared(path, given=given, validation_fraction=0.01, validation_documents=wanted)
    assert raised.fingerprint == prepared(path, given=given, validation_fraction=fraction).fingerprint
