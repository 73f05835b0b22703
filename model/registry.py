"""The registered types of mixer, and the plugins that add to them."""

import functools
import importlib
import sys
from collections.abc import Callable, Iterable
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from hydralm.common.console import console
from hydralm.common.settings import SettingError

if TYPE_CHECKING:
    from hydralm.model.mixer import Mixer

__all__ = ["BUILT_IN", "MIXER_TYPES", "load_plugins", "mixer_type", "register_mixer"]

ENTRY_POINTS = "hydralm.mixers"
# The module of each, which registers it. They import PyTorch, so they are loaded only to build a model.
BUILT_IN = {"mamba": "mamba3", "m2rnn": "m2rnn", "attention": "attention", "moe": "moe", "mlp": "mlp"}
MIXER_TYPES: "dict[str, type[Mixer]]" = {}

MixerType = TypeVar("MixerType", bound="type[Mixer]")


def mixer_type(name: str) -> "type[Mixer]":
    if name in BUILT_IN:
        importlib.import_module(f"hydralm.model.mixers.{BUILT_IN[name]}")
    return MIXER_TYPES[name]


def register_mixer(name: str) -> Callable[[MixerType], MixerType]:
    """A class decorator. `+model.mixers.X={type:NAME}` then gives the mixer to the letter X."""
    from hydralm.model.mixer import Mixer

    def register(mixer: MixerType) -> MixerType:
        if not issubclass(mixer, Mixer):
            raise SettingError(f"{mixer.__name__} cannot be the mixer {name}: it must subclass Mixer.")
        # The same class may come again, as when a notebook's cell is run twice.
        if _path(known := MIXER_TYPES.get(name, mixer)) != _path(mixer):
            raise SettingError(f"{_path(known)} and {_path(mixer)} are both named {name}. Rename one.")
        MIXER_TYPES[name] = mixer
        return mixer

    return register


def load_plugins(modules: Iterable[str] = ()) -> None:
    """Import the installed plugins, and `modules`. Those must come from the user, never from stored files."""
    _load_entry_points()
    for module in modules:
        if (here := str(Path.cwd())) not in sys.path:
            sys.path.append(here)  # the `hydralm` script, unlike `python`, does not look there
        try:
            importlib.import_module(module)
        except (ImportError, TypeError, ValueError) as error:
            raise SettingError(f"The plugin {module} cannot be imported: {error}.") from None


@functools.cache
def _load_entry_points() -> None:
    """An entry point names a mixer's class, or a module that registers some."""
    for entry in metadata.entry_points(group=ENTRY_POINTS):
        try:
            loaded = entry.load()
        except ImportError as error:  # runs that do not use this plugin can go on
            console.print(f"warning: the plugin {entry.value} cannot be imported: {error}.")
        else:
            if isinstance(loaded, type):
                register_mixer(entry.name)(loaded)


def _path(mixer: type) -> str:
    return f"{mixer.__module__}.{mixer.__qualname__}"
