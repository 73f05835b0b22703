import pytest
import torch

from hydralm.common.comparison import assert_close
from hydralm.config.overrides import load_config
from hydralm.kernels.gradients import accumulate_in_place, linear, lookup
from hydralm.model.regions import checkpoint_activations, compile_model
from hydralm.model.stack import meta_model

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def twins(*shape, device):
    plain = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device).requires_grad_()
    fused = plain.detach().clone().requires_grad_()
    plain.grad, fused.grad = torch.ones_like(plain), torch.ones_like(plain)
    accumulate_in_place([fused])
    return plain, fused


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("rows", "spare"), [(16, 0), (24, 40), (19, 45)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
def test_a_product_adds_to_the_gradient_that_is_there(device, rows, spare, dtype, tolerance):
    torch.manual_seed(0)
    x = torch.randn(2, 40, 32).to(device, dtype).requires_grad_()
    upstream = torch.randn(2, 40, rows + spare).to(device, dtype)
    plain, fused = twins(rows, 32, device=device)
    d_x, d_weight = torch.autograd.grad(
        linear(x, fused, None, spare), [x, fused], upstream, allow_unused=True
    )
    linear(x, plain, None, spare).backward(upstream)
    assert d_weight is None
    assert_close(d_x, x.grad, tolerance)
    assert_close(fused.grad, plain.grad, tolerance)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("width", [5, 64, 384])
def test_a_lookup_adds_every_use_of_a_row(device, width):
    torch.manual_seed(0)
    indices = torch.randint(20, (3, 37, 2)).to(device)
    upstream = torch.randn(3, 37, 2, 2 * width).to(device, torch.bfloat16)[..., :width]
    plain, fused = twins(30, width, device=device)
    for table in (plain, fused):
        lookup(indices, table, torch.bfloat16).backward(upstream)
    assert_close(fused.grad, plain.grad, 1e-6)


@pytest.mark.parametrize(
    ("device", "mode", "backend"),
    [
        ("cpu", "none", None),
        ("cpu", "regional", "aot_eager"),
        pytest.param("cuda", "regional", "inductor", marks=pytest.mark.gpu),
    ],
)
def test_a_model_gets_the_same_gradients(device, mode, backend):
    settings = [
        "pattern='*-*-'",
        "width=128",
        "init.output_scale=1",
        "embedding.ngram_rows=64",
        "vocab_size=256",
    ]
    config = load_config(["model=transformer", *(f"model.{setting}" for setting in settings)])
    device, gradients = torch.device(device), []
    tokens = torch.randint(256, (2, 512 if device.type == "cuda" else 8), generator=torch.manual_seed(0)).to(
        device
    )
    for in_place in (False, True):
        model = meta_model(config.model, config.kernels, device)
        model.initialise(device, seed=0)
        torch.nn.init.normal_(model.embedding.ngrams.weight)
        if in_place:
            accumulate_in_place(model.parameters())
            compile_model(model, mode, backend)
            checkpoint_activations(model, ["mlp"])
        for part in (tokens, tokens.flip(1)):
            model.loss(part, part.roll(1, 1))[0].backward()
        gradients.append({name: parameter.grad for name, parameter in model.named_parameters()})
    for name, expected in gradients[0].items():
        assert_close(gradients[1][name], expected, 3e-2 if device.type == "cuda" else 1e-5, name)


def test_megatrons_own_main_grad_is_left_to_megatron():
    weight = torch.ones(8, 8, requires_grad=True)
    weight.main_grad = torch.zeros(8, 8)
    linear(torch.ones(1, 8), weight, None, 0).sum().backward()
    assert weight.grad.all()
    assert not weight.main_grad.any()
