import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hydralm.kernels.experts import ExpertWeights, expert_linear
from hydralm.kernels.mxfp4 import SCALE_RULES, Packed, clipped, dequantise, quantise
from tests.support.numerics import DEVICE, poisoned_memory

QUANTISERS = ["torch", "triton"]
MAGNITUDES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]

# Triton's interpreter computes with NumPy, which reports the overflows that these tests ask for.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


def on_grid(blocks, scales):
    """Zeros that bring a bank to the shapes that the cuda backend takes."""
    rows, columns = -scales.shape[1] % 16, -scales.shape[2] % 2
    pad = torch.nn.functional.pad
    return ExpertWeights(pad(blocks, (0, 0, 0, columns, 0, rows)), pad(scales, (0, columns, 0, rows)))


def packed_linear(x, ids, blocks, scales, backend):
    weights = on_grid(blocks, scales) if backend == "cuda" else ExpertWeights(blocks, scales)
    x = torch.nn.functional.pad(x, (0, weights.shape[2] - x.shape[-1]))
    return expert_linear(x, ids, weights, backend=backend)[..., : scales.shape[1]]


def decoded_by_kernel(packed, backend, dtype, tokens=1):
    """Each element has a row to itself, so that no inf meets a zero of x."""
    blocks, scales = packed.blocks.reshape(-1, 1, 16), packed.scales.reshape(-1, 1)
    position = torch.arange(32, device=DEVICE)[:, None]
    keep = (position // 2 == torch.arange(16, device=DEVICE)) * (15 << position % 2 * 4)
    rows = (blocks & keep.byte()).view(1, -1, 1, 16), scales.expand(-1, 32).reshape(1, -1, 1)
    x = torch.ones(tokens, 32, dtype=dtype, device=DEVICE)
    ids = torch.zeros(tokens, 1, dtype=torch.int32, device=DEVICE)
    return packed_linear(x, ids, *rows, backend)[-1].reshape(*packed.scales.shape[:-1], -1)


def check_decoding(case, backend):
    given, expected = case.tensors("in"), case.tensors("out")["decoded"]
    packed = Packed(given["packed"].unflatten(-1, (-1, 16)), given["scales"])
    assert_same(dequantise(packed), expected)
    assert_same(decoded_by_kernel(packed, backend, torch.float32), expected)


def check_quantising(case, backend):
    values, expected = case.tensors("in")["w"], case.tensors("out")
    for rule in {name.rpartition("_")[0] for name in expected}:
        packed = quantise(values, rule, backend="triton" if backend == "cuda" else backend)
        assert_same(packed.scales, expected[f"{rule}_scales"])
        # Under scale byte 0 torchao divides by another power of two than it decodes with.
        portable = (packed.scales != 0) | (values.unflatten(-1, (-1, 32)) == 0).all(-1)
        for got, name in ((packed.blocks, "packed"), (dequantise(packed), "decoded")):
            wanted = expected[f"{rule}_{name}"].view(*portable.shape, -1)
            assert_same(got.view_as(wanted)[portable], wanted[portable])


def check_gpt_oss(case, backend):
    given, parameters, options = case.tensors("in"), case.tensors("param"), case.options
    ids, outputs = given["expert_index"], {}

    def project(x, name):
        packed = Packed(parameters[f"{name}_blocks"], parameters[f"{name}_scales"])
        outputs[name] = dequantise(packed).mT
        assert_same(outputs[name], case.tensors("out")[name])
        return packed_linear(x, ids, *packed, backend) + parameters[f"{name}_bias"][ids]

    both, limit = project(given["x"], "gate_up_proj"), options["limit"]
    gate, up = both[..., 0::2].clamp(max=limit), both[..., 1::2].clamp(-limit, limit)
    rows = project((up + 1) * gate * torch.sigmoid(options["alpha"] * gate), "down_proj")
    case.check_outputs({**outputs, "y": (rows * given["expert_weight"][..., None]).sum(1)})


@pytest.mark.vectors(file="mxfp4", backends=["torch", "triton", "cuda"])
def test_mxfp4_vectors(case, backend):
    given = case.tensors("in")
    check = check_gpt_oss if "x" in given else check_quantising if "w" in given else check_decoding
    check(case, backend)


def every_code_and_scale():
    """Blocks [256, 1, 16] that hold each code in both nibbles, one block a scale byte."""
    code = torch.arange(16, device=DEVICE)
    blocks = (code | (code + 5) % 16 << 4).byte().expand(256, 1, 16).contiguous()
    return Packed(blocks, torch.arange(256, device=DEVICE).byte()[:, None])


def test_the_reference_decodes_every_code_under_every_scale():
    packed = every_code_and_scale()
    elements = torch.tensor(MAGNITUDES + [-m for m in MAGNITUDES], dtype=torch.float64)
    expected = (
        elements
        * torch.tensor([2.0 ** (b - 127) for b in range(255)] + [torch.nan], dtype=torch.float64)[:, None]
    )
    for dtype in (torch.float32, torch.bfloat16):
        assert_same(dequantise(packed, dtype)[:, 0::2].cpu(), expected.to(dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "cuda"])
@pytest.mark.parametrize(
    ("dtype", "tokens"), [(torch.float32, 1), (torch.bfloat16, 1), (torch.bfloat16, 200)]
)
def test_kernels_decode_every_code_under_every_scale(backend, dtype, tokens):
    packed = every_code_and_scale()
    assert_same(decoded_by_kernel(packed, backend, dtype, tokens), dequantise(packed, dtype))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kernels", "dtype"), [("triton", torch.float32), ("triton", torch.bfloat16), ("hopper", torch.bfloat16)]
)
def test_the_input_gradient_decodes_every_code_under_every_scale(kernels, dtype):
    from hydralm.kernels.experts import hopper, passes

    blocks, scales = (tensor.zero_() for tensor in Packed.empty((1, 64, 32 * 256), DEVICE))
    blocks[0, 3], scales[0, 3] = (tensor[:, 0] for tensor in every_code_and_scale())
    weights = ExpertWeights(blocks, scales)
    if kernels == "hopper" and not hopper.takes(DEVICE, dtype, (weights,)):
        pytest.skip("needs a Hopper GPU")
    segments = passes.sort_slots(torch.zeros(1, 1, dtype=torch.int32, device=DEVICE), experts=1)
    grad = torch.ones(1, 64, dtype=dtype, device=DEVICE)
    assert_same(
        passes.PRODUCTS[kernels].linear(grad, segments, weights, transposed=True)[0],
        weights.dense(dtype)[0, 3],
    )


@settings(max_examples=12)
@given(
    rows=st.integers(1, 40),
    blocks=st.integers(1, 3),
    exponent=st.integers(-140, 120),
    rule=st.sampled_from(SCALE_RULES),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_both_quantisers_pick_the_nearest_code(rows, blocks, exponent, rule, dtype):
    exponent = max(exponent, -120) if dtype == torch.bfloat16 else exponent
    values = (torch.randn(2, rows, 32 * blocks).double() * 2.0**exponent).to(DEVICE, dtype)
    with poisoned_memory():
        packed, fused = (quantise(values, rule, backend=backend) for backend in QUANTISERS)
    assert_same(fused, packed)
    scale = 2.0 ** (packed.scales.double() - 127).repeat_interleave(32, -1)
    candidates = torch.tensor(MAGNITUDES, device=DEVICE) * scale[..., None]
    nearest = (candidates - values.double().abs()[..., None]).abs().amin(-1)
    assert ((dequantise(packed).double() - values.double()).abs() <= nearest + 1e-9 * scale).all()


@pytest.mark.parametrize("backend", QUANTISERS)
@pytest.mark.parametrize("value", [torch.nan, -torch.nan, torch.inf, -torch.inf])
def test_a_non_finite_value_makes_its_block_nan(backend, value):
    values = torch.randn(2, 64, device=DEVICE)
    values[1, 7] = value
    is_nan = dequantise(quantise(values, backend=backend)).isnan().view(4, 32)
    assert is_nan.sum(1).tolist() == [0, 0, 32, 0]


def test_only_rules_that_round_down_clip():
    values = torch.zeros(3, 32)
    values[:, 0] = torch.tensor([6.0, -6.5, 7.5])
    counts = {rule: clipped(values, quantise(values, rule).scales).sum().item() for rule in SCALE_RULES}
    assert counts == {"floor": 2, "even": 1, "rceil": 0, "deepseek": 0}


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: quantise(torch.ones(2, 48)), ValueError, "multiples of 32"),
        (lambda: quantise(torch.ones(2, 32).long()), TypeError, "not torch.int64"),
        (lambda: quantise(torch.ones(2, 32), "round"), ValueError, "Use one of: even"),
        (
            lambda: quantise(torch.ones(2, 32), out=Packed.empty((3, 32))),
            ValueError,
            r"needs scales \(2, 1\)",
        ),
        (lambda: dequantise(Packed(torch.ones(1, 16), torch.ones(1))), TypeError, "must be uint8"),
        (
            lambda: dequantise(Packed(torch.ones(2, 16).byte(), torch.ones(1).byte())),
            ValueError,
            "need blocks",
        ),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
