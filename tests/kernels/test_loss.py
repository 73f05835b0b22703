import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from hydralm.kernels import nvrtc
from hydralm.kernels.loss import IGNORED, chunked, head_cross_entropy, select_backend
from tests.support.aot import GPUS, compile_launches
from tests.support.hopper import GPU_BACKENDS
from tests.support.numerics import DEVICE, assert_close, poisoned_memory


def make_inputs(tokens, width, vocabulary, dtype=torch.float32, scale=1.0):
    hidden = (scale * torch.randn(tokens, width, device=DEVICE)).to(dtype).requires_grad_()
    weight = (torch.randn(vocabulary, width, device=DEVICE) / width**0.5).requires_grad_()
    targets = torch.randint(vocabulary, (tokens,), device=DEVICE)
    targets[1::3] = IGNORED
    return hidden, weight, targets


def check(hidden, weight, targets, tolerance, cap=None, backend="triton"):
    exact = [tensor.detach().double().requires_grad_() for tensor in (hidden, weight)]
    expected = head_cross_entropy(*exact, targets, "torch", cap=cap)
    with poisoned_memory():
        got = head_cross_entropy(hidden, weight, targets, backend, cap=cap)
        grads = torch.autograd.grad(3 * got, (hidden, weight))
    assert_close(got, expected, tolerance, "loss")
    for grad, reference in zip(grads, torch.autograd.grad(3 * expected, exact), strict=True):
        assert_close(grad, reference, tolerance, "gradient")
    with torch.no_grad():
        assert head_cross_entropy(hidden, weight, targets, backend, cap=cap) == got


@settings(max_examples=6)
@given(tokens=st.integers(1, 9), vocabulary=st.sampled_from([2, 257, 8200]), scale=st.sampled_from([1, 100]))
def test_the_kernel_matches_the_reference(tokens, vocabulary, scale):
    torch.manual_seed(tokens)
    hidden, weight, targets = make_inputs(tokens, 24, vocabulary, scale=scale)
    targets[0] = (hidden[0] @ weight.T).argmin()  # a loss of 0 would have no relative error
    check(hidden, weight, targets, 1e-4)


@pytest.mark.parametrize("offset", [-200.0, -46.0, 42.0, 200.0])
def test_logits_far_from_zero_neither_overflow_nor_vanish(offset):
    """Near ±44 nats, only some of a row's tiles are shifted."""
    hidden, weight, targets = make_inputs(6, 8, 700)
    hidden.detach()[:, 0], weight.detach()[:, 0] = 1.0, offset
    check(hidden, weight, targets, 2e-3)


def test_the_cap_is_a_scaled_tanh():
    hidden, weight, targets = make_inputs(5, 8, 20, scale=4)
    expected = F.cross_entropy(3 * torch.tanh(hidden @ weight.T / 3), targets, reduction="sum")
    assert_close(head_cross_entropy(hidden, weight, targets, "torch", cap=3), expected, 1e-6)


@pytest.mark.parametrize(
    ("cap", "scale"), [(15, 1), (15.0, 20), (0.5, 1), (44.0, 100), (200.0, 100), (1e6, 1)]
)
def test_capped_logits_match_the_reference(cap, scale):
    """Caps above 44 need the shift, and a huge one must not magnify the rounding of tanh."""
    check(*make_inputs(7, 24, 300, scale=scale), 1e-4, cap)


@pytest.mark.parametrize("cap", [0.0, -1.0, math.inf, math.nan])
def test_a_cap_that_is_no_positive_number_is_refused(cap):
    with pytest.raises(ValueError, match="cap must be a positive, finite number"):
        head_cross_entropy(*make_inputs(4, 8, 20), cap=cap)


def test_a_certain_answer_never_has_a_negative_loss():
    weight = torch.randn(12, 64, device=DEVICE)
    for target in torch.arange(12, device=DEVICE).split(1):
        assert 0 <= head_cross_entropy(weight[target], weight, target, "triton") < 1e-4


def test_chunks_add_up(monkeypatch):
    monkeypatch.setattr(chunked, "LOGITS_PER_CHUNK", 1)
    check(*make_inputs(135, 8, 20), 1e-5)


def test_no_tokens_give_a_zero_gradient():
    check(*make_inputs(0, 8, 20), 0.0)


def test_a_target_outside_the_vocabulary_is_not_hidden():
    hidden, weight, targets = make_inputs(4, 8, 20)
    targets[0] = 20
    assert head_cross_entropy(hidden, weight, targets, "triton").isnan()


def test_wrong_shapes_are_named():
    hidden, weight, targets = make_inputs(4, 8, 20)
    with pytest.raises(ValueError, match=r"got \(4, 8\), \(8, 20\) and \(4,\)"):
        head_cross_entropy(hidden, weight.T, targets)


def bf16_inputs(tokens, width, vocabulary, scale=1):
    hidden, weight, targets = make_inputs(tokens, width, vocabulary, torch.bfloat16, scale)
    return hidden, weight.detach().bfloat16().float().requires_grad_(), targets


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "width", "vocabulary", "scale"),
    [(4500, 256, 32768, 1), (4500, 256, 50257, 15), (9001, 104, 1000, 1), (3, 64, 70, 1)],
)
@pytest.mark.parametrize("cap", [None, 15.0, 200.0])
@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_bf16(backend, tokens, width, vocabulary, scale, cap):
    check(*bf16_inputs(tokens, width, vocabulary, scale), 1e-2, cap, backend)


@pytest.mark.gpu
@pytest.mark.parametrize("cap", [None, 15.0])
def test_bf16_at_a_width_that_tma_cannot_take(cap):
    check(*bf16_inputs(301, 100, 1000), 1e-2, cap, "auto")


@pytest.mark.gpu
@pytest.mark.parametrize("offset", [-200.0, -46.0, 42.0, 200.0])
@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_bf16_logits_far_from_zero(backend, offset):
    hidden, weight, targets = bf16_inputs(600, 8, 700)
    hidden.detach()[:, 0], weight.detach()[:, 0] = 1.0, offset
    exact = head_cross_entropy(hidden.double(), weight.double(), targets, "torch")
    got = head_cross_entropy(hidden, weight, targets, backend)
    assert_close(got, exact, 1e-4)
    assert_close(*(torch.autograd.grad(loss, weight)[0] for loss in (got, exact)), 1e-2)


def test_an_h100_takes_the_cuda_backend_where_it_can():
    def chosen(dtype, width):
        return select_backend("auto", torch.device("meta"), dtype, width).backend

    assert chosen(torch.bfloat16, 104) == "cuda"
    assert chosen(torch.bfloat16, 100) == chosen(torch.float32, 104) == "triton"


@pytest.mark.parametrize(("capped", "shifted"), [(0, 1), (1, 0), (1, 1)])
def test_the_hopper_kernel_keeps_its_tiles_in_registers(capped, shifted):
    (usage,) = nvrtc.build("loss_exponentials.cu", "sm_90a", CAPPED=capped, SHIFTED=shifted).usage.values()
    assert usage.spilled_bytes == 0


def launch():
    for cap, tokens in itertools.product((None, 15.0), (4, 2049)):
        hidden = torch.zeros(tokens, 1024, dtype=torch.bfloat16)
        head_cross_entropy(
            hidden, torch.zeros(32768, 1024), torch.zeros(tokens, dtype=torch.int64), "triton", cap=cap
        )


def test_it_compiles_once_for_each_architecture_and_fits():
    for architecture, kernels in compile_launches(launch, *GPUS).items():
        assert len(kernels) == 4 and not any(kernel.spilled_bytes for kernel in kernels), kernels
        for product in kernels[::2]:
            assert product.shared_memory <= GPUS["sm_86"].shared_memory
            assert ("cp.async.bulk.tensor" in product.ptx) == (architecture == "sm_90")
