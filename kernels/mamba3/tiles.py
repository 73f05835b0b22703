"""Triton helpers that find, load, store and rotate tiles. `plan.py` explains the words."""

from typing import Any, NamedTuple, TypeAlias

import triton
import triton.language as tl

# Slots of `gains` [H, 4, R, P], `rates` [B, H, 3, T] and `edges` [B, H, 4, T].
SKIP, V_UP, Z_UP, DOWN, GAINS = (tl.constexpr(slot) for slot in range(5))
ADT, DT, TRAP, RATES = (tl.constexpr(slot) for slot in range(4))
FROM_CHUNK_START, TO_CHUNK_END, FROM_SEGMENT_START, TO_SEGMENT_END, EDGES = (
    tl.constexpr(slot) for slot in range(5)
)

# A [B, H, rows, columns] tensor, as a TMA descriptor or a `Strided`. Triton rejects unions as annotations.
Source: TypeAlias = tl.core.base_value


class Strided(NamedTuple):
    data: Any
    batch_stride: Any
    head_stride: Any
    row_stride: Any


class Tables(NamedTuple):
    """What the scans need of Δ, the decay, the phase and the documents. T is padded to whole blocks.

    Kernels take the fields one by one, since a tuple cannot carry a TMA descriptor into a kernel.
    """

    turns: Any  # [B, H, T, turning]: cos and sin of the phase since the segment began, interleaved
    mixing: Any  # [B, H, T, chunk]: the weight with which each token of its chunk reaches a token
    edges: Any  # [B, H, 4, T]: the weights with which a start reaches a token, and the token an end
    segment_turns: Any  # [B, H, segments, turning]: `turns` in fp32, at each segment's end


class Place(NamedTuple):
    """The head of one row that a program works on."""

    batch: Any
    head: Any
    lane: Any  # batch·H + head, in 64 bits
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
def _pointers(x: Strided, corner: tl.tuple, shape: tl.tuple, extent: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    first = x.data + corner[0].to(tl.int64) * x.batch_stride + corner[1].to(tl.int64) * x.head_stride
    row, column = tl.arange(0, shape[0])[:, None], corner[3] + tl.arange(0, shape[1])[None, :]
    inside = tl.full(shape, True, tl.int1)
    if extent is not None:
        inside = (row < extent[0] - corner[2]) & (column < extent[1])
    return first + corner[2].to(tl.int64) * x.row_stride + (row.to(tl.int64) * x.row_stride + column), inside


@triton.jit
def load(source: Source, corner: tl.tuple, shape: tl.tuple, extent: tl.tuple = None) -> tl.tensor:
    """The tile at (batch, head, row, column). Give the tensor's (rows, columns) if it may reach past them."""
    if isinstance(source, tl.tensor_descriptor):
        return source.load(corner).reshape(shape)
    else:
        pointers, inside = _pointers(source, corner, shape, extent)
        return tl.load(pointers, inside, 0.0)


@triton.jit
def store(target: Source, corner: tl.tuple, tile: tl.tensor, extent: tl.tuple = None) -> None:
    if isinstance(target, tl.tensor_descriptor):
        target.store(corner, tile.to(target.dtype).reshape(target.block_shape))
    else:
        pointers, inside = _pointers(target, corner, tile.shape, extent)
        tl.store(pointers, tile, inside)


@triton.jit
def load_tokens(x: Source, at: Place, token: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """A chunk of v, z or dy as [P, chunk, 1], ready to broadcast over the rank."""
    tile = load(x, (at.batch, at.head, token, 0), (plan.chunk, plan.width), (at.length, plan.head_dim))
    return tile.trans()[:, :, None]


@triton.jit
def store_tokens(x: Source, at: Place, token: tl.tensor, tile: tl.tensor, plan: tl.constexpr) -> None:
    """Store [P, chunk] as a chunk of y, dv or dz."""
    store(x, (at.batch, at.head, token, 0), tile.trans(), (at.length, plan.head_dim))


@triton.jit
def gain_offsets(owner: tl.tensor, slot: tl.constexpr, plan: tl.constexpr) -> tl.tensor:
    """Where a [P, R] tile lies in `gains` or in a partial sum of its gradient."""
    first = (owner.to(tl.int64) * GAINS + slot) * plan.rank * plan.width
    return first + tl.arange(0, plan.width)[:, None] + tl.arange(0, plan.rank)[None, :] * plan.width


@triton.jit
def load_gain(gains: tl.tensor, at: Place, slot: tl.constexpr, plan: tl.constexpr) -> tl.tensor:
    return tl.load(gains + gain_offsets(at.head, slot, plan))[:, None, :]


@triton.jit
def d_o_corner(at: Place, token: tl.tensor, plan: tl.constexpr) -> tl.tuple:
    """The gradient of o is kept as the scans want it: [B, H, chunks·P, rows]."""
    return at.batch, at.head, token // plan.chunk * plan.width, 0


@triton.jit
def load_values(
    values: Source, at: Place, token: tl.tensor, plan: tl.constexpr, is_d_o: tl.constexpr
) -> tl.tensor:
    """A chunk of v, [P, chunk, 1], or of the gradient of o, [P, chunk, R]."""
    if is_d_o:
        tile = load(values, d_o_corner(at, token, plan), (plan.width, plan.rows))
        return tile.reshape(plan.width, plan.chunk, plan.rank)
    else:
        return load_tokens(values, at, token, plan)


@triton.jit
def as_rows(values: tl.tensor, v_up: tl.tensor, weights: tl.tensor = None) -> tl.tensor:
    """[P, rows] from `load_values`: spread over the rank by `v_up`, and weighted by token, if given."""
    if weights is not None:
        values *= weights.to(values.dtype)[None, :, None]
    if v_up is not None:
        values *= v_up.to(values.dtype)
    return values.reshape(values.shape[0], values.shape[1] * values.shape[2])


@triton.jit
def edge_pointer(edges: tl.tensor, at: Place, slot: tl.constexpr, t: tl.tensor) -> tl.tensor:
    return edges + (at.lane * EDGES + slot) * at.padded_length + t


@triton.jit
def load_edges(
    tables: Tables, at: Place, token: tl.tensor, plan: tl.constexpr, backward: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For each token, the weights of the state in it and of it in the state; and the chunk's decay."""
    first = edge_pointer(tables.edges, at, FROM_CHUNK_START, token)
    from_start = tl.load(first + tl.arange(0, plan.chunk))
    to_end = tl.load(edge_pointer(tables.edges, at, TO_CHUNK_END, token) + tl.arange(0, plan.chunk))
    decay = tl.load(first + plan.chunk - 1)
    if backward:
        return to_end, from_start, decay
    else:
        return from_start, to_end, decay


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
    weights = load(tables.mixing, (at.batch, at.head, token, 0), (plan.chunk, plan.chunk))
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
    """[rows, half] of cos and sin."""
    turns = load(tables.turns, (at.batch, at.head, token, half * plan.half), (plan.chunk, plan.half))
    return turns[:, None, :].broadcast_to(plan.chunk, plan.rank, plan.half).reshape(plan.rows, plan.half)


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
    corner = (at.batch, at.head // (plan.heads // plan.groups), token * plan.rank, half * plan.half)
    tile = load(keys, corner, (plan.rows, plan.half), (at.length * plan.rank, 2 * plan.half)) + bias
    if half * plan.half < plan.turning:
        tile = rotate(tile, load_turns(tables, at, token, half, plan))
    return tile


@triton.jit
def product_layout(rows: tl.constexpr, columns: tl.constexpr) -> tl.tensor:
    """A tile that matters only for how it is spread over the threads: as a product is."""
    return tl.dot(tl.zeros((rows, 16), tl.float16), tl.zeros((16, columns), tl.float16)).to(tl.bfloat16)


@triton.jit
def laid_out_as(x: tl.tensor, model: tl.tensor) -> tl.tensor:
    """x itself, computed once and in the layout of `model`, which costs no register.

    Left alone, Triton computes or stages a tile anew for each of its uses.
    """
    if x.dtype == tl.bfloat16:
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [x, model], x.dtype, is_pure=True, pack=2)
    return x
