"""What each parameter is for. Initial values, learning rates, Muon and the size of a model follow from it."""

from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

from torch import nn

__all__ = ["LOOKUPS", "Role", "roles_of", "sections"]

Kind = Literal["matrix", "embedding", "table", "head", "router", "streams", "small"]
# A token reads one row of these, so they do not count as active parameters.
LOOKUPS = ("embedding", "table")


class Role(NamedTuple):
    kind: Kind
    # The logical matrices in a fused one, as slices of its output axis. Muon treats each alone.
    parts: tuple[slice, ...] = (slice(None),)
    output: bool = False  # it writes to the residual streams, so `model.init.output_scale` applies
    decays: bool = True


def sections(sizes: Iterable[int]) -> tuple[slice, ...]:
    """Consecutive parts of these sizes."""
    return tuple(slice(start, end) for start, end in pairwise(accumulate(sizes, initial=0)))


def roles_of(root: nn.Module) -> dict[str, Role]:
    """Every parameter's role, by name. A module's `parameter_roles()` overrides the defaults."""
    roles = {name: _default_role(root, name) for name, _ in root.named_parameters()}
    for prefix, module in reversed(list(root.named_modules())):  # so that a parent overrides its children
        declared = module.parameter_roles() if hasattr(module, "parameter_roles") else {}  # type: ignore[operator]
        for name, role in declared.items():
            if (key := f"{prefix}.{name}".removeprefix(".")) not in roles:
                raise ValueError(f"{type(module).__name__}.parameter_roles names {name!r}, which it lacks")
            roles[key] = role
    return roles


def _default_role(root: nn.Module, key: str) -> Role:
    path, _, name = key.rpartition(".")
    module = root.get_submodule(path)
    if name == "weight" and isinstance(module, nn.Linear | nn.Embedding):
        return Role("matrix" if isinstance(module, nn.Linear) else "table")
    exempt = getattr(module, name).dim() < 2 or name in getattr(module, "no_weight_decay", ())
    return Role("small", decays=not exempt)
