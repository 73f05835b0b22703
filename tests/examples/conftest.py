import importlib
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "gated_deltanet"


@pytest.fixture(scope="module")
def plugin():
    """The example's package, importable but not installed."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLE)
        yield importlib.import_module("gated_deltanet")
