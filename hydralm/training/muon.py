"""Muon, for matrices and for banks of them. PyTorch's own takes only 2-D parameters."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

# The quintic iteration of Jordan et al. (2024), which takes singular values to about 1 in five steps.
COEFFICIENTS = (3.4445, -4.7750, 2.0315)
ITERATIONS = 5
# Updates are scaled to AdamW's typical RMS (Liu et al., 2025), so one learning rate serves both.
UPDATE_RMS = 0.2
BATCH_ELEMENTS = 2**26


def orthogonalise(matrices: Tensor) -> Tensor:
    """Approximately U·Vᵀ for each U·S·Vᵀ in a [count, rows, columns] stack."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    x = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)
    x = x.bfloat16() if x.is_cuda else x
    linear, cubic, quintic = COEFFICIENTS
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x


class Muon(torch.optim.Optimizer):
    """Like the fused AdamW, `step` divides gradients by `grad_scale` and does nothing if `found_inf`."""

    grad_scale: Tensor
    found_inf: Tensor

    def __init__(
        self,
        groups: Iterable[dict[str, Any]],
        lr: float,
        momentum: float,
        wholes: Mapping[Tensor, Tensor] | None = None,
    ) -> None:
        """`wholes` gives, for a parameter that is only this rank's shard, the DTensor it belongs to."""
        self._wholes = wholes or {}
        super().__init__(groups, {"lr": lr, "momentum": momentum, "weight_decay": 0.0})
        for group in self.param_groups:
            for parameter in group["params"]:
                self.state[parameter]["momentum"] = torch.zeros_like(parameter)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        healthy = self.found_inf == 0
        for group in self.param_groups:
            lr, forgetting = group["lr"] * healthy, (1 - group["momentum"]) * healthy
            for parameters in self._batches(group["params"]):
                whole = self._wholes.get(parameters[0], parameters[0])
                grads = torch.stack([parameter.grad for parameter in parameters])  # type: ignore[misc]
                grads = torch.where(healthy, grads / self.grad_scale, 0.0)
                momenta = [self.state[parameter]["momentum"] for parameter in parameters]
                blended = torch.stack(momenta).lerp_(grads, forgetting)
                torch._foreach_copy_(momenta, blended.unbind())

                nesterov = grads.lerp_(blended, group["momentum"])
                direction = _direction(nesterov, whole)
                steps = torch.mul(
                    direction.float(), lr * UPDATE_RMS * max(whole.shape[-2:]) ** 0.5, out=nesterov
                )
                torch._foreach_mul_(parameters, 1 - lr * group["weight_decay"])
                torch._foreach_sub_(parameters, steps.unbind())

    def _batches(self, parameters: list[Tensor]) -> Iterator[list[Tensor]]:
        """Parameters of one shape go through the iteration together, as far as memory allows."""
        by_shape = defaultdict(list)
        for parameter in parameters:
            by_shape[self._wholes.get(parameter, parameter).shape].append(parameter)
        for shape, equals in by_shape.items():
            size = max(1, BATCH_ELEMENTS // shape.numel())
            yield from (equals[start : start + size] for start in range(0, len(equals), size))


def _direction(updates: Tensor, whole: Tensor) -> Tensor:
    """Banks are sharded by whole experts, but a dense matrix by rows, which must be gathered first."""
    if not isinstance(whole, DTensor) or whole.dim() > 2:
        return orthogonalise(updates.flatten(0, -3)).reshape(updates.shape)
    mesh, (rows, columns) = whole.device_mesh, whole.shape
    by_rows = [Shard(1) if placement.is_shard() else placement for placement in whole.placements]
    shape, stride = torch.Size([len(updates), rows, columns]), (rows * columns, columns, 1)
    gathered = DTensor.from_local(updates, mesh, by_rows, shape=shape, stride=stride).full_tensor()
    everywhere = DTensor.from_local(orthogonalise(gathered), mesh, [Replicate()] * mesh.ndim)
    return everywhere.redistribute(placements=by_rows).to_local()
