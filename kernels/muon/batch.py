"""The Triton backend: the launches of one step, for a batch of matrices of any shapes."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from hydralm.kernels.hardware import gpu_of
from hydralm.kernels.muon import passes, products
from hydralm.kernels.muon.reference import POLYNOMIALS, Part, Rule, Scalars
from hydralm.kernels.muon.table import BLOCK, blocks, tabulate

VECTOR = 4  # fp32 elements in the widest load
SUM_STEP = 256

Tiling = Callable[[int, int], Iterable[tuple[int, int]]]  # a matrix's tiles, from its rows and columns


def padded_elements(rows: int, columns: int) -> int:
    return blocks(rows) * blocks(columns) * BLOCK.value**2


class Batch:
    def __init__(self, parts: Sequence[Part], rule: Rule) -> None:
        # The longest products start first, so that no launch ends by waiting for one.
        self._parts = sorted(parts, key=lambda part: -max(part.weight.shape[1:]))  # also keeps them alive
        self._rule, self._device = rule, parts[0].weight.device
        self._table, self._stack_size, self._gram_size = tabulate(self._parts)
        self._vector = VECTOR if all(map(_is_aligned, parts)) else 1

        each = [part for part in self._parts for _ in range(len(part.weight))]
        self._shapes = [(part.weight.shape[1], part.weight.shape[2]) for part in each]
        decays = [part.weight_decay for part in each]
        self._weight_decays = torch.tensor(decays, dtype=torch.float32, device=self._device)
        self._blocks, self._strips = self._jobs(_blocks), self._jobs(_strips)
        self._gram_tiles, self._stack_tiles = self._jobs(_gram_tiles), self._jobs(_stack_tiles)
        self._block_bounds = self._bounds(blocks(rows) * blocks(columns) for rows, columns in self._shapes)
        self._strip_bounds = self._bounds(blocks(rows) for rows, _ in self._shapes for _ in range(2))

    def __call__(self, scalars: Scalars) -> None:
        lr, momentum, decay_scale, grad_scale, found_inf = scalars
        table, jobs, vector = self._table, self._blocks, self._vector
        with torch.cuda.device_of(table):
            stack, squares = self._empty(self._stack_size, self._rule.dtype), self._empty(len(jobs))
            passes.nesterov[(len(jobs),)](
                table, jobs, stack, squares, momentum, grad_scale, found_inf, vector
            )
            stack = self._orthogonalise(stack, self._sum(squares, self._block_bounds))
            sums = self._advance_variance(stack, found_inf)
            passes.descend[(len(jobs),)](
                table, jobs, stack, sums, self._weight_decays, lr, decay_scale, found_inf,
                self._rule.cautious, vector,
            )  # fmt: skip

    def _orthogonalise(self, x: Tensor, squared_norms: Tensor) -> Tensor:
        spare = torch.empty_like(x)
        gram, polynomial = x.new_empty(2, self._gram_size)
        options = _product_options(self._device)
        triangle, tiles = self._gram_tiles, self._stack_tiles
        symmetric = partial(products.symmetric_product[(len(triangle),)], self._table, triangle, **options)
        apply = partial(products.apply_polynomial[(len(tiles),)], self._table, tiles, **options)
        for index, (linear, cubic, quintic) in enumerate(POLYNOMIALS[self._rule.polynomial]):
            first = int(index == 0)
            symmetric(x, gram, squared_norms, cubic, quintic, from_gram=0, normalise=first)
            symmetric(gram, polynomial, squared_norms, cubic, quintic, from_gram=1, normalise=0)
            apply(polynomial, x, spare, squared_norms, linear, normalise=first)
            x, spare = spare, x
        return x

    def _advance_variance(self, stack: Tensor, found_inf: Tensor) -> Tensor | None:
        if self._rule.beta2 is None:
            return None
        jobs, bounds, forgetting = self._strips, self._strip_bounds, 1.0 - self._rule.beta2
        squares = self._empty(2 * len(jobs))
        passes.advance_variance[(len(jobs),)](
            self._table, jobs, stack, bounds, squares, forgetting, found_inf
        )
        return self._sum(squares, bounds)

    def _sum(self, values: Tensor, bounds: Tensor) -> Tensor:
        sums = self._empty(len(bounds) - 1)
        passes.sum_segments[(len(sums),)](values, bounds, sums, SUM_STEP)
        return sums

    def _empty(self, size: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(size, dtype=dtype, device=self._device)

    def _jobs(self, tiling: Tiling) -> Tensor:
        jobs = [(matrix, *tile) for matrix, shape in enumerate(self._shapes) for tile in tiling(*shape)]
        return torch.tensor(jobs, dtype=torch.int32, device=self._device)

    def _bounds(self, lengths: Iterable[int]) -> Tensor:
        return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=self._device)


def _product_options(device: torch.device) -> dict[str, int | None]:
    # With this many registers two programs share a Hopper multiprocessor, and hide each other's waits.
    return {"num_warps": 8, "num_stages": 3, "maxnreg": 128 if gpu_of(device).capability[0] == 9 else None}


def _is_aligned(part: Part) -> bool:
    views = part.weight, part.grad, part.momentum
    counts = (n for v in views for n in (v.data_ptr() // v.itemsize, v.stride(0), v.stride(1), v.shape[2]))
    return all(count % VECTOR == 0 for count in counts)


def _blocks(rows: int, columns: int) -> Iterable[tuple[int, int]]:
    return itertools.product(range(blocks(rows)), range(blocks(columns)))


def _strips(rows: int, columns: int) -> Iterable[tuple[int, int]]:
    return _blocks(rows, 1)


def _tiles(size: int) -> range:
    return range(-(-size // products.TILE.value))


def _gram_tiles(rows: int, columns: int) -> Iterable[tuple[int, int]]:
    return ((down, across) for down in _tiles(min(rows, columns)) for across in range(down + 1))


def _stack_tiles(rows: int, columns: int) -> Iterable[tuple[int, int]]:
    """Down first, so that programs that run together read the same columns of X."""
    return ((down, across) for across in _tiles(max(rows, columns)) for down in _tiles(min(rows, columns)))
