import pytest
import torch

from hydralm.common.settings import SettingError
from hydralm.model.mixers.mamba3 import Mamba3, Mamba3Config
from tests.support.interpreter import quick_interpreter  # noqa: F401
from tests.support.numerics import DEVICE, assert_close
from tests.support.vectors import doc_ids_of

pytestmark = pytest.mark.usefixtures("quick_interpreter")

BACKENDS = ["torch", "triton"]


@pytest.mark.vectors(file="mamba3_layer", backends=BACKENDS)
def test_layer_vectors(case, backend):
    options = case.options
    config = Mamba3Config(
        rank=options["mimo_rank"] if options["is_mimo"] else 1,
        state_size=options["d_state"],
        head_dim=options["headdim"],
        expand=options["expand"],
        groups=options["ngroups"],
        rope_fraction=options["rope_fraction"],
        min_decay_rate=options["A_floor"],
        output_norm=options["is_outproj_norm"],
    )
    layer = Mamba3(options["d_model"], config, backend=backend).to(DEVICE)
    layer.load_state_dict(case.tensors("param"))
    leaves = case.leaves()
    y = layer(leaves["x"], doc_ids_of(leaves.get("cu_seqlens")))
    case.check_outputs({"y": y})
    case.check_gradients(y, leaves | dict(layer.named_parameters()))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("rank", [1, 4])
def test_stepping_at_head_width_16_matches_forward_and_keeps_the_weights(rank, backend):
    layer = Mamba3(16, Mamba3Config(rank=rank, state_size=16, head_dim=16), backend=backend).to(DEVICE)
    weights = {name: weight.clone() for name, weight in layer.state_dict().items()}
    x = torch.randn(1, 7, 16, device=DEVICE)
    state = layer.new_state(1, 7, DEVICE, x.dtype)
    with torch.no_grad():
        stepped = torch.cat([layer(piece, state=state) for piece in x.split([4, 1, 1, 1], 1)], 1)
        assert_close(stepped, layer(x), 1e-5)
    for name, weight in layer.state_dict().items():
        assert torch.equal(weight, weights[name]), name


def test_reset_parameters_fills_a_layer_built_on_meta():
    with torch.device("meta"):
        layer = Mamba3(32, Mamba3Config(head_dim=8, output_norm=True), residual_branches=16)
    layer.to_empty(device="cpu").requires_grad_(False)
    for parameter in layer.parameters():
        parameter.fill_(torch.nan)
    layer.reset_parameters()
    assert all(parameter.isfinite().all() for parameter in layer.parameters())
    dt = torch.nn.functional.softplus(layer.dt_bias)
    assert dt.min() >= 1e-3 and dt.max() <= 0.1
    assert layer.out_proj.weight.abs().max() == pytest.approx(1 / (64 * 16) ** 0.5, rel=0.02)


@pytest.mark.parametrize(
    ("key", "value"),
    [("rank", 3), ("head_dim", 48), ("groups", 3), ("state_size", 7), ("expand", 0), ("rope_fraction", 0.3)],
)
def test_bad_settings_are_named(key, value):
    with pytest.raises(SettingError, match=f"model.mamba.{key}={value}"):
        Mamba3Config(**{key: value}).check(64)
