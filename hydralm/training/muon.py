"""Muon, for matrices, their logical parts and banks of them. PyTorch's own takes only whole 2-D ones."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from hydralm.kernels.muon import POLYNOMIALS, Part, Rule, Scalars, iteration_dtype, prepare, reference
from hydralm.kernels.muon.op import BATCH_ELEMENTS
from hydralm.kernels.muon.reference import ITERATIONS
from hydralm.parallel.tensors import shard_count

__all__ = ["BATCH_ELEMENTS", "ITERATIONS", "POLYNOMIALS", "Matrix", "Muon"]


class Matrix(NamedTuple):
    shard: Tensor  # this rank's plain fp32 tensor, with its .grad: [out, in] or [experts, out, in]
    whole: Tensor  # the parameter, a DTensor if sharded: a dense one by rows, a bank by whole experts
    parts: tuple[slice, ...] = (slice(None),)  # slices that cover `out`, each orthogonalised alone
    weight_decay: float = 0.0


class Muon:
    """Weights, gradients and state are updated in place, and must keep their addresses.

    `beta2` turns on NorMuon's running mean square for each output row. `cautious` decays a weight only
    where its update has the same sign.
    """

    def __init__(
        self,
        matrices: Sequence[Matrix],
        *,
        polynomial: str = "newton_schulz",
        beta2: float | None = None,
        cautious: bool = False,
        backend: str = "auto",
    ) -> None:
        if polynomial not in POLYNOMIALS:
            known = ", ".join(POLYNOMIALS)
            raise ValueError(f"{polynomial!r} is not a polynomial of Muon. Use one of: {known}.")
        if beta2 is not None and not 0 <= beta2 < 1:
            raise ValueError(f"Muon's beta2 must be at least 0 and below 1, not {beta2}")
        device = matrices[0].shard.device if matrices else torch.device("cpu")
        rule = Rule(iteration_dtype(device), polynomial, beta2, cautious)
        self.state: dict[Tensor, dict[str, Tensor]] = {}
        local: list[Part] = []
        by_rows = defaultdict(list)
        for matrix in matrices:
            part, whole, slices = self._add(matrix, rule), matrix.whole, _slices(matrix)
            if isinstance(whole, DTensor) and whole.dim() == 2 and shard_count(whole) > 1:
                layout = whole.shape, whole.device_mesh, whole.placements
                by_rows[layout, slices, matrix.weight_decay].append((whole, part))
            else:
                local += [part.select(rows=slice(*rows)) for rows in slices]

        self._updates = prepare(local, rule, backend)
        for (_, slices, _), group in by_rows.items():
            wholes, parts = zip(*group, strict=True)
            # Counted by the whole's size, so that every rank makes the same batches.
            count = max(1, BATCH_ELEMENTS // wholes[0].numel())
            for start in range(0, len(parts), count):
                batch = parts[start : start + count]
                self._updates.append(functools.partial(_update_gathered, batch, wholes[0], slices, rule))
        self._addresses = self._read_addresses()

    @torch.no_grad()
    def step(
        self, lr: Tensor, momentum: Tensor, decay_scale: Tensor, grad_scale: Tensor, found_inf: Tensor
    ) -> None:
        """Divide gradients by `grad_scale`, and do nothing if `found_inf`. All are fp32 device scalars."""
        if self._read_addresses() != self._addresses:
            raise RuntimeError("A weight, gradient or state of Muon was replaced. Write to them in place.")
        for update in self._updates:
            update(Scalars(lr, momentum, decay_scale, grad_scale, found_inf))

    def _add(self, matrix: Matrix, rule: Rule) -> Part:
        shard, shape = matrix.shard, tuple(matrix.whole.shape)
        if shard.dim() not in (2, 3) or shard.dtype != torch.float32:
            raise ValueError(f"Muon takes fp32 matrices and banks of them, not {shard.dtype} {shape}")
        if shard.grad is None:
            raise ValueError(f"Muon needs the gradient of its {shape} matrix to be allocated first")
        if shard in self.state:
            raise ValueError(f"Muon was given the same {shape} matrix twice")
        state = self.state[shard] = {"momentum": torch.zeros_like(shard)}
        if rule.beta2 is not None:
            state["variance"] = shard.new_zeros(*shard.shape[:-1], 1)
        weight, grad, momentum, *variance = (
            tensor.detach() if shard.dim() == 3 else tensor.detach()[None]
            for tensor in (shard, shard.grad, *state.values())
        )
        return Part(weight, grad, momentum, variance[0] if variance else None, matrix.weight_decay)

    def _read_addresses(self) -> list[int]:
        return [
            tensor.data_ptr()
            for shard, state in self.state.items()
            for tensor in (shard, shard.grad, *state.values())
            if tensor is not None
        ]


def _slices(matrix: Matrix) -> tuple[tuple[int, int, int], ...]:
    """The start, stop and step of each part that has rows."""
    out = matrix.whole.shape[-2]
    ranges = [rows for part in matrix.parts if (rows := range(out)[part])]
    covered = sorted(row for rows in ranges for row in rows)
    if covered != list(range(out)) or any(rows.step < 0 for rows in ranges):
        raise ValueError(f"The parts {matrix.parts} must cover each of {out} rows once, with positive steps")
    return tuple((rows.start, rows.stop, rows.step) for rows in ranges)


def _update_gathered(
    parts: Sequence[Part],
    whole: DTensor,
    slices: Sequence[tuple[int, int, int]],
    rule: Rule,
    scalars: Scalars,
) -> None:
    """For matrices sharded by rows: every rank orthogonalises them whole, and keeps its own rows."""
    variances = [part.variance for part in parts if part.variance is not None]
    updates = _gather_rows(reference.nesterov(parts, scalars), whole)
    variance = _gather_rows(torch.cat(variances), whole) if variances else None
    for bounds in slices:
        rows = slice(*bounds)
        own_variance = None if variance is None else variance[:, rows]
        updates[:, rows] = reference.precondition(updates[:, rows], own_variance, rule, scalars)
    if variance is not None:
        reference.copy_back(variances, _own_rows(variance, whole))
    reference.descend(parts, _own_rows(updates, whole), rule, scalars)


def _by_rows(whole: DTensor) -> list[Shard | Replicate]:
    return [Shard(1) if placement.is_shard() else Replicate() for placement in whole.placements]


def _gather_rows(stack: Tensor, whole: DTensor) -> Tensor:
    count, rows, columns = len(stack), len(whole), stack.shape[2]
    shape, stride = torch.Size([count, rows, columns]), (rows * columns, columns, 1)
    return DTensor.from_local(
        stack, whole.device_mesh, _by_rows(whole), shape=shape, stride=stride
    ).full_tensor()


def _own_rows(stack: Tensor, whole: DTensor) -> Tensor:
    everywhere = DTensor.from_local(stack, whole.device_mesh, [Replicate()] * whole.device_mesh.ndim)
    return everywhere.redistribute(placements=_by_rows(whole)).to_local()
