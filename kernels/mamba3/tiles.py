"""Triton helpers that load, store and rotate tiles. `plan.py` explains the words."""

from typing import Any, NamedTuple, TypeAlias

import triton
import triton.language as tl

# Slots of `gains` [H, 4, R, P] and of `rates` [B, H, 3, T].
SKIP, V_UP, Z_UP, DOWN, GAINS = (tl.constexpr(slot) for slot in range(5))
ADT, DT, TRAP, RATES = (tl.constexpr(slot) for slot in range(4))

# A pointer, a TMA descriptor or a `Strided`. Triton takes neither unions nor Any as annotations.
Source: TypeAlias = tl.core.base_value


class Strided(NamedTuple):
    """A [B, T, H, width] tensor whose last axis is contiguous."""

    data: Any
    batch_stride: Any
    token_stride: Any
    head_stride: Any


class Tables(NamedTuple):
    """What the scans need of Δ, the decay, the phase and the documents. T is padded to whole blocks."""

    turns: Any  # [B·H, T, turning]: cos and sin of the phase since the segment began, interleaved
    segment_turns: Any  # [B·H, segments, turning]: the same in fp32, at each segment's end
    mixing: Any  # [B·H, T, chunk]: the weight with which each token of its chunk reaches a token
    reads: Any  # [B·H, T]: the decay from the chunk's start to a token
    writes: Any  # [B·H, T]: the weight with which a token reaches the chunk's end


class Place(NamedTuple):
    """The head of one row that a program works on."""

    batch: Any
    head: Any
    lane: Any  # batch·H + head
    length: Any
    padded_length: Any


@triton.jit
def place_of(lane: tl.tensor, length: tl.tensor, plan: tl.constexpr) -> Place:
    padded_length = tl.cdiv(length, plan.block) * plan.block
    return Place(lane // plan.heads, lane % plan.heads, lane.to(tl.int64), length, padded_length)


@triton.jit
def segment_of_program(length: tl.tensor, plan: tl.constexpr) -> tuple[Place, tl.tensor]:
    """Heads vary fastest, so that programs which run together share their q and k in the cache."""
    program, segments = tl.program_id(0), tl.cdiv(length, plan.segment)
    stretch = program // plan.heads
    lane = stretch // segments * plan.heads + program % plan.heads
    return place_of(lane, length, plan), stretch % segments


@triton.jit
def tokens_in_segment(at: Place, segment: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    return tl.minimum(at.padded_length - segment * plan.segment, plan.segment)


@triton.jit
def grid(rows: tl.constexpr, columns: tl.constexpr, row_stride: tl.tensor) -> tl.tensor:
    return tl.arange(0, rows)[:, None] * row_stride + tl.arange(0, columns)[None, :]


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    return tl.dot(a, b, total, input_precision="tf32x3")


@triton.jit
def approximate(instruction: tl.constexpr, x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(instruction, "=f,f", [x], dtype=tl.float32, is_pure=True, pack=1)


@triton.jit
def pinned(x: tl.tensor) -> tl.tensor:
    """x itself. It stops Triton from computing x anew in the layout of each product that takes it."""
    if x.dtype == tl.bfloat16:
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], dtype=x.dtype, is_pure=False, pack=2)
    return x


@triton.jit
def load_sheet(
    source: Source, corner: tl.tuple, sheet_shape: tl.tuple, rows: tl.constexpr, columns: tl.constexpr
) -> tl.tensor:
    """A tile of a contiguous 3-D tensor, given as a TMA descriptor or a pointer. Missing rows are 0."""
    if isinstance(source, tl.tensor):
        pointers, inside = _sheet_pointers(source, corner, sheet_shape, rows, columns)
        return tl.load(pointers, inside, 0.0)
    else:
        return source.load([corner[0].to(tl.int32), corner[1], corner[2]]).reshape(rows, columns)


@triton.jit
def store_sheet(target: Source, corner: tl.tuple, sheet_shape: tl.tuple, tile: tl.tensor) -> None:
    if isinstance(target, tl.tensor):
        pointers, inside = _sheet_pointers(target, corner, sheet_shape, tile.shape[0], tile.shape[1])
        tl.store(pointers, tile, inside)
    else:
        box = tile.reshape(1, tile.shape[0], tile.shape[1])
        target.store([corner[0].to(tl.int32), corner[1], corner[2]], box)


@triton.jit
def _sheet_pointers(
    base: tl.tensor, corner: tl.tuple, sheet_shape: tl.tuple, rows: tl.constexpr, columns: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    first = base + (corner[0].to(tl.int64) * sheet_shape[0] + corner[1]) * sheet_shape[1] + corner[2]
    inside = tl.arange(0, rows)[:, None] < sheet_shape[0] - corner[1]
    return first + grid(rows, columns, sheet_shape[1]), inside


@triton.jit
def token_pointers(
    x: Strided, at: Place, token: tl.tensor, tokens: tl.constexpr, width: tl.constexpr, used: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to [tokens, width] values of one head, and which of them exist."""
    first = x.data + at.batch.to(tl.int64) * x.batch_stride + at.head.to(tl.int64) * x.head_stride
    t, column = token + tl.arange(0, tokens)[:, None], tl.arange(0, width)[None, :]
    inside = t < at.length
    if used < width:
        inside &= column < used
    return first + t.to(tl.int64) * x.token_stride + column, inside


@triton.jit
def load_tokens(x: Strided, at: Place, token: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """A chunk of v, z or dy as [P, chunk, 1], ready to broadcast over the rank."""
    pointers, inside = token_pointers(x, at, token, plan.chunk, plan.width, plan.head_dim)
    return tl.load(pointers, inside, 0.0).trans()[:, :, None]


@triton.jit
def store_tokens(x: Strided, at: Place, token: tl.tensor, tile: tl.tensor, plan: tl.constexpr) -> None:
    """Store [P, chunk] as a chunk of y, dv or dz."""
    pointers, inside = token_pointers(x, at, token, plan.chunk, plan.width, plan.head_dim)
    tl.store(pointers, tile.to(x.data.dtype.element_ty).trans(), inside)


@triton.jit
def gain_offsets(owner: tl.tensor, slot: tl.constexpr, plan: tl.constexpr) -> tl.tensor:
    """Where a [P, R] tile lies in `gains` or in a partial sum of its gradient."""
    first = (owner.to(tl.int64) * GAINS + slot) * plan.rank * plan.width
    return first + tl.arange(0, plan.width)[:, None] + tl.arange(0, plan.rank)[None, :] * plan.width


@triton.jit
def load_gain(gains: tl.tensor, at: Place, slot: tl.constexpr, plan: tl.constexpr) -> tl.tensor:
    return tl.load(gains + gain_offsets(at.head, slot, plan))[:, None, :]


@triton.jit
def load_values(
    values: Source, v_up: tl.tensor, at: Place, token: tl.tensor, plan: tl.constexpr, gradient: tl.constexpr
) -> tl.tensor:
    """[P, rows] of v spread over the rank or, if `gradient`, of the gradient of o."""
    if gradient:
        corner, sheet_shape = output_gradient_corner(at, token, plan)
        return load_sheet(values, corner, sheet_shape, plan.width, plan.rows)
    else:
        v = load_tokens(values, at, token, plan)
        return (v * v_up.to(v.dtype)).reshape(plan.width, plan.rows)


@triton.jit
def output_gradient_corner(at: Place, token: tl.tensor, plan: tl.constexpr) -> tuple[tl.tuple, tl.tuple]:
    """The gradient of o is stored as the scans want it: [B·H, chunks·P, rows]."""
    height = at.padded_length // plan.chunk * plan.width
    return (at.lane, token // plan.chunk * plan.width, 0), (height, plan.rows)


@triton.jit
def repeat_rows(x: tl.tensor, times: tl.constexpr) -> tl.tensor:
    """Row t of x becomes rows t·times to t·times + times − 1."""
    if times > 1:
        x = x[:, None, :].broadcast_to(x.shape[0], times, x.shape[1]).reshape(x.shape[0] * times, x.shape[1])
    return x


@triton.jit
def load_edge_weights(
    tables: Tables, at: Place, token: tl.tensor, plan: tl.constexpr, backward: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For each row, the weights of the state in it and of it in the state; and the chunk's decay."""
    first = at.lane * at.padded_length + token
    of_rows = first + tl.arange(0, plan.rows) // plan.rank
    reads, writes = tl.load(tables.reads + of_rows), tl.load(tables.writes + of_rows)
    decay = tl.load(tables.reads + first + plan.chunk - 1)
    if backward:
        return writes, reads, decay
    else:
        return reads, writes, decay


@triton.jit
def mix(
    products: tl.tensor,
    tables: Tables,
    at: Place,
    token: tl.tensor,
    plan: tl.constexpr,
    later_first: tl.constexpr,
) -> tl.tensor:
    """Weigh [rows, rows] products by token. `later_first` says that the later token picks the row."""
    first = (at.lane * at.padded_length + token) * plan.chunk
    weights = tl.load(tables.mixing + first + grid(plan.chunk, plan.chunk, plan.chunk))
    if not later_first:
        weights = weights.trans()
    spread = weights[:, None, :, None].broadcast_to(plan.chunk, plan.rank, plan.chunk, plan.rank)
    return products.to(weights.dtype) * spread.reshape(plan.rows, plan.rows)


@triton.jit
def pairs(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return x.reshape(x.shape[0], x.shape[1] // 2, 2).split()


@triton.jit
def rotate(x: tl.tensor, turns: tl.tensor, back: tl.constexpr = False) -> tl.tensor:
    """Turn adjacent columns of x by the interleaved cos and sin in `turns`."""
    a, b = pairs(x)
    cos, sin = pairs(turns)
    if back:
        return tl.interleave(a * cos + b * sin, b * cos - a * sin)
    else:
        return tl.interleave(a * cos - b * sin, a * sin + b * cos)


@triton.jit
def cross(x: tl.tensor, gradient: tl.tensor) -> tl.tensor:
    """The gradient of the angles by which x was turned."""
    a, b = pairs(x)
    d_a, d_b = pairs(gradient)
    return a * d_b - b * d_a


@triton.jit
def load_turns(
    tables: Tables, at: Place, token: tl.tensor, half: tl.constexpr, plan: tl.constexpr
) -> tl.tensor:
    first = (at.lane * at.padded_length + token) * plan.turning + half * plan.half
    return repeat_rows(tl.load(tables.turns + first + grid(plan.chunk, plan.half, plan.turning)), plan.rank)


@triton.jit
def load_segment_turns(
    tables: Tables, at: Place, segment: tl.tensor, half: tl.constexpr, plan: tl.constexpr
) -> tl.tensor:
    first = (at.lane * tl.cdiv(at.length, plan.segment) + segment) * plan.turning + half * plan.half
    return tl.load(tables.segment_turns + first + grid(1, plan.half, 0))


@triton.jit
def load_bias(bias: tl.tensor, at: Place, half: tl.constexpr, plan: tl.constexpr) -> tl.tensor:
    first = at.head * plan.rank * 2 * plan.half + half * plan.half
    of_ranks = tl.load(bias + first + grid(plan.rank, plan.half, 2 * plan.half))
    return of_ranks[None, :, :].broadcast_to(plan.chunk, plan.rank, plan.half).reshape(plan.rows, plan.half)


@triton.jit
def load_keys(
    keys: Source,
    bias: tl.tensor,
    tables: Tables,
    at: Place,
    token: tl.tensor,
    half: tl.constexpr,
    plan: tl.constexpr,
) -> tl.tensor:
    """[rows, half] of this head's q or k, biased and rotated."""
    group = at.head // (plan.heads // plan.groups)
    corner = (at.batch, token * plan.rank, (2 * group + half) * plan.half)
    sheet_shape = (at.length * plan.rank, plan.groups * 2 * plan.half)
    tile = load_sheet(keys, corner, sheet_shape, plan.rows, plan.half)
    tile += load_bias(bias, at, half, plan)
    if half * plan.half < plan.turning:
        tile = rotate(tile, load_turns(tables, at, token, half, plan))
    return tile


@triton.jit
def state_offsets(index: tl.tensor, half: tl.constexpr, plan: tl.constexpr) -> tl.tensor:
    """Where a half of state `index` lies in a [..., P, N] tensor."""
    return (index * plan.width * 2 + half) * plan.half + grid(plan.width, plan.half, 2 * plan.half)


@triton.jit
def kept_state_offsets(at: Place, edge: tl.tensor, half: tl.constexpr, plan: tl.constexpr) -> tl.tensor:
    """The same in the [B·H, segments + 1, P, N] states, or their gradients, kept between segments."""
    return state_offsets(at.lane * (tl.cdiv(at.length, plan.segment) + 1) + edge, half, plan)


@triton.jit
def absorb(
    state: tl.tensor, decay: tl.tensor, values: tl.tensor, weights: tl.tensor, keys: tl.tensor
) -> tl.tensor:
    """Take a half of the state across a chunk."""
    return dot(values * weights.to(values.dtype)[None, :], keys, state * decay)
