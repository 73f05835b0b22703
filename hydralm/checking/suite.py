"""All the checks of one model, in order."""

from collections.abc import Iterator

from hydralm.checking.compare import Result, check_case
from hydralm.checking.mixers import check_mixer
from hydralm.config.optim import OptimConfig
from hydralm.kernels.description import MicroBatch, Shape
from hydralm.kernels.registry import OPS
from hydralm.model.roles import roles_of
from hydralm.model.stack import HydraLM

MUON_MATRICES = 2


def check_model(
    model: HydraLM, optim: OptimConfig, batch: MicroBatch, compile_fallback: bool = False
) -> Iterator[Result]:
    """`model` may be on the meta device. Cases are made one at a time, since each holds its operands."""
    for op, shape in (*model.op_calls(), *_optimizer_calls(model, optim)):
        for case in OPS[op].cases(shape, batch):
            yield from check_case(case, batch, compile_fallback and op != "muon")
    mixers = dict(zip(model.config.pattern, model.mixers, strict=True))
    for letter, spec in model.config.specs().items():
        yield from check_mixer(spec, mixers[letter].op_shape(), model, batch)


def _optimizer_calls(model: HydraLM, optim: OptimConfig) -> Iterator[tuple[str, Shape]]:
    """Muon, at the shape of the largest matrix."""
    matrices = [name for name, role in roles_of(model).items() if role.kind == "matrix"]
    if optim.name == "muon" and matrices:
        shapes = (model.get_parameter(name).shape[-2:] for name in matrices)
        rows, columns = max(shapes, key=lambda shape: shape.numel())
        options = {name: getattr(optim.muon, name) for name in ("polynomial", "beta2", "cautious")}
        yield "muon", {"matrices": MUON_MATRICES, "rows": rows, "columns": columns, **options}
