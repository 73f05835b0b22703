"""The `hydralm` command. Each subcommand is a module of `hydralm.commands` with a `main(arguments)`."""

import importlib
import sys
from collections.abc import Sequence

import hydralm
from hydralm.common.process import exit_on_user_error, quieten_dependencies

COMMANDS = {
    "train": "train a model, or resume a run",
    "prepare": "tokenise a corpus into the cache",
    "plan": "estimate the memory and time of a run or a sweep, without a GPU",
    "check": "compare every kernel with plain PyTorch on this device",
    "eval": "score a trained model on a corpus",
    "generate": "sample text from a trained model",
    "chat": "talk to a model that was fine-tuned on conversations",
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
    if command in ("-sc", "--shell-completion"):
        from hydralm.commands.completion import complete

        complete([command, *rest], COMMANDS)
        return
    if command not in COMMANDS:
        sys.exit(f"error: {command!r} is not a command.\n\n{USAGE}")
    quieten_dependencies()
    with exit_on_user_error():
        importlib.import_module(f"hydralm.commands.{command}").main(rest)
