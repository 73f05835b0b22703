"""Muon's update in plain PyTorch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hydralm.common.torch_internals import foreach_copy_

Quintic = tuple[float, float, float]  # a, b and c take a singular value s to a·s + b·s³ + c·s⁵

ITERATIONS = 5
# Amsel et al. (2025), Algorithm 1. Each is applied to s / 1.01, so that rounding cannot carry a singular
# value out of the range that it was fitted to.
SAFETY = 1.01
POLAR_EXPRESS = (
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
)
# The paper also divides its input by the safety factor, so the first quintic has it twice.
MARGINS = (SAFETY**2, SAFETY, SAFETY, SAFETY, SAFETY)
POLYNOMIALS: dict[str, tuple[Quintic, ...]] = {
    "newton_schulz": ((3.4445, -4.7750, 2.0315),) * ITERATIONS,  # Jordan et al. (2024)
    "polar_express": tuple(
        (a / margin, b / margin**3, c / margin**5)
        for (a, b, c), margin in zip(POLAR_EXPRESS, MARGINS, strict=True)
    ),
}
# Updates are scaled to AdamW's typical RMS (Liu et al., 2025), so one learning rate serves both.
UPDATE_RMS = 0.2
# These keep a matrix or a row of zeros finite.
NORM_EPS = 1e-12
VARIANCE_FLOOR = 1e-10
SQUARES_FLOOR = 1e-30


class Part(NamedTuple):
    """fp32 views [count, rows, columns] of matrices that are each orthogonalised alone."""

    weight: Tensor
    grad: Tensor
    momentum: Tensor
    variance: Tensor | None  # [count, rows, 1], for NorMuon
    weight_decay: float

    def select(self, matrices: slice = slice(None), rows: slice = slice(None)) -> "Part":
        weight, grad, momentum = (view[matrices, rows] for view in (self.weight, self.grad, self.momentum))
        variance = None if self.variance is None else self.variance[matrices, rows]
        return Part(weight, grad, momentum, variance, self.weight_decay)


class Rule(NamedTuple):
    dtype: torch.dtype  # of the iteration
    polynomial: str = "newton_schulz"
    beta2: float | None = None
    cautious: bool = False


class Scalars(NamedTuple):
    """What changes between steps, on the device, since a CUDA graph would freeze a number."""

    lr: Tensor
    momentum: Tensor
    decay_scale: Tensor
    grad_scale: Tensor
    found_inf: Tensor

    def unless_skipped(self, value: Tensor) -> Tensor:
        return torch.where(self.found_inf == 0, value, 0.0)


def iteration_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "cpu" else torch.bfloat16


def update(parts: Sequence[Part], rule: Rule, scalars: Scalars) -> None:
    """One step, in place, for parts with equal rows, columns and weight decay."""
    variances = [part.variance for part in parts if part.variance is not None]
    variance = torch.cat(variances) if variances else None
    steps = precondition(nesterov(parts, scalars), variance, rule, scalars)
    if variance is not None:
        copy_back(variances, variance)
    descend(parts, steps, rule, scalars)


def nesterov(parts: Sequence[Part], scalars: Scalars) -> Tensor:
    """Advance the momenta, and return the stack of the gradients blended with them."""
    grads = scalars.unless_skipped(torch.cat([part.grad for part in parts]).div_(scalars.grad_scale))
    momenta = [part.momentum for part in parts]
    advanced = torch.cat(momenta).lerp_(grads, scalars.unless_skipped(1 - scalars.momentum))
    copy_back(momenta, advanced)
    return grads.lerp_(advanced, scalars.momentum)


def precondition(updates: Tensor, variance: Tensor | None, rule: Rule, scalars: Scalars) -> Tensor:
    """The steps at a learning rate of 1. With `rule.beta2`, this advances `variance` in place."""
    steps = orthogonalise(updates, rule.polynomial, rule.dtype).to(updates.dtype)
    if variance is not None and rule.beta2 is not None:
        squares = steps.square().mean(-1, keepdim=True)
        variance.lerp_(squares, scalars.unless_skipped(squares.new_full((), 1 - rule.beta2)))
        floored = variance.clamp(min=VARIANCE_FLOOR)
        before, after = squares.sum(1, keepdim=True), (squares / floored).sum(1, keepdim=True)
        steps *= floored.rsqrt() * (before / after.clamp(min=SQUARES_FLOOR)).sqrt()
    return steps.mul_(UPDATE_RMS * max(updates.shape[1:]) ** 0.5)


def orthogonalise(
    matrices: Tensor, polynomial: str = "newton_schulz", dtype: torch.dtype | None = None
) -> Tensor:
    """Approximately U·Vᵀ for each U·S·Vᵀ in a [count, rows, columns] stack."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT, polynomial, dtype).mT
    x = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + NORM_EPS)
    x = x.to(dtype or iteration_dtype(x.device))
    for linear, cubic, quintic in POLYNOMIALS[polynomial]:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x


def descend(parts: Sequence[Part], steps: Tensor, rule: Rule, scalars: Scalars) -> None:
    """Decay the weights and subtract `steps` from them, at the learning rate."""
    weights = [part.weight for part in parts]
    stack = torch.cat(weights)
    kept = 1 - scalars.unless_skipped(scalars.lr * parts[0].weight_decay * scalars.decay_scale)
    stack *= torch.where(steps * stack >= 0, kept, 1.0) if rule.cautious else kept
    copy_back(weights, stack.addcmul_(steps, scalars.unless_skipped(scalars.lr), value=-1))


def copy_back(views: list[Tensor], stack: Tensor) -> None:
    """The inverse of `torch.cat(views)`."""
    foreach_copy_(views, stack.split([len(view) for view in views]))
