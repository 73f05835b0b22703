"""The grouped kernels. Rows are slots sorted by expert, and each tile of rows has one expert.

Products are computed transposed, as weights [N, K] · rowsᵀ, because only the left operand of
Hopper's matrix instruction can come from registers, where MXFP4 is decoded.
"""

import triton
import triton.language as tl
from triton.language import target_info

from hydralm.kernels.experts.decoder import MXFP4, weight_tile, within


@triton.jit
def _find_tile(
    starts: tl.tensor, EXPERTS: tl.constexpr, N: tl.constexpr, TILE_M: tl.constexpr, TILE_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's expert, first row, the end of that expert's rows, and tile of outputs.

    The grid covers the worst routing: a program that is not needed gets an empty range.
    """
    tile, down = tl.program_id(0) // tl.cdiv(N, TILE_N), tl.program_id(0) % tl.cdiv(N, TILE_N)
    each = tl.arange(0, triton.next_power_of_2(EXPERTS))
    start, end = tl.load(starts + each, each < EXPERTS, 0), tl.load(starts + each + 1, each < EXPERTS, 0)
    tiles = tl.cdiv(end - start, TILE_M)
    local = tile - (tl.cumsum(tiles) - tiles)
    mine = (local >= 0) & (local < tiles)
    first = tl.sum(tl.where(mine, start + local * TILE_M, 0))
    return tl.sum(tl.where(mine, each, 0)), first, tl.sum(tl.where(mine, end, 0)), down


@triton.jit
def _finished(total: tl.tensor) -> tl.tensor:
    """Makes a loop wait for its product, by reading it.

    Otherwise, on Hopper, Triton 3.6 decodes the next tile into registers that the product may not have
    read yet. Results then come out wrong whenever the tensor cores are contended.
    """
    if target_info.cuda_capability_geq(9):
        total = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [total], tl.float32, True, 1)
    return total


@triton.jit
def _product(
    x: tl.tensor,
    source: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    expert: tl.tensor,
    down: tl.tensor,
    FORM: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> tl.tensor:
    """weights · x[source]ᵀ for one tile of outputs, in x's dtype."""
    dtype: tl.constexpr = x.dtype.element_ty
    rows = x + source.to(tl.int64)[:, None] * K
    total = tl.zeros((TILE_N, source.shape[0]), tl.float32)
    for across in range(tl.cdiv(K, TILE_K)):
        k = across * TILE_K + tl.arange(0, TILE_K)[None, :]
        inputs = tl.load(rows + k, within(k, K, TILE_K), 0)
        weights = weight_tile(values, scales, expert, down, across, dtype, FORM, N, K, TILE_N, TILE_K)
        total = tl.dot(weights, tl.trans(inputs), total, input_precision="ieee")
        if FORM >= MXFP4:
            total = _finished(total)
    return total.to(dtype)


@triton.jit
def _part(product: tl.tensor, PART: tl.constexpr, PARTS: tl.constexpr) -> tl.tensor:
    """One of PARTS runs of a product's rows, as [rows, outputs]. A run at a time takes fewer registers."""
    if PARTS == 1:
        part = tl.trans(product)
    else:
        halves = tl.split(
            tl.permute(tl.reshape(product, (product.shape[0], 2, product.shape[1] // 2)), 0, 2, 1)
        )
        part = _part(halves[PART // (PARTS // 2)], PART % (PARTS // 2), PARTS // 2)
    return part


@triton.jit
def _tile_of(
    matrix: tl.tensor, row: tl.tensor, live: tl.tensor, down: tl.tensor, N: tl.constexpr, TILE_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The addresses and the mask of one tile of columns in the given rows of a matrix N wide."""
    column = down * TILE_N + tl.arange(0, TILE_N)[None, :]
    return matrix + row.to(tl.int64)[:, None] * N + column, live[:, None] & within(column, N, TILE_N)


@triton.jit
def _gate_and_up(both: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.split(tl.reshape(both.to(tl.float32), (both.shape[0], both.shape[1] // 2, 2)))


@triton.jit
def _sigmoid(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if dtype == tl.bfloat16:
        tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x * 0.5], tl.float32, True, 1)
        sigmoid = tanh * 0.5 + 0.5
    else:
        sigmoid = 1 / (1 + tl.exp(-x))
    return sigmoid


@triton.jit
def grouped_linear(
    x: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    FORM: tl.constexpr,
    EXPERTS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    SLOTS_A_ROW: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Writes in slot order. Each row of x serves SLOTS_A_ROW slots; with 0, x is sorted already."""
    expert, first, end, down = _find_tile(starts, EXPERTS, N, TILE_M, TILE_N)
    if first < end:
        source = tl.minimum(first + tl.arange(0, TILE_M), end - 1)
        if SLOTS_A_ROW:
            source = tl.load(order + source) // SLOTS_A_ROW
        product = _product(x, source, values, scales, expert, down, FORM, N, K, TILE_N, TILE_K)
        for part in tl.static_range(PARTS):
            row = first + part * (TILE_M // PARTS) + tl.arange(0, TILE_M // PARTS)
            target, inside = _tile_of(out, tl.load(order + row, row < end, 0), row < end, down, N, TILE_N)
            tl.store(target, _part(product, part, PARTS), inside)


@triton.jit
def swiglu_forward(
    x: tl.tensor,
    gates: tl.tensor,
    both: tl.tensor,
    hidden: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    FORM: tl.constexpr,
    EXPERTS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    TOP_K: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Gathers tokens, and writes `both` gate and up (unless None) and `hidden`, times the routing weight."""
    expert, first, end, down = _find_tile(starts, EXPERTS, N, TILE_M, TILE_N)
    if first < end:
        slot = tl.load(order + tl.minimum(first + tl.arange(0, TILE_M), end - 1))
        product = _product(x, slot // TOP_K, values, scales, expert, down, FORM, N, K, TILE_N, TILE_K)
        for part in tl.static_range(PARTS):
            row = first + part * (TILE_M // PARTS) + tl.arange(0, TILE_M // PARTS)
            weight = tl.load(gates + row, row < end, 0)[:, None]
            gate_and_up = _part(product, part, PARTS)
            if both is not None:
                target, inside = _tile_of(both, row, row < end, down, N, TILE_N)
                tl.store(target, gate_and_up, inside)
            gate, up = _gate_and_up(gate_and_up)
            target, inside = _tile_of(hidden, row, row < end, down, N // 2, TILE_N // 2)
            tl.store(target, gate * _sigmoid(gate, product.dtype) * up * weight, inside)


@triton.jit
def swiglu_backward(
    grad_y: tl.tensor,
    gates: tl.tensor,
    both: tl.tensor,
    grad_both: tl.tensor,
    terms: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    FORM: tl.constexpr,
    EXPERTS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    TOP_K: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Back through down and SwiGLU. Each tile of outputs adds one term to a routing weight's gradient."""
    expert, first, end, down = _find_tile(starts, EXPERTS, N, TILE_M, TILE_N)
    if first < end:
        token = tl.load(order + tl.minimum(first + tl.arange(0, TILE_M), end - 1)) // TOP_K
        product = _product(grad_y, token, values, scales, expert, down, FORM, N, K, TILE_N, TILE_K)
        for part in tl.static_range(PARTS):
            row = first + part * (TILE_M // PARTS) + tl.arange(0, TILE_M // PARTS)
            slot, weight = tl.load(order + row, row < end, 0), tl.load(gates + row, row < end, 0)[:, None]
            source, inside = _tile_of(both, row, row < end, down, 2 * N, 2 * TILE_N)
            gate, up = _gate_and_up(tl.load(source, inside, 0))
            sigmoid = _sigmoid(gate, product.dtype)
            gated = _part(product, part, PARTS).to(tl.float32) * sigmoid
            grad_up = gated * gate
            grad_gate = (gated + grad_up * (1 - sigmoid)) * up
            tl.store(
                terms + slot.to(tl.int64) * tl.cdiv(N, TILE_N) + down, tl.sum(grad_up * up, 1), row < end
            )
            target, inside = _tile_of(grad_both, row, row < end, down, 2 * N, 2 * TILE_N)
            tl.store(target, tl.reshape(tl.join(grad_gate * weight, grad_up * weight), inside.shape), inside)


@triton.jit
def _busiest(starts: tl.tensor, rank: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    """Experts with twice their share of rows come first: begun last, they would leave the GPU nearly idle."""
    each = tl.arange(0, triton.next_power_of_2(EXPERTS))
    rows = tl.load(starts + each + 1, each < EXPERTS, 0) - tl.load(starts + each, each < EXPERTS, 0)
    busy = (rows > tl.load(starts + EXPERTS) // EXPERTS * 2).to(tl.int32)
    busy_before = tl.cumsum(busy) - busy
    ranks = tl.where(busy == 1, busy_before, tl.sum(busy) + each - busy_before)
    return tl.sum(tl.where(ranks == rank, each, 0))


@triton.jit
def weight_gradient(
    left: tl.tensor,
    right: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    EXPERTS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    TOP_K: tl.constexpr,
    GATHER_LEFT: tl.constexpr,
    ADD: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    """leftᵀ · right over each expert's rows. One side has a row a token, and the other is sorted."""
    across, down, expert = tl.program_id(0), tl.program_id(1), _busiest(starts, tl.program_id(2), EXPERTS)
    end = tl.load(starts + expert + 1)
    total = tl.zeros((TILE_N, TILE_K), tl.float32)
    for first in range(tl.load(starts + expert), end, TILE_M):
        row = first + tl.arange(0, TILE_M)
        token = tl.load(order + row, row < end, 0).to(tl.uint32) // TOP_K
        source, inside = _tile_of(left, token if GATHER_LEFT else row, row < end, down, N, TILE_N)
        lefts = tl.load(source, inside, 0)
        source, inside = _tile_of(right, row if GATHER_LEFT else token, row < end, across, K, TILE_K)
        total = tl.dot(tl.trans(lefts), tl.load(source, inside, 0), total, input_precision="ieee")
    output = down * TILE_N + tl.arange(0, TILE_N)
    target, inside = _tile_of(out, expert * N + output, within(output, N, TILE_N), across, K, TILE_K)
    if ADD:  # No other program adds here. An atomic only spares the wait for a load.
        tl.atomic_add(target, total, inside, sem="relaxed")
    else:
        tl.store(target, total, inside)


@triton.jit
def sum_runs(
    parts: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    RUNS: tl.constexpr,
    SIZE: tl.constexpr,
    ADD: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    place, expert = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.program_id(1).to(tl.int64)
    inside = within(place, SIZE, TILE)
    start, end = tl.load(starts + expert), tl.load(starts + expert + 1)
    run_rows = tl.load(starts + tl.num_programs(1)) // RUNS + 1
    total = tl.load(out + expert * SIZE + place, inside) if ADD else tl.zeros((TILE,), tl.float32)
    for run in range(start // run_rows, tl.where(start < end, tl.cdiv(end, run_rows), 0)):
        total += tl.load(parts + (run + expert) * SIZE + place, inside)
    tl.store(out + expert * SIZE + place, total, inside)


@triton.jit
def _nan_unless_routed(values: tl.tensor, expert: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    return tl.where((expert >= 0) & (expert < EXPERTS), values.to(tl.float32), float("nan"))


@triton.jit
def sum_slots(
    rows: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    terms: tl.tensor,
    term_sums: tl.tensor,
    EXPERTS: tl.constexpr,
    N: tl.constexpr,
    TOP_K: tl.constexpr,
    TERMS: tl.constexpr,
    TILE_N: tl.constexpr,
) -> None:
    """No kernel wrote the row or the terms of an id out of range: they count as NaN."""
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)
    inside = within(column, N, TILE_N)
    total = tl.zeros((TILE_N,), tl.float32)
    for choice in tl.static_range(TOP_K):
        slot = token * TOP_K + choice
        # A row is read once, so it should not push the newest of the others out of L2.
        row = tl.load(rows + slot * N + column, inside, eviction_policy="evict_first")
        total += _nan_unless_routed(row, tl.load(ids + slot), EXPERTS)
    if TERMS:
        choices = tl.arange(0, triton.next_power_of_2(TOP_K))
        term = tl.arange(0, triton.next_power_of_2(TERMS))
        slots, mine = token * TOP_K + choices, choices < tl.where(tl.program_id(1) == 0, TOP_K, 0)
        sums = tl.sum(tl.load(terms + slots[:, None] * TERMS + term, mine[:, None] & (term < TERMS), 0), 1)
        tl.store(term_sums + slots, _nan_unless_routed(sums, tl.load(ids + slots, mine), EXPERTS), mine)
    tl.store(out + token * N + column, total, inside)
