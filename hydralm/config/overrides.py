"""From Hydra's command line to a checked `RunConfig`.

Hydra composes plain dictionaries here, and the schema is applied afterwards. Its own typed mode
accepts a mistyped key that starts with `+`, and rejects `1e9` for an integer.
"""

import dataclasses
import difflib
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources
from typing import Any, cast

from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigKeyError, OmegaConfBaseException

from hydralm.common.settings import SettingError
from hydralm.config.schema import RunConfig

CONFIG_PACKAGE = "hydralm.conf"

ConfigStore.instance().store("schema", dataclasses.asdict(RunConfig()))


def flatten(settings: Any, prefix: str = "") -> dict[str, Any]:
    """A config or a nested mapping as {dotted key: value}."""
    if dataclasses.is_dataclass(settings):
        settings = dataclasses.asdict(cast(Any, settings))
    if not isinstance(settings, Mapping):
        return {prefix.removesuffix("."): settings}
    return {
        key: leaf
        for name, value in settings.items()
        for key, leaf in flatten(value, f"{prefix}{name}.").items()
    }


def nest(settings: Mapping[str, Any]) -> DictConfig:
    """The inverse of `flatten`."""
    nested = OmegaConf.create()
    for key, value in settings.items():
        OmegaConf.update(nested, key, value)
    return nested


def parse_overrides(arguments: Iterable[str]) -> list[Override]:
    overrides = []
    for argument in arguments:
        try:
            overrides.append(OverridesParser.create().parse_overrides([argument])[0])
        except HydraException:
            raise SettingError(
                f"Cannot read {argument!r}. Write KEY=VALUE, and quote a value that holds any of , = [ ( #: "
                "\"KEY='VALUE'\"."
            ) from None
    return overrides


def check_overrides(arguments: Iterable[str], *, sweeping: bool = False, own_presets: bool = False) -> None:
    """Refuse unknown keys and presets before Hydra does: its advice would be to add `+`."""
    presets = _presets()
    settings = flatten(RunConfig())
    sections = {key.rsplit(".", depth)[0] for key in settings for depth in (1, 2)}
    for override in parse_overrides(arguments):
        key = override.key_or_group
        if key.split(".")[0].split("/")[0] == "hydra":
            continue
        if override.is_sweep_override() and not sweeping:
            raise SettingError(
                f"{override.input_line} lists several values. Add -m to sweep, or quote the value."
            )
        if key in presets:
            names = override.sweep_string_iterator() if override.is_sweep_override() else [override.value()]
            if unknown := [name for name in names if name not in (*presets[key], None) and not own_presets]:
                raise SettingError(
                    f"{key}={unknown[0]} is not a preset. Use one of: {', '.join(presets[key])}."
                )
        elif key not in settings and key not in sections:
            raise _unknown_key(key)


def _presets() -> dict[str, list[str]]:
    groups = [entry for entry in resources.files(CONFIG_PACKAGE).iterdir() if entry.is_dir()]
    return {
        group.name: sorted(
            file.name.removesuffix(".yaml") for file in group.iterdir() if file.name.endswith(".yaml")
        )
        for group in groups
    }


def _unknown_key(key: str) -> SettingError:
    known = [*flatten(RunConfig()), *_presets()]
    section = key.rpartition(".")[0]
    siblings = [name for name in known if name.rpartition(".")[0] == section]
    same_leaf = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
    if close := same_leaf[:3] or difflib.get_close_matches(key, known, n=1, cutoff=0.85):
        return SettingError(f"{key} is not a setting. Did you mean {' or '.join(close)}?")
    hint = (
        f"The settings there are: {', '.join(siblings)}."
        if siblings
        else "`hydralm train --help` lists them."
    )
    return SettingError(f"{key} is not a setting. {hint}")


def to_run_config(settings: DictConfig | Mapping[str, Any]) -> RunConfig:
    """Apply the schema's keys and types. `RunConfig.check` then looks at the values."""
    try:
        plain = OmegaConf.to_container(OmegaConf.create(cast(Any, settings)), resolve=True)
        merged = OmegaConf.merge(OmegaConf.structured(RunConfig), _whole_floats_as_ints(plain))
        return cast(RunConfig, OmegaConf.to_object(merged))
    except ConfigKeyError as error:
        raise _unknown_key(str(error.full_key)) from None
    except OmegaConfBaseException as error:
        raise SettingError(f"{error.full_key or 'A setting'}: {str(error).splitlines()[0]}.") from None


def _whole_floats_as_ints(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _whole_floats_as_ints(item) for key, item in value.items()}
    return int(value) if isinstance(value, float) and value.is_integer() else value


def overridden_keys(arguments: Iterable[str]) -> set[str]:
    """The keys and groups that the user set."""
    return {override.key_or_group for override in parse_overrides(arguments)}


def from_hydra(settings: DictConfig, arguments: Sequence[str]) -> RunConfig:
    config = to_run_config(settings)
    # A length typed on the command line replaces one in the other unit from a config file.
    match sorted(overridden_keys(arguments) & {"train.steps", "train.tokens"}):
        case ["train.steps"] if config.train.steps is not None:
            config.train.tokens = None
        case ["train.tokens"] if config.train.tokens is not None:
            config.train.steps = None
    config.check()
    return config


def load_config(arguments: Sequence[str] = ()) -> RunConfig:
    """The config that `hydralm train` would make of these overrides."""
    check_overrides(arguments)
    try:
        with initialize_config_module(CONFIG_PACKAGE, version_base="1.3"):
            settings = compose("config", list(arguments))
    except HydraException as error:
        raise SettingError(str(error).splitlines()[0]) from None
    return from_hydra(settings, arguments)
