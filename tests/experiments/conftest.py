import pytest

from hydralm.experiments import sweep
from tests.experiments.support import run_here


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["hydralm"])  # `hydralm train` replaces it


@pytest.fixture
def trained(monkeypatch):
    """Jobs train in this process, and their orders are collected here."""
    orders = []

    def run(job, order, group):
        orders.append(order)
        run_here(job, order, group)

    monkeypatch.setattr(sweep, "run_apart", run)
    return orders


@pytest.fixture
def ordered(monkeypatch):
    """Jobs finish without training, and their orders are collected here."""
    orders = []

    def run(job, order, group):
        orders.append(order)
        job.record_end("finished")

    monkeypatch.setattr(sweep, "run_apart", run)
    return orders
