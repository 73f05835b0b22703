"""Regions: classes of structurally equal sublayers, which share one compiled graph and one cost."""

import functools
import hashlib
from collections.abc import Collection
from pathlib import Path

import torch
import torch._functorch.config
from torch import nn
from torch.utils.checkpoint import checkpoint

from hydralm.kernels import backend as kernel_backend
from hydralm.model.registry import MIXERS
from hydralm.model.stack import HydraLM

__all__ = ["compile_model", "compiled_graphs", "find_regions", "kernel_source_digest", "recompute_regions"]

# Every layer is a MambaLayer, so all the regions' graphs count against that one forward's limit.
GRAPHS_PER_FUNCTION = 64


def find_regions(model: HydraLM) -> dict[str, list[nn.Module]]:
    """The members of each region, by name. Layers with one letter share one config, so they are equal."""
    regions: dict[str, list[nn.Module]] = {}
    for letter, layer in zip(model.config.pattern, model.layers, strict=True):
        regions.setdefault(MIXERS[letter].name, []).append(layer)
    return regions | {"head": [model.head]}


def compile_model(
    model: HydraLM, mode: str, backend: str = "inductor", may_break: Collection[str] = ()
) -> None:
    """`regional` makes one graph a region, which every member runs with its own weights.

    A graph break is an error, except in the regions named in `may_break`.
    """
    if mode == "none":
        return
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, GRAPHS_PER_FUNCTION)
    # PyTorch's disk cache does not notice a change to a custom op's fake or backward formula.
    torch.compiler.config.cache_key_tag = kernel_source_digest()
    torch._functorch.config.autograd_cache_allow_custom_autograd_functions = True
    compiled = functools.partial(torch.compile, fullgraph=True, dynamic=False, backend=backend)
    if mode == "full":
        if torch.__version__ < "2.13":
            declare_custom_ops()
        model.loss = compiled(model.loss)  # type: ignore[method-assign]
        return
    for name, members in find_regions(model).items():
        for member in members:
            # Compiling `forward` and not the module keeps hooks, such as FSDP's, out of the graph.
            member.forward = compiled(member.forward, fullgraph=name not in may_break)  # type: ignore[method-assign]


def recompute_regions(model: HydraLM, names: Collection[str]) -> None:
    """Keep only these regions' inputs, and run them again in the backward pass. Compile first."""
    for name, members in find_regions(model).items():
        for member in members if name in names else ():
            member.forward = functools.partial(  # type: ignore[method-assign]
                checkpoint, member.forward, use_reentrant=False, preserve_rng_state=False
            )


def declare_custom_ops() -> None:
    """Tell Inductor to call our ops as they are, which it would otherwise decide on meeting each.

    PyTorch 2.11 then describes all that the op's inputs were computed from, for a log line that it drops.
    That takes a time exponential in the depth: no whole model would finish compiling.
    """
    from torch._inductor import lowering
    from torch._library.utils import get_layout_constraint_tag

    for name in torch.ops.hydralm:
        if (op := getattr(torch.ops.hydralm, name).default) not in lowering.lowerings:
            layout = lowering.tag_to_layout_constraint(get_layout_constraint_tag(op))
            lowering.make_fallback(op, layout_constraint=layout)


@functools.cache
def kernel_source_digest() -> str:
    sources = sorted(Path(kernel_backend.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]


def compiled_graphs() -> int:
    """How many graphs this process has compiled."""
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]
