"""How the GPU kernels cut up a call.

A tile of q or k has `rows` rows: row t·R + r is rank r of token t of a *chunk*. Chunks make up a
*segment*, the work of one program; states are kept only between segments. The state's N axis is
handled as two *halves*, because by default only the first one rotates.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from hydralm.kernels.hardware import Gpu

RANKS = (1, 2, 4)
LARGEST_STATE_SIZE = 128
LARGEST_HEAD_DIM = 128
SMALLEST_DOT = 16
WALKED_ROWS = 16  # of a state, in one program of the walk along the row


class Launch(NamedTuple):
    num_warps: int
    num_stages: int


class Tuning(NamedTuple):
    rows: int
    segment: int  # tokens
    states: Launch = Launch(4, 3)
    values: Launch = Launch(4, 2)
    keys: Launch = Launch(4, 2)
    heads: Launch = Launch(4, 3)
    phases: Launch = Launch(4, 1)
    tma: bool = False


HOPPER = Tuning(rows=64, segment=256, tma=True)
# A third stage, where two programs still share a multiprocessor with it.
HOPPER_MIMO = HOPPER._replace(values=Launch(4, 3), keys=Launch(4, 3))
HOPPER_SISO = HOPPER._replace(segment=512, heads=Launch(4, 4))
AMPERE = Tuning(rows=32, segment=256)
FLOAT32 = Tuning(rows=16, segment=128, values=Launch(4, 1), keys=Launch(4, 1), heads=Launch(8, 1))


def tuning_for(gpu: Gpu, dtype: torch.dtype, rank: int, state_size: int, head_dim: int) -> Tuning:
    if dtype == torch.float32:
        return FLOAT32 if max(state_size, head_dim) > 32 else FLOAT32._replace(rows=64)
    if gpu.shared_memory < 200 * 1024:
        return AMPERE._replace(tma=gpu.capability >= (9, 0))
    if rank == 1:
        return HOPPER_SISO
    return HOPPER_MIMO if rank == 4 and head_dim <= 64 else HOPPER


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
    rows: int
    segment: int
    block: int = 64  # tokens that the kernels before and after the scans take at once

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

    @property
    def summed_tokens(self) -> int:
        """How many tokens one program sums over the heads."""
        return min(self.block, 4 * self.chunk)

    def padded_length(self, length: int) -> int:
        return (length + self.block - 1) // self.block * self.block

    def segments(self, length: int) -> int:
        return (length + self.segment - 1) // self.segment


def padded(size: int) -> int:
    return max(SMALLEST_DOT, 1 << (size - 1).bit_length())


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
