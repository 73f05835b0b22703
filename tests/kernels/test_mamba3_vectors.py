import math

import pytest
import torch

from hydralm.kernels.mamba3 import Mamba3Inputs, Mamba3State, Mamba3Weights, mamba3
from tests.support.interpreter import quick_interpreter  # noqa: F401
from tests.support.numerics import poisoned_memory
from tests.support.vectors import doc_ids_of

pytestmark = pytest.mark.usefixtures("quick_interpreter")

BACKENDS = ["torch", "triton"]


def check_case(case, backend):
    leaves = case.leaves()
    given = dict(leaves)
    siso = given["Q"].dim() == 4
    if siso:
        for name, rank_axis in {"Q": 2, "K": 2, "Q_bias": 1, "K_bias": 1, "k0": 1}.items():
            if name in given:
                given[name] = given[name].unsqueeze(rank_axis)
    scalars = (given[name].mT for name in ("ADT", "DT", "Trap"))
    inputs = Mamba3Inputs(given["Q"], given["K"], given["V"], *scalars, given["Angles"], given.get("Z"))
    weight_names = ("Q_bias", "K_bias", "D", "MIMO_V", "MIMO_Z", "MIMO_Out", "norm_weight")
    weights = Mamba3Weights(*(given.get(name) for name in weight_names))

    (B, _, R, _, N), (H, P), S = inputs.q.shape, inputs.v.shape[2:], inputs.angles.shape[3]
    shapes = {"angle0": (B, H, S), "ssm0": (B, H, P, N), "k0": (B, R, H, N), "v0": (B, H, P)}
    state = Mamba3State(*(given.get(name, inputs.v.new_zeros(shape)) for name, shape in shapes.items()))
    expected = case.tensors("out")
    stateful = shapes.keys() & given.keys() or expected.keys() - {"y"}

    with poisoned_memory():
        y, final = mamba3(
            inputs,
            weights,
            pairing=case.options["pairing"],
            doc_ids=doc_ids_of(given.get("cu_seqlens")),
            state=state if stateful else None,
            backend=backend,
        )
        outputs = {"y": y}
        if stateful:
            whole_turns = torch.round((expected.get("angle", final.phase) - final.phase) / math.tau)
            angle, k = final.phase + math.tau * whole_turns, final.k[:, 0] if siso else final.k
            outputs |= {"angle": angle, "ssm": final.h, "k": k, "v": final.v}
        case.check_outputs(outputs)
        case.check_gradients(y, leaves)


@pytest.mark.vectors(file="mamba3_siso", backends=BACKENDS)
def test_siso_vectors(case, backend):
    check_case(case, backend)


@pytest.mark.vectors(file="mamba3_mimo", backends=BACKENDS)
def test_mimo_vectors(case, backend):
    check_case(case, backend)
