"""Every private API of PyTorch that hydralm uses. tests/test_torch_internals.py fails if one changes.

The compiler's modules take seconds to import, so each function imports what it needs.
"""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch

foreach_copy_ = torch._foreach_copy_
foreach_norm = torch._foreach_norm
foreach_zero_ = torch._foreach_zero_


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


def join_fake_world(ranks: int) -> None:
    """Become rank 0 of a process group whose collectives do nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
