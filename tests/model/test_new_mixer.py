"""The worked example in docs/architecture.md."""

import torch

from hydralm.model import registry
from hydralm.model.regions import compile_model, find_regions
from tests.support.docs import python_examples
from tests.support.models import build, gradients, random_batch, tiny_config
from tests.support.numerics import assert_close


def test_the_documented_mixer_joins_the_model(monkeypatch):
    module, _config_entry, registration = python_examples("architecture.md")
    exec(module, names := {"__name__": __name__})
    monkeypatch.setitem(registry.MIXERS, "S", eval(f"{{{registration}}}", vars(registry) | names)["S"])
    config = tiny_config()
    config.model.pattern, config.model.shift = "S-S", names["ShiftConfig"]()
    model = build(config)
    assert len(find_regions(model)["shift"]) == 2

    tokens = random_batch(1, 10).tokens
    doc_ids = (torch.arange(10, device=tokens.device) >= 4).int()[None]
    assert_close(model(tokens, doc_ids)[:, 4:], model(tokens[:, 4:]), 1e-5)
    compile_model(model, "regional", "aot_eager")
    assert all(grad.any() for grad in gradients(model, random_batch()).values())
