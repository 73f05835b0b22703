import pytest
import torch

from hydralm.kernels.attention.inputs import Heads, attention_inputs
from hydralm.kernels.documents import document_starts
from tests.support import aot
from tests.support.numerics import DEVICE, assert_close, poisoned_memory


def results(heads, shifted, embedded, backend, dtype, rows=2, length=37, device=DEVICE, far=0):
    """Every output and gradient. The operands are the same bf16 values in any dtype."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape, dtype=dtype):
        return torch.randn(shape, generator=generator).bfloat16().to(device, dtype).requires_grad_()

    key_width = heads.kv_heads * heads.head_dim
    leaves = {"projected": random(rows, length, heads.heads * heads.head_dim + 2 * key_width + 16 * embedded)}
    if shifted:
        leaves["shift"] = random(2, key_width, dtype=torch.promote_types(dtype, torch.float32))
    if embedded:
        leaves["embedding"] = random(rows, length, key_width)
    doc_ids = (torch.rand(rows, length, generator=generator) < 4 / length).cumsum(1).to(device)
    positions = torch.arange(length, device=device) - document_starts(doc_ids, doc_ids)
    positions += far * (positions > 0)
    with poisoned_memory():
        outputs = attention_inputs(**leaves, positions=positions, heads=heads, backend=backend)
        gradients = torch.autograd.grad(outputs, list(leaves.values()), [random(*y.shape) for y in outputs])
    return dict(zip(["q", "k", "v", *leaves], [*outputs, *gradients], strict=True))


CASES = [
    (Heads(2, 2, 128, 1e5, True, 1.44), True, True),
    (Heads(4, 2, 48, 1e4, False, 1.0), True, False),
    (Heads(3, 1, 16, 0.0, True, 2.0), False, True),
    (Heads(2, 1, 256, 1e4, False, 1.0), False, False),
]


@pytest.mark.parametrize("case", CASES)
def test_the_kernels_match_the_reference(case):
    expected = results(*case, "torch", torch.float64)
    for name, got in results(*case, "triton", torch.float32).items():
        assert_close(got, expected[name], 1e-4, name)


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_in_bf16_over_long_rows(case):
    expected = results(*case, "torch", torch.float64, 3, 4099)
    for name, got in results(*case, "triton", torch.bfloat16, 3, 4099).items():
        assert_close(got, expected[name], 4e-3, name)


@pytest.mark.gpu
def test_bf16s_quicker_cosine_holds_a_million_tokens_into_a_document():
    expected = results(*CASES[0], "triton", torch.float32, far=2**20)
    for name, got in results(*CASES[0], "triton", torch.bfloat16, far=2**20).items():
        assert_close(got, expected[name], 4e-3, name)


def launch_both():
    results(*CASES[0], "triton", torch.bfloat16, device="cpu")


def test_the_kernels_compile_for_each_gpu_without_spills():
    for kernels in aot.compile_launches(launch_both, "sm_86", "sm_90").values():
        assert [kernel.spilled_bytes for kernel in kernels] == [0, 0]
