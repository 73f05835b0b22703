"""Packed experts that get their fp32 master weights only when training starts.

`Trainer` builds its optimizer before it calls `model.train()`. So each master is a parameter from the
start, but an empty one, and `unpack` fills that same parameter.
"""

import torch
from torch import nn

from hydralm.model.config import ModelConfig
from hydralm.model.stack import HydraLM

SUFFIX = "_master"


def packed(config: ModelConfig) -> ModelConfig:
    return config.with_experts(lambda each: {"weights": "bf16" if each.weights == "bf16" else "mxfp4_frozen"})


def reserve(model: HydraLM, config: ModelConfig) -> dict[str, nn.Parameter]:
    """Add an empty parameter for each that `config` has and the packed `model` lacks. Returns them."""
    present, reserved = dict(model.named_parameters()), {}
    for name, _ in _skeleton(model, config).named_parameters():
        if name not in present:
            owner, _, leaf = name.rpartition(".")
            reserved[name] = nn.Parameter(torch.empty(0, dtype=torch.float32, device=model.device))
            model.get_submodule(owner).register_parameter(leaf + SUFFIX, reserved[name])
    return reserved


def unpack(model: HydraLM, config: ModelConfig, names: list[str]) -> None:
    """Replace the owner of each reserved parameter by one that trains, from the decoded values."""
    skeleton = _skeleton(model, config)
    for owner in dict.fromkeys(name.rpartition(".")[0] for name in names):
        old, new = model.get_submodule(owner), skeleton.get_submodule(owner).to_empty(device=model.device)
        new.load_state_dict({key: value for key, value in old.state_dict().items() if SUFFIX not in key})
        for leaf, decoded in list(new.named_parameters(recurse=False)):
            master = old.get_parameter(leaf + SUFFIX)
            master.data = decoded.data
            new.register_parameter(leaf, master)
        model.set_submodule(owner, new.train(old.training))
    model.config = config
    for mixer in model.mixers:
        mixer.refresh()


def _skeleton(model: HydraLM, config: ModelConfig) -> HydraLM:
    with torch.device("meta"):
        return HydraLM(config, model.kernels)
