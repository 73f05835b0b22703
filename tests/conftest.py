import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

# Triton reads this when it is imported, so it comes before any test module.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

pytest.register_assert_rewrite("tests.support")
import hydralm.model.megatron  # noqa: E402, F401  (tests import Megatron too, which may need its help)
from tests.support.vectors import parametrize_vector_test  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--vectors",
        type=Path,
        default=Path(__file__).parent / "vectors",
        metavar="DIR",
        help="the folder of oracle vectors that `-m vectors` checks; write --vectors=DIR, since pytest takes "
        "a separate DIR for a folder of tests and then never reads this file",
    )


def pytest_configure(config):
    if not any((vectors := config.getoption("--vectors")).glob("*.safetensors")):
        raise pytest.UsageError(f"--vectors={vectors} holds no .safetensors files.")
    if config.getoption("dist", "no") == "load":
        config.option.dist = "loadfile"  # the tests of a file share trained runs


def pytest_generate_tests(metafunc):
    parametrize_vector_test(metafunc)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def gpu_memory_returned():
    """Workers share the GPU, and a few tests take most of it."""
    yield
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    from tests.support.runs import Runs

    return Runs(tmp_path_factory.mktemp("runs"))
