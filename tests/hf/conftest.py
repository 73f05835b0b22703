import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import hydralm.hf  # noqa: F401
from tests.hf.support import exported, offline, trained_run  # noqa: F401
from tests.inference.conftest import command, refusal  # noqa: F401


@pytest.fixture(scope="session")
def run(runs):
    return trained_run(runs)


@pytest.fixture(scope="session")
def folder(run):
    return exported(run)


@pytest.fixture
def model(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


@pytest.fixture(scope="session")
def tokenizer(folder):
    return AutoTokenizer.from_pretrained(folder)
