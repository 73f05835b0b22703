"""The `hydralm` command. Each subcommand is a module of `hydralm.commands` with a `main(arguments)`."""

import importlib
import logging
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import hydralm
from hydralm.console import console
from hydralm.errors import UserError

COMMANDS = {
    "train": "train a model, or resume a run",
    "prepare": "tokenise a corpus into the cache",
    "plan": "estimate a run's size, memory and speed, without a GPU",
    "check": "compare every kernel with plain PyTorch on this device",
    "eval": "score a trained model on a corpus",
    "generate": "sample text from a trained model",
    "export": "write a run's weights as safetensors",
    "report": "compare the runs of a sweep",
    "dashboard": "create a throughput workspace in wandb",
}
USAGE = "usage: hydralm COMMAND [ARGUMENT ...]\n\n" + "\n".join(
    f"  {name:<11}{job}" for name, job in COMMANDS.items()
)


def main(arguments: Sequence[str] | None = None) -> None:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("-h", "--help", "--version"):
        print(hydralm.__version__ if command == "--version" else USAGE)
        return
    if command not in COMMANDS:
        sys.exit(f"error: {command!r} is not a command.\n\n{USAGE}")
    quieten_dependencies()
    with exit_on_user_error():
        importlib.import_module(f"hydralm.commands.{command}").main(rest)


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Show what the user can put right as a short message. Our own bugs keep their traceback."""
    from hydralm.kernels.backend import BackendError
    from hydralm.model.settings import SettingError

    try:
        yield
    except (UserError, SettingError, BackendError, OSError) as error:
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
