import pytest

import hydralm
from hydralm.cli import main
from tests.inference.support import ON_ANY_DEVICE


@pytest.fixture(scope="session")
def run(tmp_path_factory, runs):
    folder = tmp_path_factory.mktemp("run")
    runs.train(folder, "train.steps=20", *ON_ANY_DEVICE)
    return folder


@pytest.fixture(scope="session")
def bf16_run(tmp_path_factory, runs):
    folder = tmp_path_factory.mktemp("bf16_run")
    runs.train(folder, "train.steps=3", "model.moe.weights=bf16", *ON_ANY_DEVICE)
    return folder


@pytest.fixture(scope="session")
def export(tmp_path_factory, run):
    folder = tmp_path_factory.mktemp("export")
    main(["export", str(run), str(folder)])
    return folder


@pytest.fixture(scope="session")
def loaded(run):
    return hydralm.load(run)


@pytest.fixture
def command(capsys, monkeypatch, runs):
    """Runs `hydralm ...` and returns its standard output."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(runs.home))  # eval tokenises into the user's cache

    def run_command(*arguments):
        capsys.readouterr()
        main([str(argument) for argument in arguments])
        return capsys.readouterr().out

    return run_command


@pytest.fixture
def refusal(capsys, command):
    """Runs a command that must fail without output, and returns its message."""

    def run_command(*arguments):
        with pytest.raises(SystemExit) as stopped:
            command(*arguments)
        printed = capsys.readouterr()
        assert stopped.value.code and not printed.out
        return printed.err

    return run_command
