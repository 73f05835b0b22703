"""Tab completion for `hydralm COMMAND …`. Hydra's own expects a program without subcommands."""

import os
from collections.abc import Collection, Sequence
from itertools import pairwise
from pathlib import Path

from hydralm.commands import train

# The others begin with a folder, which the shell completes when it is offered nothing.
TAKING_ANY_SETTING = ("train", "prepare", "plan", "check")
CONFIG_DIR, MULTIRUN = ("-cd", "--config-dir"), ("-m", "--multirun")


def complete(arguments: Sequence[str], commands: Collection[str]) -> None:
    """Answer `hydralm -sc query=SHELL`, for which Hydra's script puts the typed line in COMP_LINE."""
    if not any(argument.startswith("query=") for argument in arguments):
        train.main(arguments)
        return
    line = os.environ.get("COMP_LINE", "")
    *words, partial = [*line.split(), ""] if line.endswith(" ") else line.split() or [""]
    if len(words) < 2:
        print(*(command for command in commands if command.startswith(partial)))
    elif words[1] in TAKING_ANY_SETTING and not partial.startswith("-") and words[-1] not in CONFIG_DIR:
        # Hydra would refuse the options of the other commands.
        kept = [word for word in words[2:] if word in MULTIRUN or ("=" in word and not word.startswith("-"))]
        folders = [
            f"--config-dir={Path(folder).expanduser()}"
            for flag, folder in pairwise(words)
            if flag in CONFIG_DIR
        ]
        os.environ["COMP_LINE"] = " ".join(["hydralm", *kept, partial])
        train.main([*folders, *arguments])
