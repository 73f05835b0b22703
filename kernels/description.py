"""How an op describes itself: its backends, example inputs that check them, and its cost."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hydralm.kernels.backend import Choice

Shape = Mapping[str, Any]  # the sizes and options with which a model calls an op
Tensors = Mapping[str, Tensor]


@dataclass(frozen=True)
class MicroBatch:
    """Makes random operands. Activations begin with the axes [rows, seq_len], and weights are fp32."""

    rows: int
    seq_len: int
    device: torch.device
    dtype: torch.dtype
    boundaries: float = 4  # the mean number of places in a row where a new document starts

    def noise(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(self.rows, self.seq_len, *shape, device=self.device, dtype=dtype or self.dtype)

    def activation(self, *shape: int) -> Tensor:
        return self.noise(*shape).requires_grad_()

    def weight(self, *shape: int, std: float, mean: float = 0.0) -> Tensor:
        return torch.normal(mean, std, shape, device=self.device).requires_grad_()

    def doc_ids(self) -> Tensor:
        starts = torch.rand(self.rows, self.seq_len, device=self.device) < self.boundaries / self.seq_len
        return starts.cumsum(1).int()


@dataclass(frozen=True)
class Case:
    """One call of an op. Its reference is `run` on the torch backend, in higher precision.

    Given `d_output`, the gradient of every tensor that requires one is checked too.
    """

    name: str
    gpu_backends: tuple[str, ...]
    run: Callable[[Tensors, str], Tensor]  # takes `rows` and `weights` together, and a backend
    rows: Tensors  # the result has their first axis too, or is a sum over it
    weights: Tensors = field(default_factory=dict)
    d_output: Tensor | None = None
    exact: bool = False  # every backend must give the same bytes
    widens: bool = True  # if not, the reference is in the same precision


class Efficiency(NamedTuple):
    """How fast a kernel runs on an H100. The slowest of these three limits sets its time."""

    flops: float = 0.78  # the share of the datasheet's that it reaches
    bandwidth: float = 0.85  # the same, counting only its operands' and results' bytes
    serial_step_seconds: float = 0.0


class Work(NamedTuple):
    """What a fake kernel does not tell: how fast the real one runs, and its temporary memory."""

    efficiency: Efficiency = Efficiency()
    flops: int = 0
    scratch: int = 0  # bytes
    serial_steps: int = 0  # that no amount of parallel hardware shortens
    launches: int = 1


@dataclass(frozen=True)
class Op:
    name: str  # its key under `kernels.`
    backends: tuple[str, ...]  # its GPU backends, fastest first
    select: Callable[[str, torch.device, torch.dtype, Shape], Choice]  # resolves the requested backend
    cases: Callable[[Shape, MicroBatch], Iterable[Case]]
    # By the name of a PyTorch operator, "namespace::name". Each takes the FLOPs that PyTorch counts for
    # a call and then the call's arguments, whose tensors have only shapes and dtypes.
    costs: Mapping[str, Callable[..., Work]] = field(default_factory=dict)
