import pytest

from hydralm.model.mixers.mamba3 import Mamba3, Mamba3Config
from tests.support.interpreter import quick_interpreter  # noqa: F401
from tests.support.numerics import DEVICE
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
