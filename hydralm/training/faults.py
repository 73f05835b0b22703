"""Turning a run's failures into messages that say where the fault is and what to change."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from hydralm.common.errors import UserError
from hydralm.config.schema import RunConfig
from hydralm.data import Batch
from hydralm.model.forward_only import forward_only
from hydralm.model.megatron import run_layer
from hydralm.model.registry import MIXERS
from hydralm.model.stack import HydraLM
from hydralm.parallel.tensors import local
from hydralm.parallel.world import World
from hydralm.training.accumulation import micro_batches


def first_fault(model: HydraLM, batch: Batch, micro_batch_size: int, world: World) -> str:
    """Where the step that was just run on `batch` first stopped being finite, on any rank."""

    def finite(*tensors: Tensor) -> bool:
        return not world.any(not all(tensor.isfinite().all() for tensor in tensors))[0]

    names = [
        f"sublayer {i} ({letter}, {MIXERS[letter].name})" for i, letter in enumerate(model.config.pattern)
    ]
    for part in micro_batches(batch, micro_batch_size, model.device):
        with forward_only():
            streams = model.first_streams(part.tokens)
            if not finite(streams):
                return "the embedding's output"
            for name, layer in zip(names, model.layers, strict=True):
                streams = run_layer(layer, streams, part.doc_ids).streams
                if not finite(streams):
                    return f"the output of {name}"
            if not finite(model.head(streams, part.targets)):
                return "the head's loss"
    backward_order = [("the head", model.head), *reversed(list(zip(names, model.layers, strict=True)))]
    for name, module in [*backward_order, ("the embedding", model.embedding)]:
        if not finite(*(local(p.grad).norm() for p in module.parameters() if p.grad is not None)):
            return f"the gradient of {name}"
    return "the norm of all the gradients"


@contextmanager
def explaining_out_of_memory(config: RunConfig) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        on_host = isinstance(error, MemoryError) or "can't allocate memory" in str(error)
        if not (on_host or isinstance(error, torch.OutOfMemoryError)):
            raise
        raise UserError(f"Out of {'host' if on_host else 'GPU'} memory. Try:{_remedies(config)}") from None


def _remedies(config: RunConfig) -> str:
    train, model = config.train, config.model
    remedies = []
    if isinstance(train.micro_batch_size, int) and train.micro_batch_size > 1:
        remedies.append(
            f"train.micro_batch_size={train.micro_batch_size // 2} or auto, which gives the same result"
        )
    regions = [MIXERS[letter].name for letter in dict.fromkeys(model.pattern)]
    if not set(regions) <= set(train.recompute):
        remedies.append(f"'train.recompute=[{','.join(regions)}]', which trades time for activations")
    if model.streams.count > 1 and not model.streams.recompute:
        remedies.append("model.streams.recompute=true")
    remedies.append("a shorter train.seq_len, or a smaller model: `hydralm plan` shows what fits")
    return "".join(f"\n  {remedy}" for remedy in remedies)
