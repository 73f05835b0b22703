"""Random operands for each op that a model uses, in the shapes of one of its micro-batches."""

from collections.abc import Iterator

import torch
from torch import Tensor

from hydralm.kernels.description import Case, MicroBatch, Tensors
from hydralm.kernels.registry import OPS
from hydralm.model.config import MixerSpec, ModelConfig
from hydralm.model.stack import HydraLM, build_mixer


def cases_of(model: HydraLM, batch: MicroBatch) -> Iterator[Case]:
    """One at a time, since each holds its operands."""
    for op, shape in model.op_calls():
        yield from OPS[op].cases(shape, batch)
    for spec in model.config.specs().values():
        if spec.mixer.op in ("mamba3", "m2rnn"):
            yield _layer(spec, OPS[spec.mixer.op].backends, model.config, batch)


def _layer(spec: MixerSpec, gpu_backends: tuple[str, ...], config: ModelConfig, batch: MicroBatch) -> Case:
    """A whole mixer at its initial weights, for the kernels that it runs around its op."""
    with batch.device:
        layers = {backend: build_mixer(spec, config, backend) for backend in ("torch", *gpu_backends)}
    weights = dict(layers["torch"].named_parameters())

    def run(t: Tensors, backend: str) -> Tensor:
        parameters = {name: t[name] for name in weights}
        return torch.func.functional_call(layers[backend], parameters, (t["x"], t["doc_ids"]))

    rows = {"x": batch.activation(config.width), "doc_ids": batch.doc_ids()}
    return Case(f"{spec.mixer.op} layer", gpu_backends, run, rows, weights, batch.noise(config.width))
