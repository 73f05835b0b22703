"""All the checks of one model, in order."""

import math
from collections.abc import Iterator

from hydralm.checking.compare import Result, check_case
from hydralm.checking.mixers import check_mixer
from hydralm.config.optim import OptimConfig
from hydralm.kernels.description import MicroBatch, Shape
from hydralm.kernels.registry import OPS
from hydralm.model.roles import roles_of
from hydralm.model.stack import HydraLM

MUON_MATRICES = 2
TABLE_ROWS = 2**16


def check_model(
    model: HydraLM, optim: OptimConfig, batch: MicroBatch, compile_fallback: bool = False
) -> Iterator[Result]:
    """`model` may be on the meta device. Cases are made one at a time, since each holds its operands."""
    for op, shape in (*model.op_calls(), *_optimizer_calls(model, optim)):
        for case in OPS[op].cases(shape, batch):
            yield from check_case(case, batch, compile_fallback and op not in ("muon", "rmsprop"))
    mixers = dict(zip(model.config.pattern, model.mixers, strict=True))
    for letter, spec in model.config.specs().items():
        yield from check_mixer(spec, mixers[letter].op_shape(), model, batch)


def _optimizer_calls(model: HydraLM, optim: OptimConfig) -> Iterator[tuple[str, Shape]]:
    """Muon at the shape of the largest matrix, and RMSprop at the width of the largest table."""
    shapes = [(role.kind, model.get_parameter(name).shape) for name, role in roles_of(model).items()]
    matrices = [shape[-2:] for kind, shape in shapes if kind == "matrix"]
    if optim.name == "muon" and matrices:
        rows, columns = max(matrices, key=math.prod)
        options = {name: getattr(optim.muon, name) for name in ("polynomial", "beta2", "cautious")}
        yield "muon", {"matrices": MUON_MATRICES, "rows": rows, "columns": columns, **options}
    if tables := [shape for kind, shape in shapes if optim.by_rmsprop(kind, len(shape))]:
        rows, width = max(tables, key=math.prod)
        yield "rmsprop", {"rows": min(rows, TABLE_ROWS), "width": width}
