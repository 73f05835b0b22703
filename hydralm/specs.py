"""Megatron `ModuleSpec`s for our mixers, for people who already run Megatron-LM. See docs/scaling.md."""

from typing import Any

from hydralm.model.megatron import MixerAdapter, ModuleSpec, layer_spec
from hydralm.model.mixers.m2rnn import M2RNN, M2RNNConfig
from hydralm.model.mixers.mamba3 import Mamba3, Mamba3Config

__all__ = ["MixerAdapter", "layer_spec", "m2rnn_layer_spec", "mamba3_layer_spec"]


def mamba3_layer_spec(config: Mamba3Config, **options: Any) -> ModuleSpec:
    """`options` go to `Mamba3`: `backend` and `residual_branches`."""
    return layer_spec(lambda width: Mamba3(width, config, **options))


def m2rnn_layer_spec(config: M2RNNConfig, **options: Any) -> ModuleSpec:
    """`options` go to `M2RNN`: `backend` and `residual_branches`."""
    return layer_spec(lambda width: M2RNN(width, config, **options))
