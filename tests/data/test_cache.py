import errno
import multiprocessing
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from hydralm.common import locks
from hydralm.common.errors import UserError
from hydralm.data import DataConfig, cache, prepare, sources, tokenizing
from tests.data.support import VOCAB_SIZE, json_lines, stored_texts, stories, write

TEXTS = stories(60)


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "data/a.jsonl", json_lines(TEXTS))


@pytest.fixture
def reads(monkeypatch):
    """The files that are read from here on."""
    seen, read_file = [], sources.read_file
    monkeypatch.setattr(
        sources, "read_file", lambda path, *a, **k: seen.append(path) or read_file(path, *a, **k)
    )
    return seen


def token_entries(tmp_path):
    return [entry for entry in (tmp_path / "cache/v1/tokens").iterdir() if entry.is_dir()]


def test_the_same_content_elsewhere_is_not_read_again(tmp_path, prepared, path, reads):
    first = prepared(path)
    reads.clear()
    assert prepared(path.rename(tmp_path / "moved.jsonl")).fingerprint == first.fingerprint
    assert not reads


@pytest.mark.parametrize("digest_is_remembered", [False, True])
def test_an_edit_that_keeps_size_and_date_is_noticed(prepared, path, monkeypatch, digest_is_remembered):
    if digest_is_remembered:
        monkeypatch.setattr(cache, "_LARGE_FILE_BYTES", 0)
        monkeypatch.setattr(cache, "_SETTLED_SECONDS", -1)
    before, stat = prepared(path), path.stat()
    while path.stat().st_ctime_ns == stat.st_ctime_ns:
        write(path, path.read_bytes().replace(b"hydra", b"HYDRA"))
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    after = prepared(path, given=before.tokenizer)
    assert stored_texts(after) == [text.replace("hydra", "HYDRA") for text in TEXTS]
    assert after.fingerprint != before.fingerprint


def test_a_file_that_changes_while_it_is_read_is_not_cached(tmp_path, prepared, path, monkeypatch):
    monkeypatch.setattr(tokenizing, "write_index", lambda *_: write(path, json_lines(["other"])))
    with pytest.raises(UserError, match="changed while it was being read"):
        prepared(path)
    assert not token_entries(tmp_path)


@pytest.mark.parametrize("name", ["tokens.bin", "tokens.idx", "keys.u64", "counts.npy", "manifest.json"])
def test_a_truncated_entry_is_made_again(tmp_path, prepared, path, name):
    prepared(path)
    os.truncate(token_entries(tmp_path)[0] / name, 16)
    assert stored_texts(prepared(path)) == TEXTS


def test_a_full_disk_names_the_setting_and_leaves_nothing(tmp_path, prepared, path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tokenizing, "write_index", fail)
    with pytest.raises(UserError, match=r"No space left.*data\.cache_dir"):
        prepared(path)
    assert not token_entries(tmp_path)


def prepare_until_killed(config):
    tokenizing.write_index = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    prepare(config, VOCAB_SIZE)


def test_a_killed_prepare_is_cleared_away(tmp_path, prepared, path):
    config = DataConfig(kind="files", path=str(path), cache_dir=str(tmp_path / "cache"))
    process = multiprocessing.get_context("spawn").Process(target=prepare_until_killed, args=(config,))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert ["partial" in entry.name for entry in token_entries(tmp_path)] == [True]
    assert stored_texts(prepared(path)) == TEXTS
    assert ["partial" in entry.name for entry in token_entries(tmp_path)] == [False]


def test_concurrent_prepares_do_the_work_once(prepared, path, reads):
    together = threading.Barrier(4)

    def run(_):
        together.wait()
        return stored_texts(prepared(path))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(4))) == [TEXTS] * 4
    assert len(reads) == 2  # for the tokenizer, and for the tokens


def test_the_number_of_cores_does_not_change_the_corpus(tmp_path, prepared, path, monkeypatch):
    in_one_batch = prepared(path)
    monkeypatch.setattr(tokenizing, "_BATCH_CHARACTERS", 500)
    config = DataConfig(kind="files", path=str(path), cache_dir=str(tmp_path / "other"))
    assert prepare(config, VOCAB_SIZE).fingerprint == in_one_batch.fingerprint


@pytest.mark.parametrize(
    "failure", [errno.ENOSYS, errno.ENOLCK, None], ids=["ENOSYS", "ENOLCK", "node-local"]
)
def test_without_working_locks_two_builders_agree_on_one_entry(tmp_path, monkeypatch, failure):
    def flock(*_):
        if failure:
            raise OSError(failure, os.strerror(failure))

    def build(entry):
        write(entry / "part", "slow")
        if not failure:
            monkeypatch.setattr(locks, "BOOT_ID", write(tmp_path / "boot", "another node of the same name"))
        store.entry("tokens", "key", lambda _: {"by": "fast"})
        assert (entry / "part").exists()
        return {"by": "slow"}

    monkeypatch.setattr("fcntl.flock", flock)
    store = cache.Cache(tmp_path / "cache")
    folder, facts = store.entry("tokens", "key", build)
    assert facts == {"by": "fast"} and token_entries(tmp_path) == [folder]


def test_an_entry_that_looks_damaged_to_one_node_stays_while_that_node_builds(tmp_path, monkeypatch):
    def build(entry):
        monkeypatch.undo()
        assert (folder / "part").exists()
        return {"by": "second"}

    store = cache.Cache(tmp_path / "cache")
    folder, _ = store.entry("tokens", "key", lambda entry: {"by": write(entry / "part", "first").name})
    monkeypatch.setattr(cache, "_facts_if_whole", lambda _: None)  # as under NFS's cache of missing names
    assert store.entry("tokens", "key", build) == (folder, {"by": "part"})


def test_an_old_draft_of_another_host_is_cleared_away(tmp_path):
    draft = tmp_path / f"cache/v1/tokens/{cache.digest('key')}.partial-other"
    draft.mkdir(parents=True)
    os.utime(draft, (0, 0))
    folder, _ = cache.Cache(tmp_path / "cache").entry("tokens", "key", lambda _: {})
    assert token_entries(tmp_path) == [folder]
