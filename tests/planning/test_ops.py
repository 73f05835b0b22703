"""The table of ops agrees with the ops themselves, and takes a plugin's."""

import dataclasses
import operator

import pytest
import torch

import hydralm.layers  # noqa: F401  (it defines the operators that only layers call)
from hydralm.kernels.registry import OPS
from hydralm.ops import BackendError, register_op

META = torch.device("meta")
SHAPES = {
    "mhc": {"n": 4, "width": 1024, "kind": "dynamic"},
    "mamba3": {"rank": 4, "state_size": 128, "head_dim": 64},
    "m2rnn": {"key_dim": 64, "value_dim": 16},
    "attention": {"head_dim": 128},
    "experts": {"experts": 32, "width": 1024, "hidden": 512, "weights": "mxfp4"},
    "loss": {"width": 64, "vocab_size": 256, "cap": None},
}


@pytest.mark.parametrize("name", SHAPES)
def test_an_op_lists_the_backends_that_it_chooses_from(name):
    op, shape = OPS[name], SHAPES[name]
    assert op.select("auto", torch.device("cpu"), torch.float32, shape).backend == "torch"
    with pytest.raises(BackendError, match=f"Use one of: auto, torch, {', '.join(op.backends)}[.]"):
        op.select("unknown", META, torch.bfloat16, shape)


def test_every_cost_belongs_to_an_operator_that_exists():
    for name in (name for op in OPS.values() for name in op.costs):
        assert operator.attrgetter(name.replace("::", "."))(torch.ops).overloads()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"backends": ("other",)}, "already registered as 'loss'"),
        ({"name": "my.op"}, "must be a Python identifier"),
        ({"name": "mine", "backends": ("torch",)}, "only its GPU backends"),
    ],
)
def test_an_op_with_a_bad_or_taken_name_is_refused(change, message):
    before = dict(OPS)
    with pytest.raises(ValueError, match=message):
        register_op(dataclasses.replace(OPS["loss"], **change))
    assert before == OPS
