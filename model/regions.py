"""Regions: classes of structurally equal sublayers, which share one compiled graph and one cost."""

import functools
import hashlib
import inspect
from collections.abc import Collection
from pathlib import Path

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from hydralm.common.torch_internals import configure_compiler, declare_custom_ops
from hydralm.kernels import backend as kernel_backend
from hydralm.kernels.registry import OPS
from hydralm.model.stack import HydraLM

__all__ = ["checkpoint_activations", "compile_model", "find_regions", "kernel_source_digest"]

# Every layer is a MambaLayer, so all the regions' graphs count against that one forward's limit.
GRAPHS_PER_FUNCTION = 64


def find_regions(model: HydraLM) -> dict[str, list[nn.Module]]:
    """The members of each region, by name. Layers with one letter share one config, so they are equal."""
    regions: dict[str, list[nn.Module]] = {"embedding": [model.embedding]}
    specs = model.config.specs()
    for letter, layer in zip(model.config.pattern, model.layers, strict=True):
        regions.setdefault(specs[letter].region, []).append(layer)
    return regions | {"head": [model.head]}


def compile_model(model: HydraLM, mode: str, backend: str = "inductor") -> None:
    """`regional` makes one graph per region, which every member runs with its own weights.

    A graph break is an error.
    """
    if mode == "none":
        return
    configure_compiler(GRAPHS_PER_FUNCTION)
    # PyTorch's disk cache does not notice a change to a custom op's fake or backward formula.
    torch.compiler.config.cache_key_tag = kernel_source_digest()
    compiled = functools.partial(torch.compile, fullgraph=True, dynamic=False, backend=backend)
    if mode == "full":
        if torch.__version__ < "2.13":
            declare_custom_ops()
        model.loss = compiled(model.loss)  # type: ignore[method-assign]
        return
    for members in find_regions(model).values():
        for member in members:
            # Compiling `forward` and not the module keeps hooks, such as FSDP's, out of the graph.
            member.forward = compiled(member.forward)  # type: ignore[method-assign]


def checkpoint_activations(model: HydraLM, names: Collection[str]) -> None:
    """Keep only the inputs of these regions or types, and rerun them in the backward pass. Compile first."""
    specs = model.config.specs()
    for letter, member in zip(model.config.pattern, model.layers, strict=True):
        if specs[letter].is_among(names):
            model.may_defer_writes = False
            member.forward = functools.partial(  # type: ignore[method-assign]
                checkpoint, member.forward, use_reentrant=False, preserve_rng_state=False
            )


def kernel_source_digest() -> str:
    """Of our ops' source, and of the files and packages that describe the plugins' ops."""
    sources = set(Path(kernel_backend.__file__).parent.rglob("*.py"))
    for op in OPS.values():
        module = inspect.getmodule(op.select)
        if file := getattr(module, "__file__", None):
            sources |= set(Path(file).parent.glob("*.py")) if module and module.__package__ else {Path(file)}
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources))).hexdigest()[:16]
