import json
from collections import Counter
from itertools import islice, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hydralm.common.errors import UserError
from hydralm.common.settings import SettingError
from hydralm.data import Tokenizer
from hydralm.data.bpe import EOD_TOKEN, _merges, train_bpe
from hydralm.data.named_tokenizer import named_tokenizer
from tests.data.support import VOCAB_SIZE, json_lines, llama_spec, stored_documents, stories, write


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.from_spec(train_bpe([*stories(100), EOD_TOKEN * 500], VOCAB_SIZE), [EOD_TOKEN])


def unigram_spec(byte_fallback=False):
    """Like T5's, it has its special tokens among its pieces."""
    pieces = [["<unk>", 0.0], ["</s>", 0.0], ["<stop>", 0.0], *([c, -5.0] for c in "▁</s>abé")]
    if byte_fallback:
        pieces += [[f"<0x{byte:02X}>", -9.0] for byte in range(256)]
    flags = {"special": True, "single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "never", "split": True}
    spec = {
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0},
        "added_tokens": [{"id": n, "content": pieces[n][0], **flags} for n in range(3)],
        "pre_tokenizer": metaspace,
        "decoder": metaspace,
        "model": {"type": "Unigram", "unk_id": 0, "vocab": pieces, "byte_fallback": byte_fallback},
    }
    return json.dumps(spec)


def merges_by_recounting(word_counts):
    words = [(list(word), count) for word, count in word_counts.items()]
    for symbol in range(256, 1000):
        pairs = Counter()
        for word, count in words:
            for pair in pairwise(word):
                pairs[pair] += count
        if not pairs:
            return
        best = min(pairs, key=lambda pair: (-pairs[pair], pair))
        yield best
        for word, _ in words:
            for at in range(len(word)):
                if tuple(word[at : at + 2]) == best:
                    word[at : at + 2] = [symbol]


@given(
    st.dictionaries(st.text("abc", min_size=1, max_size=12).map(str.encode), st.integers(1, 9), max_size=8)
)
def test_the_trainer_makes_the_textbook_merges(word_counts):
    assert list(islice(_merges(word_counts), 200)) == list(merges_by_recounting(word_counts))


def test_frequent_words_become_tokens():
    tokenizer = Tokenizer.from_spec(train_bpe(stories(100), 320), [EOD_TOKEN])
    assert tokenizer.vocab_size == 320
    assert len(tokenizer.encode(" hydra café 日本 007")) == 4


@given(st.text(st.characters(exclude_categories=["Cs"])))
def test_any_text_comes_back_and_its_bytes_are_counted(tokenizer, text):
    ids = tokenizer.encode(text)
    assert tokenizer.decode([tokenizer.eod, *ids]) == text
    assert tokenizer.token_bytes[ids].sum() == len(text.encode())


def test_text_that_spells_a_special_token_stays_text(tokenizer):
    unigram = Tokenizer.from_spec(unigram_spec(), ["</s>"])
    for tried, text in [(tokenizer, f"a{EOD_TOKEN}b"), (unigram, "a </s> b</s>")]:
        assert tried.eod not in tried.encode(text)
        assert tried.decode(tried.encode(text)) == text


def test_bytes_are_unknown_unless_the_tokenizer_keeps_all_text():
    assert not Tokenizer.from_spec(unigram_spec(), []).token_bytes.any()
    lossless = Tokenizer.from_spec(unigram_spec(byte_fallback=True), [])
    assert lossless.token_bytes[lossless.encode("é b 日")].sum() == len("é b 日".encode())


@pytest.mark.parametrize("has_text", [True, False])
def test_save_and_load(tmp_path, tokenizer, has_text):
    saved = tokenizer if has_text else Tokenizer(None, 50, eod=7)
    saved.save(tmp_path / "new")
    for loaded in (Tokenizer.load(tmp_path / "new"), named_tokenizer(str(tmp_path / "new"), None)):
        assert (loaded.spec, loaded.vocab_size, loaded.eod) == (saved.spec, saved.vocab_size, saved.eod)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("tokenizer.json", '"a": 97', '"a": 98', "damaged"),
        ("vocabulary.json", "{", "", "damaged"),
        ("vocabulary.json", '"format_version": 1', '"format_version": 2', "format version 2"),
    ],
)
def test_changed_files_are_refused(tmp_path, tokenizer, name, old, new, message):
    tokenizer.save(tmp_path)
    write(tmp_path / name, (tmp_path / name).read_bytes().replace(old.encode(), new.encode()))
    with pytest.raises(UserError, match=message):
        Tokenizer.load(tmp_path)


def test_the_fingerprint_follows_content_and_not_layout(tokenizer):
    indented = json.dumps(json.loads(tokenizer.spec), indent=2)
    assert Tokenizer.from_spec(indented, [EOD_TOKEN]).fingerprint == tokenizer.fingerprint
    assert Tokenizer.from_spec(indented, ["a"]).fingerprint != tokenizer.fingerprint


def test_the_end_of_document_token_is_named_declared_usual_or_new(tmp_path):
    path = str(write(tmp_path / "tokenizer.json", unigram_spec()))
    assert named_tokenizer(path, None).eod == 1
    write(tmp_path / "tokenizer_config.json", '{"eos_token": {"content": "<stop>"}}')
    assert named_tokenizer(str(tmp_path), None).eod == 2
    assert named_tokenizer(path, "</s>").eod == 1
    with pytest.raises(SettingError, match=r"data\.eod_token=<end> is not a token"):
        named_tokenizer(path, "<end>")
    without = named_tokenizer(str(write(tmp_path / "x/t.json", unigram_spec().replace("</s>", "<x>"))), None)
    assert (without.eod, without.vocab_size) == (11, 12)


def test_a_wrong_tokenizer_path_is_named(tmp_path):
    with pytest.raises(UserError, match="does not exist"):
        named_tokenizer("tokenizers/mine.json", None)
    with pytest.raises(UserError, match="cannot be read as a Hugging Face"):
        named_tokenizer(str(write(tmp_path / "vocab.json", '{"a": 0}')), None)


def test_a_passed_tokenizer_comes_before_the_named_one(tmp_path, prepared, tokenizer):
    path = write(tmp_path / "a.jsonl", json_lines(["ab", "ba"]))
    named = str(write(tmp_path / "tokenizer.json", unigram_spec()))
    assert stored_documents(prepared(path, tokenizer=named)) == [[8, 9, 1], [9, 8, 1]]
    eod = tokenizer.eod
    assert stored_documents(prepared(path, tokenizer=named, given=tokenizer)) == [
        [97, 98, eod],
        [98, 97, eod],
    ]


def test_a_broken_character_does_not_swallow_its_neighbours():
    tokenizer = Tokenizer.from_spec(llama_spec(), ["</s>"])
    ids = tokenizer.encode("the 日本語")
    assert tokenizer.decode(ids) == "the 日本語"
    del ids[-4]
    assert tokenizer.decode(ids) == "the 日\ufffd語"


@pytest.mark.parametrize("name", ["tokenizer.json", "vocabulary.json"])
@pytest.mark.parametrize("content", ['{"cat": 0}', "[1]", "words"])
@pytest.mark.parametrize("saved_before", [False, True])
def test_saving_never_overwrites_a_users_file(tmp_path, tokenizer, name, content, saved_before):
    if saved_before:
        tokenizer.save(tmp_path)
    write(tmp_path / name, content)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(UserError, match=f"{name} is not as hydralm saved it"):
        tokenizer.save(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_saving_replaces_a_saved_tokenizer(tmp_path, tokenizer):
    for saved in (tokenizer, Tokenizer.from_spec(llama_spec(), []), Tokenizer(None, 9, 8), tokenizer):
        saved.save(tmp_path)
        assert Tokenizer.load(tmp_path).fingerprint == saved.fingerprint


def test_a_users_vocabulary_beside_a_named_tokenizer_is_not_ours(tmp_path):
    write(tmp_path / "tokenizer.json", llama_spec())
    write(tmp_path / "vocabulary.json", '["the"]')
    assert named_tokenizer(str(tmp_path), None).eod == 1
