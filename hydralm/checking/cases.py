"""Random operands for each op that a model uses, in the shapes of one of its micro-batches."""

from collections.abc import Iterator
from dataclasses import asdict

import torch
from torch import Tensor

from hydralm.kernels.description import Case, MicroBatch, Tensors
from hydralm.kernels.registry import OPS
from hydralm.model.config import ModelConfig
from hydralm.model.mixers.mamba3 import Mamba3
from hydralm.model.registry import MIXERS


def cases_of(config: ModelConfig, batch: MicroBatch) -> Iterator[Case]:
    """One at a time, since each holds its operands."""
    width = config.width
    if config.streams.kind != "none":
        shape = asdict(config.streams) | {
            "width": width,
            "norm": config.norm,
            "iterations": config.streams.iterations,
        }
        yield from OPS["mhc"].cases(shape, batch)
    if "M" in config.pattern:
        with torch.device("meta"):
            shape = asdict(config.mamba) | vars(Mamba3(width, config.mamba))
        yield from OPS["mamba3"].cases(shape, batch)
        yield _layer("M", OPS["mamba3"].backends, config, batch)
    if "R" in config.pattern:
        yield from OPS["m2rnn"].cases(asdict(config.m2rnn), batch)
        yield _layer("R", OPS["m2rnn"].backends, config, batch)
    if "*" in config.pattern:
        yield from OPS["attention"].cases({"window": None} | asdict(config.attention), batch)
    if "E" in config.pattern:
        shape = asdict(config.moe) | {"width": width, "hidden": config.moe.width}
        yield from OPS["experts"].cases(shape, batch)
    yield from OPS["loss"].cases({"width": width, "vocab_size": config.vocab_size, "cap": None}, batch)


def _layer(letter: str, gpu_backends: tuple[str, ...], config: ModelConfig, batch: MicroBatch) -> Case:
    """A whole mixer at its initial weights, for the kernels that it runs around its op."""
    kind = MIXERS[letter]
    with batch.device:
        layers = {
            backend: kind.module(config.width, getattr(config, kind.name), backend=backend)
            for backend in ("torch", *gpu_backends)
        }
    weights = dict(layers["torch"].named_parameters())

    def run(t: Tensors, backend: str) -> Tensor:
        parameters = {name: t[name] for name in weights}
        return torch.func.functional_call(layers[backend], parameters, (t["x"], t["doc_ids"]))

    rows = {"x": batch.activation(config.width), "doc_ids": batch.doc_ids()}
    return Case(f"{kind.op} layer", gpu_backends, run, rows, weights, batch.noise(config.width))
