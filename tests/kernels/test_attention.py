import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hydralm.kernels.attention import document_attention
from hydralm.kernels.attention.op import BLOCK, block_mask
from hydralm.kernels.documents import document_starts
from tests.support.numerics import DEVICE, assert_close


def starts_of(lengths):
    doc_ids = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))[None]
    return document_starts(doc_ids.int().to(DEVICE), doc_ids)


def listed(counts, indices):
    return {(row, int(j)) for row, n in enumerate(counts[0, 0]) for j in indices[0, 0, row, :n]}


@settings(max_examples=40)
@given(st.lists(st.sampled_from([1, 5, 127, 128, 129, 256, 300, 511]), min_size=1, max_size=5))
def test_the_block_mask_lists_exactly_the_blocks_that_hold_visible_keys(lengths):
    visible = torch.block_diag(*(torch.ones(n, n).tril() for n in lengths))
    tiles = {
        (i, j): tile
        for i, band in enumerate(visible.split(BLOCK))
        for j, tile in enumerate(band.split(BLOCK, 1))
    }
    full = {place for place, tile in tiles.items() if tile.all() and place[0] != place[1]}
    partial = {place for place, tile in tiles.items() if tile.any()} - full

    mask = block_mask(starts_of(lengths))
    assert listed(mask.kv_num_blocks, mask.kv_indices) == partial
    assert listed(mask.full_kv_num_blocks, mask.full_kv_indices) == full
    assert listed(mask.q_num_blocks, mask.q_indices) == {(j, i) for i, j in partial}
    assert listed(mask.full_q_num_blocks, mask.full_q_indices) == {(j, i) for i, j in full}
    positions = torch.arange(sum(lengths), device=DEVICE)
    assert torch.equal(mask.mask_mod(0, 0, positions[:, None], positions).cpu(), visible.bool())


@pytest.mark.parametrize("lengths", [[1, 30, 19], [128, 300, 1, 200]])
def test_attention_matches_each_document_on_its_own(lengths):
    dtype, tolerance = (torch.bfloat16, 1e-2) if DEVICE.type == "cuda" else (torch.float32, 1e-5)
    inputs = [torch.randn(1, heads, sum(lengths), 32, device=DEVICE).to(dtype) for heads in (4, 2, 2)]
    inputs = [tensor.requires_grad_() for tensor in inputs]
    exact = [tensor.detach().double().requires_grad_() for tensor in inputs]
    pieces = []
    for q, k, v in zip(*(tensor.split(lengths, dim=2) for tensor in exact), strict=True):
        scores = q @ k.repeat_interleave(2, dim=1).mT / 32**0.5
        future = torch.ones_like(scores, dtype=torch.bool).triu(1)
        pieces.append(scores.masked_fill(future, -torch.inf).softmax(-1) @ v.repeat_interleave(2, dim=1))
    got, expected = document_attention(*inputs, starts_of(lengths)), torch.cat(pieces, dim=2)
    assert_close(got, expected, tolerance)
    upstream = torch.randn_like(got)
    grads = (
        torch.autograd.grad(got, inputs, upstream),
        torch.autograd.grad(expected, exact, upstream.double()),
    )
    for name, grad, reference in zip("qkv", *grads, strict=True):
        assert_close(grad, reference, tolerance, name)
