"""Oracle vectors as tests: one for each case in a file and each backend.

    @pytest.mark.vectors(file="m2rnn", backends=["torch", "triton", "cuda"])
    def test_m2rnn_vectors(case, backend): ...

The case's tensors are on the GPU if there is one. Without one, "triton" runs in the interpreter
and "cuda" is skipped, unless the marker says `emulated=True`.
tests/vectors/README.md describes the format.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

from tests.support.numerics import DEVICE

TOLERANCE = 1e-4


@dataclass(frozen=True)
class Case:
    path: Path
    name: str

    @property
    def options(self):
        with safe_open(self.path, "pt") as file:
            return json.loads((file.metadata() or {}).get(self.name, "{}"))

    def tensors(self, group):
        """Fresh copies of one group: "in", "param", "out" or "grad"."""
        return self._read(f"{self.name}.{group}.")

    def leaves(self, group="in"):
        """The same, with the floating-point tensors asking for gradients."""
        return {name: t.requires_grad_(t.is_floating_point()) for name, t in self.tensors(group).items()}

    def check_outputs(self, outputs):
        """Every output that the case records must be given, and match."""
        for name, expected in self.tensors("out").items():
            assert_matches(outputs[name], expected, f"out.{name}")

    def check_gradients(self, y, leaves):
        """Backpropagate grad_out from y, and compare every gradient that the case records."""
        expected = self.tensors("grad")
        if not expected:
            return
        grad_out = self._read(f"{self.name}.grad_out")[""]
        grads = torch.autograd.grad(y, [leaves[name] for name in expected], grad_out, materialize_grads=True)
        for name, grad in zip(expected, grads, strict=True):
            assert_matches(grad, expected[name], f"grad.{name}")

    def _read(self, prefix):
        with safe_open(self.path, "pt") as file:
            keys = [key for key in file.keys() if key.startswith(prefix)]  # noqa: SIM118
            return {key.removeprefix(prefix): file.get_tensor(key).to(DEVICE, copy=True) for key in keys}


def assert_matches(got, expected, name):
    assert got.shape == expected.shape, f"{name}: shape {tuple(got.shape)}, not {tuple(expected.shape)}"
    error = (got.detach().double() - expected.double()).abs().max().item()
    scale = expected.abs().max().item()
    assert error <= TOLERANCE * scale, f"{name}: off by {error:.3g} where values reach {scale:.3g}"


def doc_ids_of(cu_seqlens):
    """[1, tokens] int32 document ids from running totals, or None for an unpacked case."""
    if cu_seqlens is None:
        return None
    lengths = cu_seqlens.diff().long()
    return torch.arange(len(lengths), device=lengths.device).repeat_interleave(lengths).int()[None]


def cases_in(path):
    with safe_open(path, "pt") as file:
        return [Case(path, name) for name in sorted({key.split(".")[0] for key in file.keys()})]  # noqa: SIM118


def parametrize_vector_test(metafunc):
    marker = metafunc.definition.get_closest_marker("vectors")
    if marker is None or "file" not in marker.kwargs:
        return
    path = metafunc.config.getoption("--vectors") / f"{marker.kwargs['file']}.safetensors"
    metafunc.parametrize("case", cases_in(path) if path.exists() else [], ids=lambda case: case.name)
    backends = marker.kwargs["backends"]
    needs_gpu = () if marker.kwargs.get("emulated") else pytest.mark.gpu
    metafunc.parametrize(
        "backend", [pytest.param(name, marks=needs_gpu if name == "cuda" else ()) for name in backends]
    )
