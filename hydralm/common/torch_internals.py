"""Every private API of PyTorch that hydralm uses. tests/test_torch_internals.py fails if one changes.

The compiler's modules take seconds to import, so each function imports what it needs.
"""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from torch import fx
from torch.distributed import _functional_collectives
from torch.utils import _pytree

foreach_copy_ = torch._foreach_copy_
foreach_norm = torch._foreach_norm
foreach_zero_ = torch._foreach_zero_
tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only


class UnroundedBuffers(torch.nn.Module):
    """A module whose own buffers follow it to another device, and keep their dtype when it is cast."""

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        before = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        for name, buffer in before.items():
            if (after := self.get_buffer(name)).dtype != buffer.dtype:
                setattr(self, name, buffer.to(after.device))
        return self


def configure_compiler(graphs_per_function: int) -> None:
    from torch._dynamo import config as dynamo
    from torch._functorch import config as functorch

    dynamo.recompile_limit = max(dynamo.recompile_limit, graphs_per_function)
    functorch.autograd_cache_allow_custom_autograd_functions = True


def any_number_of_graphs() -> AbstractContextManager[Any]:
    """Lift the limit on the graphs of one function."""
    from torch._dynamo import config

    return config.patch(recompile_limit=config.accumulated_recompile_limit)


def compiled_graphs() -> int:
    """How many graphs this process has compiled."""
    from torch._dynamo.utils import counters

    return counters["stats"]["unique_graphs"]


def compiler_is_running() -> bool:
    """Whether any thread is in Dynamo, Inductor or Triton's compiler. Backward passes have their own."""
    compilers = ("torch._dynamo.convert_frame", "torch._inductor.compile_fx", "triton.compiler.compiler")
    frames = (frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top))
    return any(frame.f_globals.get("__name__") in compilers for frame in frames)


def compiler_cache_folder() -> Path:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return Path(cache_dir())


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


def trace_training(
    function: Callable[..., Any], *arguments: Any, compiled: bool
) -> tuple[fx.Graph, fx.Graph, int]:
    """The forward and backward graphs, and how many of the forward one's outputs are the function's own.

    This is torch.compile's front half, so the graphs save what the compiled ones would. It goes around
    Dynamo and Inductor, whose caches and counters belong to the run that may follow.
    """
    from functorch.compile import aot_function, default_partition, min_cut_rematerialization_partition, nop
    from torch._dispatch.python import no_python_dispatcher
    from torch._inductor.decomposition import select_decomp_table

    traced: list[tuple[fx.Graph, fx.Graph, int]] = []

    def partition(joint: fx.GraphModule, inputs: Any, *, num_fwd_outputs: int, **options: Any) -> Any:
        cut: Callable[..., Any] = min_cut_rematerialization_partition if compiled else default_partition
        forward, backward = cut(joint, inputs, num_fwd_outputs=num_fwd_outputs, **options)
        traced.append((forward.graph, backward.graph, num_fwd_outputs))
        return forward, backward

    def run(*inputs: Any) -> Any:
        # On the meta device, the Python dispatcher loses the gradient of `x.where(condition, 0)`.
        with no_python_dispatcher():
            return function(*inputs)

    decompositions = select_decomp_table() if compiled else None
    with torch.enable_grad():
        aot_function(run, nop, partition_fn=partition, decompositions=decompositions)(*arguments)
    return traced[0]


def all_to_all(rows: torch.Tensor, group: torch.distributed.ProcessGroup) -> torch.Tensor:
    """Of equal chunks. As a functional collective it can be differentiated, compiled and awaited late."""
    return _functional_collectives.all_to_all_single(rows, None, None, group)


def overlap_collectives() -> None:
    """Make Inductor start each collective as early as it can, and wait for it as late."""
    from torch._inductor import config

    config.reorder_for_compute_comm_overlap = True
    config.reorder_for_compute_comm_overlap_passes = ["sink_waits", "raise_comms"]


def process_groups() -> list[torch.distributed.ProcessGroup]:
    """All that this rank belongs to."""
    return list(torch.distributed.distributed_c10d._world.pg_map)


def collectives_started(group: torch.distributed.ProcessGroup) -> int:
    """By this rank. The replays of a CUDA graph do not count."""
    return group._get_sequence_number_for_group()  # type: ignore[attr-defined]


def forget_device_meshes() -> None:
    """DTensor caches its results' layouts, and would give a later run an equal mesh with destroyed groups."""
    from torch.distributed.tensor.debug import _clear_sharding_prop_cache

    _clear_sharding_prop_cache()


@contextmanager
def fake_world(ranks: int) -> Iterator[None]:
    """Be rank 0 of a process group that sends nothing. An all-to-all gives back the rows that it is given."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    with torch.library._scoped_library("_c10d_functional", "IMPL") as library:
        for device in ("CPU", "CUDA"):  # PyTorch 2.11 would leave the result unwritten
            library.impl("all_to_all_single", lambda rows, *_: rows.clone(), device)
        yield
