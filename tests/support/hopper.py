"""Marks for the tests of backends that only Hopper runs."""

import pytest

from hydralm.kernels.hardware import gpu_of
from tests.support.numerics import DEVICE

needs_hopper = pytest.mark.skipif(gpu_of(DEVICE).capability != (9, 0), reason="needs a Hopper GPU")
GPU_BACKENDS = ["triton", pytest.param("cuda", marks=needs_hopper)]
