import json
import os
import re
import sysconfig
from pathlib import Path

import pytest
from omegaconf import OmegaConf

import hydralm
from hydralm.common.errors import UserError
from hydralm.common.settings import SettingError
from hydralm.data import DataConfig, SourceConfig, cache, prepare, tokenizing
from hydralm.data.cache import Cache
from hydralm.data.sources import text_source
from tests.data.support import json_lines, stored_documents, stored_texts, stories, write

TEXTS = stories(40)


def from_yaml(*layers):
    return OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(DataConfig), *layers))


@pytest.mark.parametrize(
    "name", ["stdlib", "packages", "files", "hf", "indexed", "fineweb_edu", "tinystories"]
)
def test_presets_fit_the_schema(name):
    preset = OmegaConf.load(Path(hydralm.__file__).parent / f"conf/data/{name}.yaml")
    config = from_yaml(preset, {"path": "somewhere"} if name in ("files", "hf", "indexed") else {})
    config.check()
    assert config.kind == ("hf" if name in ("fineweb_edu", "tinystories") else name)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("path=a.txt", "data.path=a.txt has no effect with data=stdlib: use data=files"),
        ("kind=files", "data=files needs data.path"),
        ("kind=file", "data.kind=file must be one of"),
        ("kind=files path=a split=test", "data.split=test has no effect with data=files: use data=hf"),
        ("kind=files path=a encoding=ansii", "data.encoding=ansii must name a text encoding"),
        ("kind=files path=a delimiter=tab", "data.delimiter=tab must be one character"),
        ("kind=files path=a format=xml", "data.format=xml must be one of"),
        ("kind=indexed path=a dtype=int8", "data.dtype=int8 must be one of"),
        ("validation_fraction=5", "data.validation_fraction=5.0 must be"),
        ("max_tokens=0", "data.max_tokens=0 must be greater than 0"),
        ("weight=2", "only inside data.blend"),
        ("eod_token=x", "needs data.tokenizer"),
        ("blend=[{path:\ta,weight:\t1},{path:\tb}]", "a weight on every entry"),
        ("blend=[{path:\ta,weight:\t-1}]", "data.blend.0.weight=-1.0 must be greater than 0"),
        ("column=body blend=[{path:\ta}]", "data.column=body has no effect beside data.blend"),
    ],
)
def test_bad_settings_are_named(overrides, message):
    config = from_yaml(OmegaConf.from_dotlist([item.replace("\t", " ") for item in overrides.split(" ")]))
    with pytest.raises(SettingError, match=message):
        config.check()


def test_the_cache_is_in_the_users_cache_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert DataConfig().cache_folder() == tmp_path / "hydralm"


def test_a_folder_is_read_in_order_without_what_is_not_data(tmp_path, prepared):
    write(tmp_path / "b/deep/c.jsonl", json_lines(["third", None]))
    write(tmp_path / "b/a.txt", "second")
    write(tmp_path / "a.csv", "text\nfirst\n")
    for name in ("README.md", "cover.png", ".git/notes.txt", "._a.txt"):
        write(tmp_path / name, "not data")
    (tmp_path / "b/loop").symlink_to(tmp_path)
    for _ in range(2):  # the second time, the folder holds the cache too
        corpus = prepared(tmp_path)
        assert stored_texts(corpus) == ["first", "second", "third"]
        assert "Skipped files that are not data: 2, null records: 1." in corpus.describe()


def test_globs_and_names_that_look_like_them(tmp_path, prepared):
    folder = tmp_path / "code [old]"
    for name in ("a.py", "sub/b.py", "c[1].txt"):
        write(folder / name, name)
    assert stored_texts(prepared(folder / "**/*.py")) == ["a.py", "sub/b.py"]
    assert stored_texts(prepared(folder / "c[1].txt")) == ["c[1].txt"]
    with pytest.raises(UserError, match="matches no file"):
        prepared(folder / "*.csv")
    with pytest.raises(UserError, match=r"only the extensions \.log.*data\.format=text"):
        prepared(write(folder / "logs/a.log", "a").parent)


@pytest.mark.parametrize("pattern", ["", "**", "**/*", "**/*.txt", "**/**/*.txt", "{**/*.txt,sub/*.txt}"])
def test_links_never_give_a_file_twice(tmp_path, prepared, pattern):
    folder = tmp_path / "above/corpus"
    write(folder / "a.txt", "a")
    write(folder / "sub/b.txt", "b")
    (folder / "sub/loop").symlink_to(folder)
    (folder / "sub/same.txt").symlink_to(folder / "a.txt")
    (folder / "x").symlink_to(write(tmp_path / "elsewhere/c.txt", "c").parent)
    os.mkfifo(folder / "pipe.txt")
    assert stored_texts(prepared(folder / pattern)) == ["a", "b", "c"]


def test_a_link_to_a_parent_does_not_widen_a_folder(tmp_path, prepared):
    write(tmp_path / "above/outside.txt", "outside")
    folder = write(tmp_path / "above/corpus/a.txt", "a").parent
    (folder / "up").symlink_to("..")
    assert stored_texts(prepared(folder)) == stored_texts(prepared(folder / "**/*.txt")) == ["a"]


@pytest.mark.parametrize("pattern", ["", "**/*.{txt,json}"])
@pytest.mark.parametrize(
    "exclude",
    ["*.json", "bad[1].json", "old", "old/", "sub/old/*", "**/old/**", "{x,bad*}", "FOLDER/sub/old"],
)
def test_a_stray_file_can_be_excluded(tmp_path, prepared, pattern, exclude):
    folder = tmp_path / "old"
    write(folder / "bold.txt", "a")
    write(folder / "sub/b.txt", "b")
    stray = write(folder / "sub/old/bad[1].json", "{")
    with pytest.raises(UserError, match=re.escape(f"set data.exclude={stray}.")):
        prepared(folder / pattern)
    for excluded in (exclude.replace("FOLDER", str(folder)), str(stray)):
        assert stored_texts(prepared(folder / pattern, exclude=excluded)) == ["a", "b"]


def test_an_exclusion_of_nothing_or_everything_is_reported(tmp_path, prepared, capsys):
    folder = write(tmp_path / "corpus/a.txt", "a").parent
    prepared(folder, exclude="*.text")
    assert "data.exclude=*.text matches nothing" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"no files outside data\.exclude"):
        prepared(folder, exclude="*.txt")


def test_a_folder_of_source_code(tmp_path, prepared):
    folder = tmp_path / "project"
    for name in ("README.md", "a.py", "src/b.cu", "src/c.h"):
        write(folder / name, name)
    write(folder / "a.pyc", b"\0\1")
    assert stored_texts(prepared(folder)) == ["README.md", "a.py", "src/b.cu", "src/c.h"]
    assert stored_texts(prepared(folder / "**/*.{py,cu}")) == ["a.py", "src/b.cu"]

    write(folder / "data.jsonl", json_lines(["data"]))
    assert stored_texts(prepared(folder, format="code")) == ["README.md", "a.py", "src/b.cu", "src/c.h"]
    assert stored_texts(prepared(folder)) == ["data"]
    assert "source code (data.format=code reads them): 3" in prepared(folder).describe()


def test_a_source_without_text_says_what_was_skipped(tmp_path, prepared):
    with pytest.raises(UserError, match=r"has no text.*null records: 2"):
        prepared(write(tmp_path / "a.jsonl", json_lines([None, None])))


def test_the_fingerprint_follows_tokens_split_and_blend(tmp_path, prepared):
    a = write(tmp_path / "a.jsonl", json_lines(TEXTS))
    b = write(tmp_path / "b.csv", "\r\n".join(["id;Text", *(f"1;{text}" for text in TEXTS)]).encode("utf-16"))
    clean = prepared(a)

    def blended(*weights):
        blend = [SourceConfig(path=str(p), weight=w) for p, w in zip((a, b), weights, strict=True)]
        return prepared(blend=blend, given=clean.tokenizer).fingerprint

    assert prepared(b).fingerprint == clean.fingerprint
    assert prepared(a, given=clean.tokenizer, validation_fraction=0.5).fingerprint != clean.fingerprint
    assert blended(3, 1) == blended(0.3, 0.1) != blended(1, 3)


@pytest.mark.parametrize("limit", [1, 2, 500, 10**6])
def test_max_tokens_takes_the_first_tokens(tmp_path, prepared, monkeypatch, limit):
    monkeypatch.setattr(tokenizing, "_BATCH_CHARACTERS", 300)
    path = write(tmp_path / "a.jsonl", json_lines(TEXTS))
    whole = prepared(path)
    expected = [token for document in stored_documents(whole) for token in document][:limit]
    documents = stored_documents(prepared(path, given=whole.tokenizer, max_tokens=limit))
    assert [token for document in documents for token in document] == [*expected[:-1], whole.tokenizer.eod]
    assert all(document.index(whole.tokenizer.eod) == len(document) - 1 for document in documents)


@pytest.mark.parametrize("fraction", [1e-6, 0.99])
def test_the_tokenizer_never_sees_held_out_text(tmp_path, prepared, fraction):
    words = ["alpha", "bravo"]
    corpus = prepared(
        write(tmp_path / "a.jsonl", json_lines(f"{word}\n" * 50 for word in words)),
        validation_fraction=fraction,
    )
    (held_out,) = corpus._stores[0].validation_documents
    assert len(corpus.tokenizer.encode(words[held_out])) == 5
    assert len(corpus.tokenizer.encode(words[1 - held_out])) == 1


def test_the_standard_library_leaves_out_tests_and_installed_packages(tmp_path, prepared, monkeypatch):
    real = text_source("data", SourceConfig(kind="stdlib"), Cache(tmp_path))
    assert Path(json.__file__) in real.files and 5e6 < real.size < 20e6

    root = tmp_path / "python[3]"
    left_out = (
        "site-packages/a.py",
        "test/a.py",
        "x/tests/a.py",
        "config-3.11/a.py",
        "sitecustomize.py",
        "a.txt",
    )
    for name in ("os.py", "unittest/case.py", *left_out):
        write(root / name, f"# {name}\n")
    get_path = sysconfig.get_path
    monkeypatch.setattr(
        sysconfig, "get_path", lambda n, *a, **k: str(root) if n == "stdlib" else get_path(n, *a, **k)
    )
    assert stored_texts(prepared(kind="stdlib")) == ["# os.py", "# unittest/case.py"]


@pytest.fixture
def site_packages(tmp_path, monkeypatch):
    root, get_path = tmp_path / "site-packages", sysconfig.get_path
    monkeypatch.setattr(
        sysconfig, "get_path", lambda n, *a, **k: str(root) if n == "purelib" else get_path(n, *a, **k)
    )
    return root


def test_installed_packages_are_the_corpus_that_their_files_would_be(tmp_path, prepared, site_packages):
    # In order: names are compared folder by folder, so a/ comes before a-b/ and a.py.
    names = [".hidden/a.py", "Z.py", "a/tests/z.py", "a-b/a.py", "a.py", "transformers/trainer.py"]
    kept = {name: f"\ufeff\r\n# {name}\r\n" + "\n".join(stories(20, seed)) for seed, name in enumerate(names)}
    kept |= {"y.py": "é" * 100, "z.py": "x = 1 + 2\n" * 40_000}
    left_out = {
        "b/copy.py": kept["Z.py"],
        "b/short.py": "x" * 199,
        "b/long.py": "x" * 400_001,
        "b/latin.py": "é".encode("latin-1") * 300,
        "b/stub.pyi": "s" * 300,
        "b/folder.py/notes.txt": "n" * 300,
        "transformers/models/bert.py": "b" * 300,
    }
    for name, content in (kept | left_out).items():
        write(site_packages / name, content)
    (site_packages / "link").symlink_to(write(tmp_path / "elsewhere/a.py", "l" * 300).parent)

    corpus = prepared(kind="packages", validation_fraction=0.3)
    expected = prepared(write(tmp_path / "a.jsonl", json_lines(kept.values())), validation_fraction=0.3)
    assert corpus.fingerprint == expected.fingerprint
    assert stored_documents(corpus) == stored_documents(expected)
    assert "Skipped copies: 1, files that are not UTF-8: 1." in corpus.describe()


def test_installed_packages_are_not_read_again_until_one_changes(prepared, site_packages, monkeypatch):
    monkeypatch.setattr(cache, "_SETTLED_SECONDS", -1)
    for name in "ab":
        write(site_packages / f"{name}.py", name * 300)
    first = prepared(kind="packages")
    with monkeypatch.context() as patch:
        patch.setattr(cache, "_hash_file", pytest.fail)
        patch.setattr(tokenizing, "_write_entry", pytest.fail)
        assert prepared(kind="packages").fingerprint == first.fingerprint
    write(site_packages / "b.py", "c" * 301)
    assert stored_texts(prepared(kind="packages")) == ["a" * 300, "c" * 301]


def test_a_vocabulary_smaller_than_the_bytes_is_refused(tmp_path):
    path = write(tmp_path / "a.jsonl", json_lines(TEXTS))
    with pytest.raises(SettingError, match="vocab_size=256 must be at least 257"):
        prepare(DataConfig(kind="files", path=str(path), cache_dir=str(tmp_path)), 256)
