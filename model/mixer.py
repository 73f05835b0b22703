"""The base class of every sublayer's body. It lists all that the rest of hydralm may ask of one."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from hydralm.common.errors import UserError
from hydralm.model.roles import LOOKUPS, Role, roles_of

if TYPE_CHECKING:
    from hydralm.model.expert_bank import ExpertBank

__all__ = ["CannotDecode", "Mixer", "Size"]


class CannotDecode(UserError):
    """The model has a mixer without a decoding state."""


class Size(NamedTuple):
    parameters: int  # frozen experts included
    active_parameters: int  # those that one token multiplies by, which leaves out the lookup tables

    @classmethod
    def of(cls, module: nn.Module) -> "Size":
        if isinstance(module, Mixer):
            return module.size()
        return _count(module)


def _count(module: nn.Module) -> Size:
    """Mixers inside `module` count themselves."""
    roles = roles_of(module)
    own = {name: parameter.numel() for name, parameter in module.named_parameters(recurse=False)}
    active = sum(count for name, count in own.items() if roles[name].kind not in LOOKUPS)
    sizes = [(sum(own.values()), active), *map(Size.of, module.children())]
    return Size(*map(sum, zip(*sizes, strict=True)))


@dataclass
class NoSettings:
    pass


class Mixer(nn.Module):
    """A module from [batch, seq, width] to the same shape, built as `MyMixer(width, config)`.

    Only `__init__` and `forward(x, doc_ids=None, state=None)` are required. No output may depend on a
    later token, or on another document. If `__init__` has a `residual_branches` argument, it is given
    the number of sublayers.
    """

    # A dataclass of the mixer's settings, with defaults. Its `check(width)` is called if it has one.
    Config: ClassVar[type] = NoSettings
    # The op whose switch under `kernels` is passed to `__init__` as `backend`.
    op: ClassVar[str | None] = None
    # Run under autocast, so that torch.nn modules with fp32 weights take bf16 inputs.
    autocast: ClassVar[bool] = True
    # If not 0, `forward` also gets `token_embedding`, a learned vector of this width for each token.
    token_embedding_width = 0

    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        mixer = super().__new__(cls)
        vars(mixer)["_arguments"] = arguments, options
        return mixer

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """A model is built without memory first. By default its values come from running `__init__` again."""
        if tensors := [*self.parameters(), *self.buffers()]:
            arguments, options = self._arguments
            with tensors[0].device:
                fresh = type(self)(*arguments, **options)
            for tensor, values in zip(tensors, [*fresh.parameters(), *fresh.buffers()], strict=True):
                tensor.copy_(values)

    def new_state(self, batch_size: int, max_len: int, device: torch.device, dtype: torch.dtype) -> Any:
        """Tensors that `forward` continues from and updates in place; None if no token sees another."""
        raise CannotDecode(
            f"The mixer {type(self).__name__} cannot generate text, since it does not define new_state."
        )

    def parameter_roles(self) -> dict[str, Role]:
        """Exceptions, by parameter name. By default the weight of an `nn.Linear` is one matrix."""
        return {}

    def size(self) -> Size:
        return _count(self)

    def flops_per_token(self, seq_len: int) -> int:
        """Forward FLOPs beyond the two that each active parameter counts for."""
        return 0

    def op_shape(self) -> dict[str, Any]:
        """The sizes at which this mixer calls its `op`."""
        return {}

    def new_stats(self) -> tuple[Tensor, ...] | None:
        """For a mixer that returns `(y, stats)` in training: a named tuple of zeros, shaped like `stats`.

        The trainer sums them over the micro-batches and ranks, and adds a field `aux_loss` to the loss.
        """
        return None

    def after_step(self, stats: Any, tokens: Tensor, applied: Tensor) -> dict[str, Tensor]:
        """Act on a step's summed stats, unless the update was not `applied`, and return metrics.

        Over the layers, metrics named `…_loss` are summed, `…/max_…` take the maximum, and others the mean.
        """
        return {}

    def refresh(self, step: int | None = None) -> None:
        """Update what is derived from the weights. It is called whenever they have changed."""

    def graph_key(self, step: int) -> Hashable:
        """CUDA graphs are captured again whenever this changes."""
        return None

    def health(self) -> dict[str, Tensor]:
        """Metrics that are too costly for every step."""
        return {}

    def shard(self, spread: Callable[["ExpertBank"], "ExpertBank"]) -> list[nn.Parameter]:
        """Spread any experts over the ranks, and return their parameters. FSDP shards all the others."""
        return []
