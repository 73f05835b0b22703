"""How the GPU kernels cut up a call.

A tile of q or k has `rows` rows: row t·R + r is rank r of token t of a *chunk*. Chunks make up a
*segment*, the work of one program; states are kept only between segments. The state's N axis is
handled as two *halves*, because by default only the first one rotates.
"""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

import torch

from hydralm.kernels.hardware import Gpu

RANKS = (1, 2, 4)
LARGEST_STATE_SIZE = 128
LARGEST_HEAD_DIM = 128
SMALLEST_DOT = 16


class Launch(NamedTuple):
    num_warps: int
    num_stages: int


@dataclass(frozen=True)
class Tuning:
    rows: int
    segment: int  # tokens
    carry: Launch
    values: Launch
    keys: Launch
    tma: bool = False


HOPPER = Tuning(rows=64, segment=256, carry=Launch(4, 4), values=Launch(4, 2), keys=Launch(4, 2), tma=True)
AMPERE = Tuning(rows=32, segment=256, carry=Launch(4, 3), values=Launch(4, 2), keys=Launch(4, 2))
FLOAT32 = Tuning(rows=16, segment=128, carry=Launch(4, 2), values=Launch(4, 1), keys=Launch(4, 1))


@dataclass(frozen=True)
class Plan:
    """Everything that the kernels know when they are compiled; neither batch nor length is in it."""

    rank: int
    heads: int
    groups: int
    head_dim: int
    angles: int
    half: int  # N / 2, padded
    normalize: bool
    exact: bool  # fp32: no approximate instructions
    tuning: Tuning
    block: int = 64  # tokens that the kernels before and after the scans take at once

    @property
    def rows(self) -> int:
        return self.tuning.rows

    @property
    def segment(self) -> int:
        return self.tuning.segment

    @property
    def chunk(self) -> int:
        return self.rows // self.rank

    @property
    def width(self) -> int:
        """P, padded."""
        return padded(self.head_dim)

    @property
    def turning(self) -> int:
        """How many columns of N rotate: one half or both."""
        return self.half if 2 * self.angles <= self.half else 2 * self.half

    def padded_length(self, length: int) -> int:
        return (length + self.block - 1) // self.block * self.block

    def segments(self, length: int) -> int:
        return (length + self.segment - 1) // self.segment


def padded(size: int) -> int:
    return max(SMALLEST_DOT, 1 << (size - 1).bit_length())


def tuning_for(gpu: Gpu, dtype: torch.dtype, state_size: int, head_dim: int) -> Tuning:
    if dtype == torch.float32:
        return FLOAT32 if max(state_size, head_dim) > 32 else dataclasses.replace(FLOAT32, rows=64)
    if gpu.shared_memory >= 200 * 1024:
        return HOPPER
    return dataclasses.replace(AMPERE, tma=gpu.capability >= (9, 0))


def obstacle(dtype: torch.dtype, rank: int, state_size: int, head_dim: int) -> str | None:
    """Why the kernels cannot take these sizes, if they cannot."""
    if dtype not in (torch.bfloat16, torch.float32):
        return f"needs bfloat16 or float32, not {dtype}"
    if rank not in RANKS:
        return f"needs rank 1, 2 or 4, not {rank}"
    if state_size > LARGEST_STATE_SIZE:
        return f"needs a state size of at most {LARGEST_STATE_SIZE}, not {state_size}"
    if head_dim > LARGEST_HEAD_DIM:
        return f"needs a head width of at most {LARGEST_HEAD_DIM}, not {head_dim}"
    return None
