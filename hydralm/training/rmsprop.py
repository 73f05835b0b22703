"""Row-wise RMSprop for lookup tables. Without momentum, a row that no token read needs no update."""

from collections.abc import Mapping

import torch
from torch import Tensor

from hydralm.kernels.rmsprop import Scalars, Table, measure_rows, update


class RowRMSprop:
    """`decays` maps this rank's rows of each table to their weight decay. A `.grad` must keep its address."""

    def __init__(
        self, decays: Mapping[Tensor, float], beta: float, eps: float, backend: str = "auto"
    ) -> None:
        self._decays, self._beta, self._eps, self._backend = list(decays.values()), beta, eps, backend
        self._steps = torch.zeros(len(decays), device=next(iter(decays)).device)
        self._tables: list[Table] = []
        self.state: dict[Tensor, dict[str, Tensor]] = {}
        self.row_norms: dict[Tensor, Tensor] = {}
        for weight, step in zip(decays, self._steps, strict=True):
            assert weight.grad is not None
            norms, variance = (weight.new_zeros(len(weight), 1) for _ in range(2))
            self._tables.append(Table(weight.detach(), weight.grad, norms, variance))
            self.state[weight], self.row_norms[weight] = {"step": step, "variance": variance}, norms

    def measure(self) -> None:
        """Bring `row_norms` up to date with the gradients. `step` needs that first."""
        for table in self._tables:
            measure_rows(table, self._backend)

    def step(self, lr: Tensor, grad_scale: Tensor, found_inf: Tensor) -> None:
        """Divide gradients by `grad_scale`, and do nothing if `found_inf`. All are fp32 device scalars."""
        self._steps += 1 - found_inf
        corrections = 1 - self._beta**self._steps
        for table, decay, correction in zip(self._tables, self._decays, corrections, strict=True):
            if decay:
                table.weight.mul_(1 - lr * decay * (1 - found_inf))
            scalars = Scalars(lr, correction, grad_scale, found_inf)
            update(table, scalars, self._beta, self._eps, self._backend)
