import math

import pytest
import torch
import torch.nn.functional as F

from hydralm.kernels.mamba3 import Mamba3Inputs, Mamba3State, Mamba3Weights, mamba3
from tests.support import vectors
from tests.support.hopper import needs_hopper
from tests.support.interpreter import quick_interpreter  # noqa: F401
from tests.support.numerics import assert_close, poisoned_memory
from tests.support.vectors import doc_ids_of

pytestmark = pytest.mark.usefixtures("quick_interpreter")

BACKENDS = ["torch", "triton"]


def check_case(case, backend, op=mamba3):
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
        y, final = op(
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


def in_tiles_of_64(x, weights, *, pairing, state, **options):
    """The same function in bf16, with zeros added to N and copies to P, which leave the norm as it is."""
    size, width = x.q.shape[-1], x.v.shape[-1]
    pieces = 2 if pairing == "half" else 1

    def padded(keys):
        return F.pad(keys.unflatten(-1, (pieces, -1)), (0, (64 - size) // pieces)).flatten(-2)

    def cut(keys):
        return keys.unflatten(-1, (pieces, -1))[..., : size // pieces].flatten(-2)

    def copied(values):
        return None if values is None else values.tile(64 // width)

    q, k, v = padded(x.q).bfloat16(), padded(x.k).bfloat16(), copied(x.v).bfloat16()
    x = x._replace(q=q, k=k, v=v, z=None if x.z is None else copied(x.z).bfloat16())
    weights = Mamba3Weights(*map(padded, weights[:2]), weights.skip, *map(copied, weights[3:]))
    state = state and Mamba3State(
        state.phase, padded(copied(state.h.mT).mT), padded(state.k), copied(state.v)
    )
    y, final = mamba3(x, weights, pairing=pairing, state=state, **options)
    final = final and Mamba3State(final.phase, cut(final.h)[:, :, :width], cut(final.k), final.v[..., :width])
    return y[..., :width].float(), final


@pytest.fixture
def bf16_bounds(monkeypatch):
    def assert_matches(got, expected, name):
        assert_close(got, expected, 2e-2 if name.startswith("grad") else 1e-2, name)

    monkeypatch.setattr(vectors, "assert_matches", assert_matches)


@needs_hopper
@pytest.mark.vectors(file="mamba3_siso", backends=["cuda"])
def test_siso_vectors_in_bf16(case, backend, bf16_bounds):
    check_case(case, backend, in_tiles_of_64)


@needs_hopper
@pytest.mark.vectors(file="mamba3_mimo", backends=["cuda"])
def test_mimo_vectors_in_bf16(case, backend, bf16_bounds):
    check_case(case, backend, in_tiles_of_64)
