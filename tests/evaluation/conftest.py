import pytest

import hydralm
from tests.hf.support import offline, trained_run  # noqa: F401
from tests.inference.conftest import command, refusal  # noqa: F401


@pytest.fixture(scope="session")
def run(runs):
    return trained_run(runs)


@pytest.fixture(scope="session")
def loaded(run):
    return hydralm.load(run, "cpu")
