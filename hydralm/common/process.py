"""How a hydralm process ends on an error, and which warnings it leaves out."""

import logging
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from hydralm.common.console import console
from hydralm.common.errors import UserError


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Show what the user can put right as a short message. Our own bugs keep their traceback."""
    try:
        yield
    except (UserError, OSError) as error:
        console.print(f"error: {error}")
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def quieten_dependencies() -> None:
    """Leave out the warnings that a user can do nothing about, and need not."""
    warnings.filterwarnings("ignore", module="megatron")  # it misses Transformer Engine and Apex
    warnings.filterwarnings("ignore", message="TensorFloat32 tensor cores")  # fp32 is on purpose
    warnings.filterwarnings("ignore", message=r"\s*Online softmax is disabled")  # of a 2 × 2 matrix
    warnings.filterwarnings("ignore", category=FutureWarning, module="torch")  # of PyTorch, by PyTorch
    warnings.filterwarnings("ignore", message="TRITON_DEFAULT_FP_FUSION is unset")  # either default will do
    for name in ("megatron", "torch.utils.cpp_extension"):  # the second remarks that there is no GPU
        logging.getLogger(name).setLevel(logging.ERROR)
