import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hydralm.kernels.loss import IGNORED, chunked, head_cross_entropy
from tests.support.aot import compile_launches
from tests.support.numerics import DEVICE, assert_close, poisoned_memory


def make_inputs(tokens, width, vocabulary, dtype=torch.float32, scale=1.0):
    hidden = (scale * torch.randn(tokens, width, device=DEVICE)).to(dtype).requires_grad_()
    weight = (torch.randn(vocabulary, width, device=DEVICE) / width**0.5).requires_grad_()
    targets = torch.randint(vocabulary, (tokens,), device=DEVICE)
    targets[1::3] = IGNORED
    return hidden, weight, targets


def check(hidden, weight, targets, tolerance):
    exact = [tensor.detach().double().requires_grad_() for tensor in (hidden, weight)]
    expected = head_cross_entropy(*exact, targets, "torch")
    with poisoned_memory():
        got = head_cross_entropy(hidden, weight, targets, "triton")
        grads = torch.autograd.grad(3 * got, (hidden, weight))
    assert_close(got, expected, tolerance, "loss")
    for grad, reference in zip(grads, torch.autograd.grad(3 * expected, exact), strict=True):
        assert_close(grad, reference, tolerance, "gradient")
    with torch.no_grad():
        assert head_cross_entropy(hidden, weight, targets, "triton") == got


@settings(max_examples=6)
@given(tokens=st.integers(1, 9), vocabulary=st.sampled_from([2, 257, 8200]), scale=st.sampled_from([1, 100]))
def test_the_kernel_matches_the_reference(tokens, vocabulary, scale):
    torch.manual_seed(tokens)
    hidden, weight, targets = make_inputs(tokens, 24, vocabulary, scale=scale)
    targets[0] = (hidden[0] @ weight.T).argmin()  # a loss of 0 would have no relative error
    check(hidden, weight, targets, 1e-4)


def test_chunks_add_up(monkeypatch):
    monkeypatch.setattr(chunked, "LOGITS_PER_CHUNK", 1)
    check(*make_inputs(135, 8, 20), 1e-5)


def test_a_target_outside_the_vocabulary_is_not_hidden():
    hidden, weight, targets = make_inputs(4, 8, 20)
    targets[0] = 20
    assert head_cross_entropy(hidden, weight, targets, "triton").isnan()


def test_wrong_shapes_are_named():
    hidden, weight, targets = make_inputs(4, 8, 20)
    with pytest.raises(ValueError, match=r"got \(4, 8\), \(8, 20\) and \(4,\)"):
        head_cross_entropy(hidden, weight.T, targets)


@pytest.mark.gpu
@pytest.mark.parametrize("vocabulary", [32768, 50257])
def test_bf16(vocabulary):
    check(*make_inputs(4500, 256, vocabulary, torch.bfloat16), 1e-2)


def launch():
    head_cross_entropy(*(tensor.cpu() for tensor in make_inputs(4, 8, 32768)), "triton")


def test_it_compiles_for_both_architectures_without_spills():
    for (kernel,) in compile_launches(launch, "sm_86", "sm_90").values():
        assert kernel.spilled_bytes == 0
