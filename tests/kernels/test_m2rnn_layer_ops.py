"""The convolution and the gated norm around M2RNN's recurrence."""

import pytest
import torch
import torch.nn.functional as F

from hydralm.kernels.m2rnn import arguments, causal_conv, gated_norm
from tests.kernels.m2rnn_emulator import both_backends
from tests.support.numerics import DEVICE, assert_close, poisoned_memory

TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 1e-2}


def slices(count, length, channels, dtype):
    """As the layer has them: parts of one wider tensor."""
    return torch.randn(2, length, count * channels, device=DEVICE).to(dtype).split(channels, dim=-1)


def check(op, formula, inputs):
    def run(function, tensors):
        leaves = [x.detach().requires_grad_() for x in tensors]
        y = function(*leaves)
        return y, *torch.autograd.grad(y, leaves, grad.to(y.dtype))

    grad = torch.randn_like(inputs[0])
    with poisoned_memory():
        results = run(op, inputs)
    for got, expected in zip(results, run(formula, [x.double() for x in inputs]), strict=True):
        assert_close(got, expected, TOLERANCES[inputs[0].dtype])


@both_backends
@pytest.mark.parametrize(
    ("dtype", "channels", "taps", "rows"),
    [
        (torch.float32, 80, 4, [[1, 15, 1, 2, 14, 17], [50]]),
        (torch.float32, 80, 4, [[1], [1]]),
        (torch.float32, 80, 4, [[32], [32]]),
        (torch.bfloat16, 264, 4, [[17, 3], [2, 18]]),
        (torch.float32, 7, 6, [[3, 18], [20, 1]]),
        (torch.bfloat16, 6, 1, [[3, 2], [5]]),
    ],
)
def test_conv_matches_conv1d_on_each_document(backend, dtype, channels, taps, rows):
    numbers = [torch.arange(len(row)).repeat_interleave(torch.tensor(row)) for row in rows]
    doc_ids = (torch.stack(numbers) % 2).int().to(DEVICE) if len(rows[0]) > 1 else None

    def formula(x, weight, bias):
        def alone(document):
            return F.conv1d(F.pad(document.T, (taps - 1, 0)), weight[:, None], bias, groups=channels).T

        pieces = [[alone(document) for document in row.split(n)] for row, n in zip(x, rows, strict=True)]
        return F.silu(torch.stack([torch.cat(row) for row in pieces]))

    x = slices(2, sum(rows[0]), channels, dtype)[1]
    inputs = [x, torch.randn(channels, taps, device=DEVICE), torch.randn(channels, device=DEVICE)]
    check(lambda *tensors: causal_conv(*tensors, doc_ids, backend), formula, inputs)


@both_backends
@pytest.mark.parametrize(
    ("dtype", "length", "channels"),
    [(torch.float32, 1, 96), (torch.float32, 35, 96), (torch.bfloat16, 18, 384), (torch.float32, 3, 1031)],
)
def test_gated_norm_matches_the_formula(backend, dtype, length, channels):
    def formula(y, v, gate, skip, weight):
        gated = (y + skip * v) * gate * gate.sigmoid()
        return gated / (gated.square().mean(-1, keepdim=True) + 0.1).sqrt() * weight

    inputs = [*slices(3, length, channels, dtype), *torch.randn(2, channels, device=DEVICE)]
    check(lambda *tensors: gated_norm(*tensors, 0.1, backend), formula, inputs)


@pytest.mark.gpu
def test_rows_past_2_to_the_31_elements_are_found():
    near = torch.randn(1, 33, 96, device=DEVICE, dtype=torch.bfloat16)
    far = near.new_empty(33, 2**26)[None, :, :96].copy_(near)
    weight = torch.randn(96, 4, device=DEVICE)

    def results(x):
        x.requires_grad_()
        y = gated_norm(causal_conv(x, weight, None, None, "cuda"), x, x, *weight.T[:2], 1e-5, "cuda")
        return y, *torch.autograd.grad(y, x, y.detach())

    assert all(map(torch.equal, results(far), results(near)))


def test_tensors_on_two_devices_never_reach_a_kernel():
    x = torch.randn(1, 5, 8, device=DEVICE)
    with pytest.raises(ValueError, match="must be on one device"):
        arguments.struct(x, x.to("meta"))


def test_bad_input_is_named():
    x, weight = torch.randn(2, 5, 8), torch.randn(8, 4)
    with pytest.raises(ValueError, match="do not fit together"):
        causal_conv(x, weight[:7], None, None)
    with pytest.raises(ValueError, match=r"doc_ids must be int32, of shape \(2, 5\)"):
        causal_conv(x, weight, None, torch.zeros(2, 4, dtype=torch.int32))
    with pytest.raises(ValueError, match="do not fit together"):
        gated_norm(x, x[:1], x, None, weight[:, 0], 1e-5)
    with pytest.raises(ValueError, match="one dtype"):
        gated_norm(x, x.bfloat16(), x, None, weight[:, 0], 1e-5)
