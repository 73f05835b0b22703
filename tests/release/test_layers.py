"""The public layers keep their state dicts and their function, with their default configs."""

import pytest
import torch
from safetensors.torch import load_file

from hydralm import layers
from tests.release.support import STORED, TOLERANCE, fixed_tensor, read_json
from tests.support.numerics import assert_close

WIDTH = 64
X = fixed_tensor("x", (2, 12, WIDTH)) * WIDTH**0.5
DOC_IDS = (torch.arange(12) // 7).int().repeat(2, 1)


def alone(layer):
    return layer(X)


def with_documents(layer):
    return layer(X, DOC_IDS)


def routed(bank):
    gates, expert_ids = fixed_tensor("scores", (24, 4)).softmax(-1).topk(2)
    return bank(X.flatten(0, 1), expert_ids, gates)


def bank(**options):
    return lambda: layers.ExpertBank(4, WIDTH, 32, **options), routed


def streams(count):
    return fixed_tensor("streams", (2, 12, count, WIDTH))


def junction(count, **settings):
    def call(junction):
        read, carry = junction.read(streams(count))
        return junction.write(carry, read.tanh())

    return lambda: layers.make_junction(WIDTH, layers.StreamsConfig(**settings), layers.Norm(WIDTH)), call


def collapse(count, **settings):
    def call(collapse):
        return collapse(streams(count))

    return lambda: layers.make_collapse(WIDTH, layers.StreamsConfig(**settings), layers.Norm(WIDTH)), call


# How each layer is built, and how it is called.
CASES = {
    "Mamba3": (lambda: layers.Mamba3(WIDTH, layers.Mamba3Config()), with_documents),
    "Mamba3-siso": (lambda: layers.Mamba3(WIDTH, layers.Mamba3Config(rank=1)), with_documents),
    "M2RNN": (lambda: layers.M2RNN(WIDTH, layers.M2RNNConfig()), with_documents),
    "Attention": (lambda: layers.Attention(WIDTH, layers.AttentionConfig()), with_documents),
    "MLP": (lambda: layers.MLP(WIDTH, layers.MLPConfig()), alone),
    "MoE": (lambda: layers.MoE(WIDTH, layers.MoEConfig()), lambda layer: layer(X)[0]),
    "ExpertBank": bank(),
    "ExpertBank-bf16": bank(weights="bf16"),
    "ExpertBank-frozen": bank(weights="mxfp4_frozen"),
    "Linear": (lambda: layers.Linear(WIDTH, 16), alone),
    "Norm": (lambda: layers.Norm(WIDTH), alone),
    "Norm-layernorm": (lambda: layers.Norm(WIDTH, "layernorm"), alone),
    "junction": junction(2),
    "junction-dynamic": junction(4, kind="dynamic", n=4),
    "junction-none": junction(1, kind="none"),
    "collapse": collapse(2),
    "collapse-dynamic": collapse(4, kind="dynamic", n=4),
    "collapse-none": collapse(1, kind="none"),
}


def layout_of(layer):
    tensors = layer.state_dict().items()
    return {key: [list(tensor.shape), str(tensor.dtype).removeprefix("torch.")] for key, tensor in tensors}


def output_of(name, layout):
    """At these sizes the weights would take megabytes, so they follow from the stored keys and shapes."""
    build, call = CASES[name]
    layer = build()
    layer.load_state_dict({key: fixed_tensor(key, *form) for key, form in layout.items()}, strict=True)
    return call(layer)


@pytest.mark.parametrize("name", CASES)
def test_a_layer_keeps_its_state_dict_and_its_output(name):
    build, _ = CASES[name]
    layout = read_json(STORED / "state-dicts" / "layers.json")[name]
    assert layout_of(build()) == layout
    expected = load_file(STORED / "state-dicts" / "layer-outputs.safetensors")[name]
    assert_close(output_of(name, layout), expected, TOLERANCE)
