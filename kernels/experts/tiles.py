"""Tile sizes for the grouped kernels."""

from typing import NamedTuple

import torch
from torch import Tensor

from hydralm.kernels.hardware import gpu_of


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    parts: int = 1  # the runs of rows in which a finished tile is written
    registers: int | None = None  # a cap, so that two programs share a multiprocessor

    @property
    def arguments(self) -> dict[str, int | None]:
        sizes = {"TILE_M": self.rows, "TILE_N": self.outputs, "TILE_K": self.inputs}
        return {**sizes, "num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}


class Tiles(NamedTuple):
    swiglu_forward: Tile
    swiglu_backward: Tile
    linear: Tile
    weight_gradient: Tile


HOPPER_DENSE = Tiles(
    swiglu_forward=Tile(256, 128, 64, 8, 4, parts=2),
    swiglu_backward=Tile(128, 128, 64, 8, 3, parts=4, registers=128),
    linear=Tile(256, 128, 64, 8, 4, parts=2),
    weight_gradient=Tile(64, 128, 256, 8, 5),
)
HOPPER_MXFP4 = Tiles(
    swiglu_forward=Tile(128, 128, 64, 4, 4, parts=2),
    swiglu_backward=Tile(128, 128, 64, 8, 3, parts=4, registers=128),
    linear=Tile(128, 128, 64, 4, 4, parts=2),
    weight_gradient=Tile(64, 128, 256, 8, 5),
)
AMPERE = Tiles(
    swiglu_forward=Tile(128, 128, 64, 8, 3),
    swiglu_backward=Tile(128, 64, 64, 8, 3),
    linear=Tile(128, 128, 64, 8, 3),
    weight_gradient=Tile(32, 128, 128, 8, 5),
)
FEW_ROWS = Tiles(*[Tile(32, 64, 128, 4, 4)] * 4)
# fp32 has no tensor cores to feed. It is for checking.
FLOAT32 = Tiles(*[Tile(32, 64, 64, 8, 2)] * 4)


def tiles_for(x: Tensor, packed: bool, rows_an_expert: int) -> Tiles:
    if x.dtype == torch.float32:
        return FLOAT32
    if rows_an_expert <= FEW_ROWS.linear.rows:
        return FEW_ROWS
    if gpu_of(x.device).capability[0] != 9:
        return AMPERE
    return HOPPER_MXFP4 if packed else HOPPER_DENSE
