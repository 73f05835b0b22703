"""Turning a run's failures into messages that say where the fault is and what to change."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from hydralm.common.errors import UserError
from hydralm.config.schema import RunConfig
from hydralm.data import Batch
from hydralm.model.forward_only import forward_only
from hydralm.model.stack import HydraLM
from hydralm.model.streams import Streams
from hydralm.model.sublayer import Context, SublayerOutput, run_sublayer
from hydralm.parallel.tensors import local
from hydralm.parallel.world import World
from hydralm.training.batches import micro_batches


def first_fault(model: HydraLM, batch: Batch, micro_batch_size: int, world: World) -> str:
    """Where the step that was just run on `batch` first stopped being finite, on any rank."""

    def finite(*tensors: Tensor) -> bool:
        return not world.any(not all(tensor.isfinite().all() for tensor in tensors))[0]

    specs = model.config.specs()
    names = {
        layer: f"sublayer {index} ({letter}, {specs[letter].type_name})"
        for index, (letter, layer) in enumerate(zip(model.config.pattern, model.layers, strict=True))
    }
    faults = []

    def watch(layer: nn.Module, streams: Streams, context: Context, state: None) -> SublayerOutput:
        if layer is model.layers[0] and not finite(model.written(streams)):
            faults.append("the embedding's output")
        output = run_sublayer(layer, streams, context)
        if not finite(model.written(output.streams)):
            faults.append(f"the output of {names[layer]}")
        return output

    for part in micro_batches(batch, micro_batch_size, model.device):
        with forward_only():
            trunk = model.walk(part.tokens, part.doc_ids, run=watch)
            if not finite(model.head(trunk.streams, part.targets, trunk.table)):
                faults.append("the head's loss")
        if faults:
            return faults[0]
    backward_order = [("the head", model.head), *((names[layer], layer) for layer in reversed(model.layers))]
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
    regions = [spec.region for spec in model.specs().values()]
    if not set(regions) <= set(train.recompute):
        remedies.append(f"'train.recompute=[{','.join(regions)}]', for activation checkpointing")
    if model.streams.count > 1 and not model.streams.recompute:
        remedies.append("model.streams.recompute=true")
    remedies.append("a shorter train.seq_len, or a smaller model: `hydralm plan` shows what fits")
    return "".join(f"\n  {remedy}" for remedy in remedies)
