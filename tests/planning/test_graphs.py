"""Graphs small enough to cost by hand."""

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from hydralm.planning.graphs import Scale, inputs_of, schedule

TRACED_ROWS, ROWS, WIDTH = 101, 3, 8
ROW_BYTES, WEIGHT_BYTES = 4 * ROWS * WIDTH, 4 * WIDTH * WIDTH


def scheduled(function, fused):
    """The weight is resident, and x is the graph's to free."""
    graph = make_fx(function, tracing_mode="fake")(
        torch.ones(TRACED_ROWS, WIDTH), torch.ones(WIDTH, WIDTH)
    ).graph
    scale = Scale(TRACED_ROWS, ROWS)
    return schedule(graph, scale, scale.buffers(inputs_of(graph)[1:]), fused)


def chain(x, weight):
    return (x.sin() + x.cos()) @ weight.T


def test_pointwise_values_are_written_only_where_a_product_needs_them():
    kernels, peak = scheduled(chain, fused=True)
    assert [kernel.traffic for kernel in kernels] == [2 * ROW_BYTES, 2 * ROW_BYTES + WEIGHT_BYTES]
    assert [kernel.work.flops for kernel in kernels] == [0, 2 * ROWS * WIDTH * WIDTH]
    assert peak == 2 * ROW_BYTES


def test_without_compilation_every_op_but_a_view_is_a_kernel():
    kernels, peak = scheduled(chain, fused=False)
    assert len(kernels) == 4
    assert peak == 3 * ROW_BYTES


def test_a_slice_is_read_in_part_but_keeps_its_whole_storage_alive():
    kernels, peak = scheduled(lambda x, weight: (x @ weight)[:, :2].exp(), fused=True)
    assert kernels[1].traffic == 2 * ROW_BYTES // 4
    assert peak == 2 * ROW_BYTES


def test_a_reduction_is_written_and_its_input_read_again():
    kernels, _ = scheduled(lambda x, _: x / x.square().sum(1, keepdim=True), fused=True)
    assert [kernel.traffic for kernel in kernels] == [ROW_BYTES + 4 * ROWS, 2 * ROW_BYTES + 4 * ROWS]
