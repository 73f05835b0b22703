"""What the kernels share: addressing the rows of strided tensors by token, and a few operations on tiles."""

import triton
import triton.language as tl

INTERPRETING = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def row(
    start: tl.tensor, strides: tl.tuple, length: tl.tensor, token: tl.tensor, stream: tl.tensor = 0
) -> tl.tensor:
    """Where a token's stream begins, given the strides from `strided`."""
    sequence = (token // length).to(tl.int64)
    return (
        start
        + sequence * strides[0]
        + token.to(tl.int64) * strides[1]
        + tl.cast(stream, tl.int64) * strides[2]
    )


@triton.jit
def load_wide(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def load_shares(start: tl.tensor, N: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tensor:
    """One value for each stream, as a column. Loaded in two dimensions, each would be fetched 8 times."""
    stream = tl.arange(0, BLOCK_N)
    return load_wide(start + stream, stream < N)[:, None]


@triton.jit
def columns_of(tile: tl.tensor) -> tl.tuple:
    """A tile's columns, each [rows, 1]. Triton has no indexing, so this halves it again and again."""
    if tile.shape[1] == 1:
        columns: tl.tuple = (tile,)
    else:
        even, odd = tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2)))
        evens, odds = columns_of(even), columns_of(odd)
        columns = ()
        for k in tl.static_range(len(evens)):
            columns += (evens[k], odds[k])
    return columns


@triton.jit
def load_columns(start: tl.tensor, present: tl.tensor, COUNT: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """COUNT adjacent values for each token of a tile, in one access."""
    offsets = tl.arange(0, BLOCK)[None, :]
    return columns_of(load_wide(start + offsets, present & (offsets < COUNT)))


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if INTERPRETING:  # The interpreter would multiply the bit patterns of bf16 values.
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def load_streams(
    start: tl.tensor,
    strides: tl.tuple,
    length: tl.tensor,
    token: tl.tensor,
    column: tl.tensor,
    live: tl.tensor,
    N: tl.constexpr,
) -> tl.tuple:
    """One [tokens, columns] tile for each stream."""
    loaded: tl.tuple = ()
    for i in tl.static_range(N):
        loaded += (tl.load(row(start, strides, length, token, i) + column, live, other=0.0),)
    return loaded


@triton.jit
def weighted_sum(weights: tl.tuple, streams: tl.tuple) -> tl.tensor:
    total = weights[0] * streams[0].to(tl.float32)
    for i in tl.static_range(1, len(streams)):
        total += weights[i] * streams[i].to(tl.float32)
    return total
