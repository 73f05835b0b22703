"""The triton backend: launches of the grouped kernels."""

from typing import Any

import torch
import triton
from torch import Tensor

from hydralm.kernels.experts import decoder, products
from hydralm.kernels.experts.sort import Segments
from hydralm.kernels.experts.tiles import Tile, Tiles, tiles_for
from hydralm.kernels.experts.weights import ExpertWeights


def _tiles(x: Tensor, segments: Segments, packed: bool) -> Tiles:
    return tiles_for(x, packed, len(segments.order) // (len(segments.starts) - 1))


def _multiply(
    kernel: Any,
    tile: Tile,
    tensors: tuple[Tensor | None, ...],
    segments: Segments,
    weights: ExpertWeights,
    top_k: int,
    transposed: bool = False,
) -> None:
    experts, outputs, inputs = weights.shape
    values, scales = weights.values, weights.scales
    if scales is None:
        form = decoder.DENSE_TRANSPOSED if transposed else decoder.DENSE
    elif transposed:
        form, (values, scales) = decoder.MXFP4_TRANSPOSED, decoder.transpose(values, scales)
    else:
        form, values = decoder.MXFP4, decoder.as_words(values)
    if transposed:
        outputs, inputs = inputs, outputs
    slots = len(segments.order)
    row_tiles = slots // tile.rows + min(experts, slots)
    pointers = (*tensors, segments.order, segments.starts, values, scales)
    kernel[(row_tiles * triton.cdiv(outputs, tile.outputs),)](
        *pointers, form, experts, outputs, inputs, top_k, PARTS=tile.parts, **tile.arguments
    )


def linear(
    x: Tensor,
    segments: Segments,
    weights: ExpertWeights,
    slots_a_row: int = 0,
    transposed: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """[slots, out] in slot order, from sorted rows or from rows that each serve `slots_a_row` slots."""
    if out is None:
        out = x.new_empty(len(segments.order), weights.shape[2 if transposed else 1])
    tile = _tiles(x, segments, weights.packed).linear
    _multiply(products.grouped_linear, tile, (x, out), segments, weights, slots_a_row, transposed)
    return out


def sum_slots(
    rows: Tensor,
    expert_ids: Tensor,
    experts: int,
    terms: Tensor | None = None,
    term_sums: Tensor | None = None,
) -> Tensor:
    """Each token's sum of rows. The same launch adds up each slot's `terms`, into `term_sums`."""
    (tokens, top_k), width = expert_ids.shape, rows.shape[1]
    out = rows.new_empty(tokens, width)
    tile, count = min(triton.next_power_of_2(width), 1024), 0 if terms is None else terms.shape[-1]
    products.sum_slots[tokens, triton.cdiv(width, tile)](
        rows,
        expert_ids,
        out,
        terms,
        term_sums,
        experts,
        width,
        top_k,
        count,
        tile,
        num_warps=max(tile // 256, 1),
    )
    return out


def swiglu(x: Tensor, segments: Segments, gate_up: ExpertWeights, top_k: int, both: Tensor | None) -> Tensor:
    """The sorted, weighted input of the down projection. Gate and up go to `both`, if it is given."""
    hidden = x.new_empty(len(segments.order), gate_up.shape[1] // 2)
    tile = _tiles(x, segments, gate_up.packed).swiglu_forward
    _multiply(products.swiglu_forward, tile, (x, segments.gates, both, hidden), segments, gate_up, top_k)
    return hidden


def swiglu_gradients(
    grad_y: Tensor, segments: Segments, down: ExpertWeights, top_k: int, both: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradient of gate and up, and terms [tokens, k, n] that add up to that of the routing weights."""
    tile = _tiles(grad_y, segments, down.packed).swiglu_backward
    grad_both = torch.empty_like(both)
    terms = both.new_empty(len(grad_y), top_k, triton.cdiv(down.shape[2], tile.outputs), dtype=torch.float32)
    tensors = (grad_y, segments.gates, both, grad_both, terms)
    _multiply(products.swiglu_backward, tile, tensors, segments, down, top_k, transposed=True)
    return grad_both, terms


def sum_runs(parts: Tensor, starts: Tensor, runs: int, out: Tensor, add: bool) -> None:
    """Each expert's sum over equal runs of the rows. Expert e's part of run r is parts[r + e]."""
    size, tile = out[0].numel(), 2048
    products.sum_runs[triton.cdiv(size, tile), len(out)](parts, starts, out, runs, size, add, tile)


def weight_gradient(
    left: Tensor, right: Tensor, segments: Segments, top_k: int, gather_left: bool, out: Tensor, add: bool
) -> None:
    experts, outputs, inputs = out.shape
    tile = _tiles(left, segments, packed=False).weight_gradient
    grid = (triton.cdiv(inputs, tile.inputs), triton.cdiv(outputs, tile.outputs), experts)
    products.weight_gradient[grid](
        left,
        right,
        out,
        segments.order,
        segments.starts,
        experts,
        outputs,
        inputs,
        top_k,
        gather_left,
        add,
        **tile.arguments,
    )
