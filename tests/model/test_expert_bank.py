import pytest
import torch

from hydralm.common.settings import SettingError
from hydralm.kernels.mxfp4 import dequantise, quantise
from hydralm.model.expert_bank import ExpertBank
from hydralm.model.mixers.config import WEIGHT_MODES
from tests.support.numerics import DEVICE, assert_close, poisoned_memory

EXPERTS, WIDTH, HIDDEN = 3, 64, 64


def make_bank(weights="mxfp4", **options):
    with DEVICE:
        bank = ExpertBank(EXPERTS, WIDTH, HIDDEN, weights=weights, **options)
    bank.auto_repack = False  # as in the trainer; test_own_loop.py has the default
    return bank


def make_batch(tokens=5, dtype=torch.float32):
    gates, ids = torch.rand(tokens, EXPERTS, device=DEVICE).topk(2)
    return torch.randn(tokens, WIDTH, device=DEVICE, dtype=dtype), ids, gates


def perturb(bank):
    with torch.no_grad():
        for master in bank.parameters():
            master.add_(torch.randn_like(master), alpha=0.1)


def addresses(bank):
    return {name: buffer.data_ptr() for name, buffer in bank.named_buffers()}


@pytest.mark.parametrize("weights", ["bf16", "mxfp4"])
def test_the_state_is_the_masters(weights):
    bank = make_bank(weights)
    shapes = {"gate_up_proj": (EXPERTS, 2 * HIDDEN, WIDTH), "down_proj": (EXPERTS, WIDTH, HIDDEN)}
    assert {name: tensor.shape for name, tensor in bank.state_dict().items()} == shapes
    assert sum(p.numel() for p in bank.parameters() if p.dtype == torch.float32) == bank.weight_count


def test_a_frozen_bank_takes_17_bytes_a_block_and_passes_gradients_on():
    bank = make_bank("mxfp4_frozen")
    x, ids, gates = make_batch()
    grads = torch.autograd.grad(bank(x.requires_grad_(), ids, gates.requires_grad_()).sum(), (x, gates))
    assert all(grad.all() for grad in grads)
    assert not list(bank.parameters())
    assert sum(buffer.nbytes for buffer in bank.buffers()) == bank.weight_count // 32 * 17
    assert bank.state_dict()["gate_up_proj_blocks"].shape == (EXPERTS, 2 * HIDDEN, WIDTH // 32, 16)


def test_gradients_go_straight_through_to_the_masters():
    bank, dense, batch = make_bank(scale_rule="floor"), make_bank("bf16"), make_batch()
    dense.load_state_dict({name: dequantise(quantise(w, "floor")) for name, w in bank.state_dict().items()})
    for model in (bank, dense):
        model(*batch).square().sum().backward()
    for got, expected in zip(bank.parameters(), dense.parameters(), strict=True):
        assert_close(got.grad, expected.grad, 1e-5)


@pytest.mark.parametrize(
    ("weights", "backend"),
    [("mxfp4", "auto"), ("bf16", "auto"), pytest.param("mxfp4", "cuda", marks=pytest.mark.gpu)],
)
def test_repack_follows_the_masters_in_place(weights, backend):
    bank, fresh = make_bank(weights, backend=backend), make_bank(weights, backend="torch")
    batch, before = make_batch(dtype=torch.bfloat16), addresses(bank)
    perturb(bank)
    bank.repack()
    fresh.load_state_dict(bank.state_dict())
    assert_close(bank(*batch), fresh(*batch), 1e-2)
    assert addresses(bank) == before


def test_before_quantisation_begins_the_bank_is_dense():
    bank, dense, batch = make_bank(), make_bank("bf16"), make_batch()
    quantised = bank(*batch)
    bank.repack(quantise=False)
    bank.load_state_dict(bank.state_dict())
    dense.load_state_dict(bank.state_dict())
    assert torch.equal(bank(*batch), dense(*batch))
    assert bank.quantisation_error() == (0, 0)
    bank.repack()
    assert torch.equal(bank(*batch), quantised)
    assert all(buffer.dtype == torch.uint8 for buffer in bank.buffers())


@pytest.mark.parametrize(
    ("source", "target"), [("mxfp4", "mxfp4_frozen"), ("mxfp4_frozen", "mxfp4"), ("mxfp4_frozen", "bf16")]
)
def test_modes_load_each_other(source, target):
    saved, loaded, batch = make_bank(source), make_bank(target), make_batch()
    loaded.load_state_dict(saved.state_dict())
    assert_close(loaded(*batch), saved(*batch), 1e-5)


def test_blocks_of_another_dtype_are_refused():
    bank = make_bank("mxfp4_frozen")
    with pytest.raises(TypeError, match="must be uint8"):
        bank.load_state_dict({name: tensor.float() for name, tensor in bank.state_dict().items()})


@pytest.mark.parametrize("weights", WEIGHT_MODES)
def test_building_on_meta_gives_the_same_bank(weights):
    with torch.device("meta"):
        late = ExpertBank(EXPERTS, WIDTH, HIDDEN, weights=weights)
    with poisoned_memory():
        late.to_empty(device=DEVICE)
    torch.manual_seed(1)
    late.reset_parameters()
    torch.manual_seed(1)
    bank, batch = make_bank(weights), make_batch(dtype=torch.bfloat16)
    assert torch.equal(late(*batch), bank(*batch))


def test_a_non_finite_master_reaches_the_output():
    bank, (x, ids, gates) = make_bank(), make_batch(tokens=20)
    bank.state_dict()["down_proj"][1, 0, 0] = torch.inf
    bank.repack()
    assert torch.equal(bank(x, ids, gates)[:, 0].isnan(), (ids == 1).any(1))


def test_quantisation_error_reflects_the_rule():
    floor, rceil = (make_bank(scale_rule=rule).quantisation_error() for rule in ("floor", "rceil"))
    assert 0.05 < floor.relative_error < 0.2 and 0.05 < rceil.relative_error < 0.2
    assert floor.clipped_fraction > 0.01 and rceil.clipped_fraction == 0


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_auto_prepacks_only_once_it_decodes(compiled):
    bank, plain, batch = make_bank(), make_bank(backend="torch"), make_batch(dtype=torch.bfloat16)
    model = torch.compile(bank, backend="aot_eager", fullgraph=True) if compiled else bank
    model(*batch)
    with torch.no_grad():
        model(*make_batch(tokens=1000, dtype=torch.bfloat16))
    assert "down_proj_fragments" not in addresses(bank)
    for _ in range(2):
        plain.load_state_dict(bank.state_dict())
        with torch.inference_mode():
            assert_close(model(*batch), plain(*batch), 1e-2)
        assert "down_proj_fragments" in addresses(bank)
        perturb(bank)
        bank.repack()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hidden": 48}, "model.moe.width=48 must be a multiple of 32"),
        ({"hidden": 32, "weights": "fp8"}, "model.moe.weights=fp8 must be one of"),
        ({"hidden": 32, "scale_rule": "up"}, "model.moe.scale_rule=up must be one of"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(SettingError, match=message):
        ExpertBank(EXPERTS, WIDTH, **options)
