"""Random Mamba-3 problems, and their results by name."""

import dataclasses
import math
from dataclasses import dataclass

import torch

from hydralm.kernels.mamba3 import Mamba3Inputs, Mamba3State, Mamba3Weights, mamba3
from tests.support.numerics import DEVICE, assert_close, poisoned_memory


@dataclass(frozen=True)
class Shape:
    batch: int = 1
    length: int = 50
    rank: int = 2
    groups: int = 1
    state_size: int = 16
    heads: int = 1
    head_dim: int = 16
    angles: int = 4
    shared_angles: bool = False
    gate: bool = True
    norm: bool = False
    stateful: bool = False
    starts: tuple[int, ...] = ()  # the first tokens of the documents after the first
    pairing: str = "half"


BASE = Shape(batch=4, length=4096, rank=4, state_size=128, heads=32, head_dim=64, angles=32)


@dataclass
class Problem:
    inputs: Mamba3Inputs
    weights: Mamba3Weights
    state: Mamba3State | None
    doc_ids: torch.Tensor | None
    pairing: str

    def run(self, backend):
        options = {"pairing": self.pairing, "doc_ids": self.doc_ids, "state": self.state}
        return mamba3(self.inputs, self.weights, **options, backend=backend)

    def map(self, function):
        def apply(group):
            return group and type(group)(*(None if x is None else function(x) for x in group))

        groups = {name: apply(getattr(self, name)) for name in ("inputs", "weights", "state")}
        return dataclasses.replace(self, **groups)

    def tensors(self):
        return [x for x in (*self.inputs, *self.weights, *(self.state or ())) if x is not None]

    def with_inputs(self, **changes):
        return dataclasses.replace(self, inputs=self.inputs._replace(**changes))

    def results(self, backend, run=run):
        """Outputs, and under "d_" the gradients of a fixed random mixture of them."""
        problem = self.map(lambda x: x.detach().requires_grad_())
        leaves = {
            **problem.inputs._asdict(),
            **problem.weights._asdict(),
            **_named(problem.state, "initial_"),
        }
        leaves = {f"d_{name}": x for name, x in leaves.items() if x is not None}
        with poisoned_memory():
            y, final = run(problem, backend)
            outputs = {"y": y} | _named(final and final._replace(phase=final.phase.cos()), "final_")
            generator = torch.Generator(y.device).manual_seed(1)
            mixture = [
                torch.randn(x.shape, generator=generator, device=x.device).bfloat16().to(x.dtype)
                for x in outputs.values()
            ]
            gradients = torch.autograd.grad(
                [*outputs.values()], [*leaves.values()], mixture, allow_unused=True
            )
        return outputs | {name: x for name, x in zip(leaves, gradients, strict=True) if x is not None}

    def expected(self):
        return self.map(torch.Tensor.double).results("torch")


def _named(state, prefix):
    return {} if state is None else {prefix + name: x for name, x in state._asdict().items()}


def make(shape, dtype=torch.float32, device=DEVICE):
    """Values like a layer's: Δ of 0.001 to 1, so that some heads forget in a chunk and some never."""
    B, T, R, G, N, H, P, S = dataclasses.astuple(shape)[:8]

    def normal(*size, dtype=torch.float32):
        return torch.randn(size, device=device, dtype=dtype)

    dt = torch.exp(torch.linspace(math.log(0.1), math.log(0.003), H, device=device) + normal(B, T, H))
    inputs = Mamba3Inputs(
        q=normal(B, T, R, G, N, dtype=dtype),
        k=normal(B, T, R, G, N, dtype=dtype),
        v=normal(B, T, H, P, dtype=dtype),
        adt=-dt * (0.5 * normal(B, T, H)).exp(),
        dt=dt,
        trap=normal(B, T, H, dtype=dtype),
        angles=normal(B, T, 1 if shape.shared_angles else H, S, dtype=dtype),
        z=normal(B, T, H, P, dtype=dtype) if shape.gate else None,
    )
    v_up, z_up, down = (0.5 + 0.3 * normal(H, R, P) if R > 1 else None for _ in range(3))
    norm = 1 + 0.3 * normal(H, P) if shape.norm else None
    biases = (0.5 + 0.5 * normal(H, R, N) for _ in range(2))
    state = Mamba3State(normal(B, H, S), normal(B, H, P, N), normal(B, R, H, N), normal(B, H, P, dtype=dtype))
    doc_ids = None
    if shape.starts:
        # Ids alternate, so the third document has the first one's.
        position, starts = torch.arange(T, device=device), torch.tensor(shape.starts, device=device)
        doc_ids = ((position[:, None] >= starts).sum(1) % 2).int().expand(B, T)
    weights = Mamba3Weights(*biases, normal(H), v_up, z_up, down, norm)
    return Problem(inputs, weights, state if shape.stateful else None, doc_ids, shape.pairing)


def run_in_pieces(problem, lengths, backend):
    """Feed the tokens a few at a time, handing the state on. Pieces of one token take the step."""
    state, outputs = problem.state, []
    with torch.no_grad():
        for piece in zip(*(x.split(lengths, 1) for x in problem.inputs if x is not None), strict=True):
            y, state = dataclasses.replace(problem, inputs=Mamba3Inputs(*piece), state=state).run(backend)
            outputs.append(y)
    return torch.cat(outputs, 1), state


def assert_results_close(got, expected, output_tolerance, gradient_tolerance):
    for name, reference in expected.items():
        assert_close(
            got[name], reference, gradient_tolerance if name.startswith("d_") else output_tolerance, name
        )
