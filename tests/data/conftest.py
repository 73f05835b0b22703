import socket

import pytest

from hydralm.data import DataConfig, prepare
from tests.data.support import VOCAB_SIZE


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    """Attempts are recorded as well as refused, since `datasets` swallows some errors."""
    attempts = []

    def refuse(*address, **_):
        attempts.append(address)
        raise OSError("These tests have no network.")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    yield
    assert not attempts


@pytest.fixture
def prepared(tmp_path):
    def run(path=None, kind="files", given=None, **settings):
        path = path and str(path)
        config = DataConfig(kind=kind, path=path, cache_dir=str(tmp_path / "cache"), **settings)
        return prepare(config, VOCAB_SIZE, given)

    return run
