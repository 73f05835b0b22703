"""Buffers and launches of the CUDA backend, csrc/mamba3_*. `gpu.py` describes the operands.

A row of one head is cut into *parts* of whole segments, one for each block, and only into as many as
fill the GPU: the states between parts take a pass of their own.
"""

import ctypes
import functools
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hydralm.kernels import nvrtc
from hydralm.kernels.column_sums import column_sums
from hydralm.kernels.hardware import gpu_of
from hydralm.kernels.mamba3.plan import RANKS, Plan
from hydralm.kernels.nvrtc import Kernel

ARCHITECTURE = "sm_90a"
SIDE, THREADS, WARPS = 64, 128, 4
OUTPUTS, QUERIES, KEYS = range(3)
FACTORS = 6  # numbers for each token
SUMMED_CHUNKS = 4
LARGEST_CLUSTER = 4  # which still fills every multiprocessor
SUMMING_BLOCKS = 4  # on a multiprocessor
# Summing a segment takes about this share of the time of scanning it.
SUMMING_COST = 0.2


def obstacle(device: torch.device, dtype: torch.dtype, rank: int, state_size: int, head_dim: int) -> str:
    """Why the kernels cannot take these sizes, or empty."""
    if gpu_of(device).capability != (9, 0):
        return "needs a Hopper GPU"
    if dtype != torch.bfloat16:
        return f"needs bfloat16, not {dtype}"
    if rank not in RANKS:
        return f"needs rank 1, 2 or 4, not {rank}"
    if state_size not in (SIDE, 2 * SIDE) or head_dim != SIDE:
        return f"needs a state size of 64 or 128 and a head width of 64, not {state_size} and {head_dim}"
    return nvrtc.obstacle(device)


def shared_bytes(blocks: int) -> int:
    """Each block's share of a multiprocessor's 228 KB, of which the system takes 1 KB per block."""
    return (228 // blocks - 1) * 1024


def cluster_for(members: int, rank: int, state_size: int, turning: int, normalize: bool) -> int:
    """How many of a group's heads sum their dq and dk on the chip. Only these tiles leave room for it."""
    has_room = (rank, state_size, turning) == (4, 2 * SIDE, SIDE) and not normalize
    return math.gcd(members, LARGEST_CLUSTER) if has_room else 1


class Variant(NamedTuple):
    """All that the kernels know when they are compiled."""

    rank: int
    state_size: int
    turning: int
    pairs_by_half: bool
    segment: int
    gated: bool
    normalize: bool
    wide_angles: bool
    cluster: int = 1  # how many heads sum their dq and dk on the chip
    most_blocks: int = 3  # on a multiprocessor; with fewer, each has more registers

    @property
    def blocks(self) -> int:
        """How many blocks of a scan fit a multiprocessor. At rank 1 the turns take the most room."""
        if self.state_size == SIDE:
            return 2 if self.normalize or (self.rank == 1 and self.turning == SIDE) else self.most_blocks
        return 1 if self.rank == 1 and self.turning > SIDE else 2

    def sources(self) -> list[tuple[str, dict[str, int]]]:
        """The scans in the order of their passes, then the sums and the tables; each with its macros."""
        tiles = {"RANK": self.rank, "STATE_SIZE": self.state_size, "TURNING": self.turning}
        tiles |= {"PAIRS_BY_HALF": self.pairs_by_half, "SEGMENT": self.segment}
        scan = tiles | {"GATED": self.gated, "NORMALIZE": self.normalize}
        scan |= {"RESIDENT_BLOCKS": self.blocks, "SHARED_BYTES": shared_bytes(self.blocks)}
        sums = tiles | {"SUMMED_CHUNKS": SUMMED_CHUNKS, "SHARED_BYTES": shared_bytes(SUMMING_BLOCKS)}
        return [
            ("mamba3_scan.cu", scan | {"PASS": OUTPUTS, "CLUSTER": 1}),
            ("mamba3_scan.cu", scan | {"PASS": QUERIES, "CLUSTER": self.cluster}),
            ("mamba3_scan.cu", scan | {"PASS": KEYS, "CLUSTER": self.cluster}),
            ("mamba3_sums.cu", sums),
            ("mamba3_tables.cu", tiles | {"WIDE_ANGLES": self.wide_angles}),
        ]


class _Kernels(NamedTuple):
    scans: list[Kernel]  # by pass
    sum_segments: list[Kernel]  # forward and backward
    walk_segments: Kernel
    sum_heads: Kernel
    tabulate: Kernel
    rate_gradients: Kernel


@functools.cache
def _load(variant: Variant, device: torch.device) -> _Kernels:
    with ThreadPoolExecutor() as pool:
        builds = [
            pool.submit(nvrtc.cached_cubin, source, ARCHITECTURE, **macros)
            for source, macros in variant.sources()
        ]
    *scans, sums, tables = (build.result() for build in builds)
    by_pass = [Kernel(scan, "mamba3_scan", device) for scan in scans]
    for kernel in by_pass[QUERIES:] if variant.cluster > 1 else ():
        kernel.pack_clusters()
    return _Kernels(
        by_pass,
        [Kernel(sums, f"mamba3_sum_{name}", device) for name in ("values", "output_gradients")],
        Kernel(sums, "mamba3_walk_segments", device),
        Kernel(sums, "mamba3_sum_heads", device),
        Kernel(tables, "mamba3_tabulate", device),
        Kernel(tables, "mamba3_rate_gradients", device),
    )


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class _Operands(ctypes.Structure):
    """`Operands` of mamba3_chunk.cuh."""

    _fields_ = [
        *_fields(ctypes.c_ubyte * 128, "q k turns v z d_y result"),
        *_fields(ctypes.c_void_p, "rates biases gains angles starts turns_table factors segment_turns"),
        *_fields(ctypes.c_void_p, "segment_decays states d_states initial final d_o per_head d_phases"),
        *_fields(ctypes.c_void_p, "q_products k_products same_token d_gains d_rates d_bias d_angles"),
        ("angle_strides", ctypes.c_int64 * 3),
        *_fields(ctypes.c_int32, "length heads groups chunks segments first_segment span parts"),
        ("padding", ctypes.c_ubyte * 64),  # the kernels' struct ends on a multiple of 64 bytes
    ]


@functools.cache
def span_for(lanes: int, segments: int, resident_blocks: int) -> int:
    """How many segments a block should scan, for all `lanes` (rows × heads) to end soonest."""

    def duration(span: int) -> float:
        parts = -(-segments // span)
        waves = -(-lanes * parts // resident_blocks)
        return waves * span + SUMMING_COST * lanes * (parts - 1) * span / resident_blocks

    return min(range(segments, 0, -1), key=duration)


class Scans:
    """One call's operands and tables, with a method for each pass over them."""

    def __init__(
        self, plan: Plan, pairing: str, q: Tensor, k: Tensor, v: Tensor, z: Tensor | None,
        rates: Tensor, angles: Tensor, biases: Tensor, gains: Tensor, starts: Tensor,
    ) -> None:  # fmt: skip
        self.plan, self.gated = plan, z is not None
        self.like_q, self.like_v, self.like_angles = q, v, angles
        self.batch, self.length = starts.shape
        self.lanes, self.state = self.batch * plan.heads, (SIDE, 2 * plan.half)
        self.chunks, self.segments = -(-self.length // plan.chunk), plan.segments(self.length)
        angles = _whole_angles(angles, plan)
        self.angle_dtype = angles.dtype
        wide = angles.dtype == torch.float32
        tiles = plan.rank, 2 * plan.half, plan.turning, pairing == "half", plan.segment
        self.cluster = cluster_for(plan.heads // plan.groups, *tiles[:3], plan.normalize)
        variant = Variant(*tiles, self.gated, plan.normalize, wide, self.cluster)
        multiprocessors = gpu_of(v.device).multiprocessors
        # With a whole row on each multiprocessor, a third block gains less than the cuts cost.
        if variant.blocks > 2 and multiprocessors < self.lanes <= 2 * multiprocessors:
            variant = variant._replace(most_blocks=2)
        self.kernels, self.shared_bytes = _load(variant, v.device), shared_bytes(variant.blocks)
        self.span = span_for(self.lanes, self.segments, variant.blocks * multiprocessors)
        self.parts = -(-self.segments // self.span)

        self.operands = _Operands(
            angle_strides=tuple(stride // 8 for stride in angles.stride()[:3]),
            length=self.length,
            heads=plan.heads,
            groups=plan.groups,
            chunks=self.chunks,
            segments=self.segments,
        )
        self.held: dict[str, Tensor | None] = {}  # keeps alive what `operands` points to
        turns = self._per_head(1, self.chunks * plan.chunk * plan.turning // SIDE, SIDE)
        self._point(
            rates=rates.contiguous(),
            biases=biases.contiguous(),
            gains=gains.contiguous(),
            angles=angles,
            starts=starts.int().contiguous(),
            turns_table=turns,
            factors=self._floats(self.chunks, FACTORS, plan.chunk),
            segment_turns=self._floats(self.segments, plan.turning),
            segment_decays=self._floats(self.segments),
        )
        self._launch(self.kernels.tabulate, threads=plan.segment)
        self._map("turns", turns, plan.chunk * plan.turning // SIDE)
        for name, keys in (("q", q), ("k", k)):
            self._map(name, _aligned(keys).permute(0, 3, 2, 1, 4), plan.chunk)
        self._map_tokens(v=v, z=z)

    def forward(self, carry: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """y, the final carry, and the states between segments."""
        y, states = self.like_v.new_empty(self.like_v.shape), self._per_head(self.segments + 1, *self.state)
        self._point(states=states)
        final = self._enter_parts(carry, backward=False)
        self._scan(OUTPUTS, y)
        return y, final, states

    def backward(
        self, states: Tensor, d_y: Tensor, d_final: Tensor | None,
        d_z: Tensor | None = None, d_v: Tensor | None = None,
    ) -> list[Tensor]:  # fmt: skip
        """The gradients of q, k, v, z, rates, each head's angles, biases, gains and the carry.

        `d_z` and `d_v` say where to put those two, and must suit the copy engine.
        """
        plan, v, tokens = self.plan, self.like_v, self.chunks * self.plan.chunk
        stretches = self.batch * (self.parts if self.cluster > 1 else -(-self.chunks // SUMMED_CHUNKS))
        if d_z is None or d_v is None:
            d_v, d_z = v.new_empty(v.shape), v.new_empty(v.shape if self.gated else 0)
        d_gains = v.new_empty(self.batch * self.parts, plan.heads, 4, plan.rank, SIDE, dtype=torch.float32)
        d_biases = d_gains.new_empty(2, plan.heads, plan.rank, 2 * plan.half)
        bias_shares = d_gains.new_empty(2, stretches * WARPS // plan.rank, *d_biases.shape[1:])
        d_rates = self._floats(3, self.length)
        d_angles = v.new_empty(*v.shape[:3], plan.turning // 2, dtype=self.angle_dtype)
        self._map_tokens(d_y=d_y)
        self._point(
            states=states,
            d_states=torch.empty_like(states),
            d_o=self._per_head(self.chunks, SIDE, SIDE),
            per_head=v.new_empty(self.lanes // self.cluster, self.chunks, *self.state),
            d_phases=self._floats(tokens, plan.turning // 2),
            **{name: self._floats(tokens) for name in ("q_products", "k_products", "same_token")},
            d_gains=d_gains,
            d_rates=d_rates,
            d_angles=d_angles,
        )

        self._point(d_bias=bias_shares[0])
        self._scan(QUERIES, d_z if self.gated else None)
        d_q = self._sum_heads(bias_shares[0])
        d_carry = self._enter_parts(d_final, backward=True)
        self._point(d_bias=bias_shares[1])
        self._scan(KEYS, d_v)
        d_k = self._sum_heads(bias_shares[1])
        self._launch(self.kernels.rate_gradients, threads=plan.segment)
        gain_sums = torch.empty_like(d_gains[0])
        column_sums(*bias_shares, d_gains, into=[*d_biases, gain_sums])
        d_angles = d_angles[..., : plan.angles].to(self.like_angles.dtype).contiguous()
        return [d_q, d_k, d_v, d_z, d_rates, d_angles, d_biases, gain_sums, d_carry]

    def _enter_parts(self, initial: Tensor | None, *, backward: bool) -> Tensor:
        """Find the state with which each part starts. Returns where the scan will leave the final one."""
        final = self._floats(*self.state)
        self._point(initial=None if initial is None else initial.contiguous(), final=final)
        first, count = (
            (self.span, self.segments - self.span) if backward else (0, (self.parts - 1) * self.span)
        )
        if count:
            self._launch(self.kernels.sum_segments[backward], first, count, shared_bytes(SUMMING_BLOCKS))
            grid = self.lanes, SIDE * self.plan.half // THREADS
            self.kernels.walk_segments.launch(grid, THREADS, self.operands, count, backward)
        return final

    def _scan(self, number: int, result: Tensor | None) -> None:
        self._map_tokens(result=result)
        self._launch(self.kernels.scans[number], 0, self.parts, self.shared_bytes, span=self.span)

    def _sum_heads(self, d_bias: Tensor) -> Tensor:
        gradient = self.like_q.new_empty(self.like_q.shape)
        grid = self.batch * -(-self.chunks // SUMMED_CHUNKS) * self.state[1] // 16, self.plan.groups
        sizes = self.length, self.chunks, self.plan.heads // self.cluster
        unsummed = d_bias if self.cluster == 1 else None  # a cluster has filled it already
        self.kernels.sum_heads.launch(grid, THREADS, self.held["per_head"], gradient, unsummed, *sizes)
        return gradient

    def _launch(
        self, kernel: Kernel, first_segment: int = 0, parts: int = 0, shared_memory: int = 0,
        *, span: int = 1, threads: int = THREADS,
    ) -> None:  # fmt: skip
        """By default with a block for each segment of each head."""
        x = self.operands
        x.first_segment, x.span, x.parts = first_segment, span, parts or self.segments
        kernel.launch((self.lanes * x.parts,), threads, x, shared_memory=shared_memory)

    def _point(self, **tensors: Tensor | None) -> None:
        self.held |= tensors
        for name, x in tensors.items():
            setattr(self.operands, name, None if x is None else x.data_ptr())

    def _map(self, name: str, x: Tensor, rows: int) -> None:
        """For the copy engine to move boxes of all ranks × `rows` × 64 of x [B, H, R, rows, columns]."""
        self.held[name] = x
        encoded = self.kernels.tabulate.tensor_map(x, rows, x.shape[2], l2_bytes=128)
        getattr(self.operands, name)[:] = encoded.raw

    def _map_tokens(self, **tensors: Tensor | None) -> None:
        for name, x in tensors.items():
            if x is not None:
                self._map(name, _aligned(x).transpose(1, 2)[:, :, None], self.plan.chunk)

    def _per_head(self, *shape: int) -> Tensor:
        return self.like_v.new_empty(self.batch, self.plan.heads, *shape)

    def _floats(self, *shape: int) -> Tensor:
        return self.like_v.new_empty(self.batch, self.plan.heads, *shape, dtype=torch.float32)


def _whole_angles(angles: Tensor, plan: Plan) -> Tensor:
    """[B, T, H, an angle for each pair that turns], in bf16 or fp32, and fit for loads of 16 bytes."""
    angles = angles if angles.dtype == torch.bfloat16 else angles.float()
    if spare := plan.turning // 2 - plan.angles:
        angles = F.pad(angles, (0, spare))
    return _aligned(angles).expand(-1, -1, plan.heads, -1)


def _aligned(x: Tensor) -> Tensor:
    """x itself if the copy engine can read it where it is, and else a copy."""
    if x.stride(-1) == 1 and all(
        count > 0 and count % 16 == 0 for count in (x.data_ptr(), *nvrtc.byte_strides(x))
    ):
        return x
    return x.clone(memory_format=torch.contiguous_format)
