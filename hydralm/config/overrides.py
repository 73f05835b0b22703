"""From Hydra's command line to a checked `RunConfig`.

Hydra composes plain dictionaries here, and the schema is applied afterwards. Its own typed mode
accepts a mistyped key that starts with `+`, and rejects `1e9` for an integer.
"""

import dataclasses
import difflib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from hydra import compose, initialize_config_module
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hydralm.common.settings import SettingError, UnknownSetting, parse_settings, require
from hydralm.config.presets import CONFIG_PACKAGE, preset_names
from hydralm.config.quoting import quoted
from hydralm.config.resolvers import register_resolvers
from hydralm.config.schema import LENGTHS, LIMITS, RunConfig, require_at_most, with_changes
from hydralm.model.config import KernelConfig
from hydralm.model.registry import load_plugins

# Under these, the keys are the user's letters and sets and the plugins' ops, which are checked later.
OPEN_SECTIONS = ("model.mixers", "kernels.", "data.validation.")
# The checks of these sections hold whatever a stored run adds to them.
STANDALONE_SECTIONS = ("kernels", "compile", "train", "optim", "parallel", "checkpoint", "logger")

ConfigStore.instance().store("schema", dataclasses.asdict(RunConfig()))
register_resolvers()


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


def parse_overrides(arguments: Iterable[str]) -> list[Override]:
    overrides = []
    for argument in arguments:
        try:
            overrides.append(OverridesParser.create().parse_overrides([quoted(argument)])[0])
        except HydraException:
            raise SettingError(
                f"Cannot read {argument!r}. Write KEY=VALUE, and quote text that is not a plain word: "
                "\"KEY='VALUE'\"."
            ) from None
    return overrides


def check_overrides(
    arguments: Iterable[str],
    config_dir: Path | None = None,
    *,
    sweeping: bool = False,
    own_presets: bool = False,
) -> None:
    """Refuse unknown keys and presets before Hydra does: its advice would be to add `+`.

    `own_presets` says that Hydra looks in further places, so that only it knows the presets' names.
    """
    presets = preset_names(config_dir)
    settings = flatten(RunConfig())
    sections = {key.rsplit(".", depth)[0] for key in settings for depth in (1, 2, 3)} | {"data.validation"}
    for override in parse_overrides(arguments):
        key = override.key_or_group
        if key.split(".")[0].split("/")[0] == "hydra":
            continue
        if override.is_sweep_override() and not sweeping:
            raise SettingError(
                f"{override.input_line} lists several values. Add -m to sweep, or quote the value."
            )
        if override.is_interval_sweep() and key in presets:
            raise SettingError(f"{override.input_line} names no presets. List them, as in {key}=A,B.")
        if isinstance(override.value(), Glob) and key not in presets and not own_presets:
            raise SettingError(f"{override.input_line}: glob() chooses among presets, and {key} has none.")
        if key in presets:
            names = _named_presets(override, presets[key])
            if unknown := [name for name in names if name not in (*presets[key], None) and not own_presets]:
                raise SettingError(
                    f"{key}={unknown[0]} is not a preset. Use one of: {', '.join(presets[key])}."
                )
        elif key not in settings and key not in sections and not _is_open(override):
            if key.startswith("data.validation."):
                raise SettingError(f"{key} adds a validation set, so it needs a plus: +{override.input_line}")
            raise _unknown_key(key)


def _named_presets(override: Override, presets: list[str]) -> Iterable[Any]:
    if isinstance(glob := override.value(), Glob):
        return glob.filter(presets) or [override.get_value_string()]
    return override.sweep_string_iterator() if override.is_sweep_override() else [override.value()]


def _is_open(override: Override) -> bool:
    key = override.key_or_group
    return key.startswith(OPEN_SECTIONS) and (
        key.startswith("model.") or override.is_add() or override.is_force_add()
    )


def _unknown_key(key: str) -> SettingError:
    known = [*flatten(RunConfig()), *preset_names()]
    section = key.rpartition(".")[0]
    siblings = [name for name in known if name.rpartition(".")[0] == section]
    same_leaf = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
    same_leaf = [name for name in same_leaf if not name.startswith("optim.roles.")]
    if close := same_leaf[:3] or difflib.get_close_matches(key, known, n=1, cutoff=0.85):
        return SettingError(f"{key} is not a setting. Did you mean {' or '.join(close)}?")
    hint = (
        f"The settings there are: {', '.join(siblings)}."
        if siblings
        else "`hydralm train --help` lists them."
    )
    return SettingError(f"{key} is not a setting. {hint}")


def to_run_config(settings: Mapping[str, Any]) -> RunConfig:
    """Apply the schema's keys and types to plain data. `RunConfig.check` then looks at the values."""
    if isinstance(kernels := settings.get("kernels"), dict):
        built_in = {op: backend for op, backend in kernels.items() if op in vars(KernelConfig())}
        plugins = kernels.get("plugins", {}) | {op: kernels[op] for op in kernels.keys() - built_in.keys()}
        settings = {**settings, "kernels": built_in | {"plugins": plugins}}
    if isinstance(data := settings.get("data"), dict) and isinstance(sets := data.get("validation"), dict):
        sets = {name: each if isinstance(each, dict) else {"path": each} for name, each in sets.items()}
        settings = {**settings, "data": data | {"validation": sets}}
    try:
        return parse_settings(RunConfig, settings)
    except UnknownSetting as error:
        raise _unknown_key(error.key) from None


def resolved(settings: DictConfig) -> dict[str, Any]:
    """Hydra's config as plain data. A stored file never comes this way: it could call a resolver."""
    try:
        return cast(dict[str, Any], OmegaConf.to_container(settings, resolve=True))
    except OmegaConfBaseException as error:
        raise SettingError(f"{error.full_key or 'A setting'}: {str(error).splitlines()[0]}.") from None


def overridden_keys(arguments: Iterable[str]) -> set[str]:
    """The keys and groups that the user set."""
    return {override.key_or_group for override in parse_overrides(arguments)}


def is_overridden(key: str, overridden: Collection[str]) -> bool:
    """Whether the user set it, alone or in a section such as `model.streams={…}`. A preset does not count."""
    return any(key == other or ("." in other and key.startswith(f"{other}.")) for other in overridden)


def from_hydra(settings: DictConfig, arguments: Sequence[str]) -> RunConfig:
    """Its values are not checked yet: a run that resumes will replace the presets' with its own."""
    return _with_corpus(_read(settings, arguments))


def check_before_loading(settings: DictConfig, arguments: Sequence[str]) -> None:
    """Refuse all that can be refused without PyTorch, which reading a stored run would import."""
    config = _read(settings, arguments)
    has_files = config.run_dir and any(Path(config.run_dir).expanduser().glob("*"))
    if has_files or config.init_from or config.branch_from:
        for section in STANDALONE_SECTIONS:
            config.get(section).check()
    else:
        _with_corpus(config, "cpu").check()


def _with_corpus(config: RunConfig, device: str | None = None) -> RunConfig:
    """Decide `data=auto`. Its two corpora take the same settings, so a check may assume either device."""
    if config.data.kind != "auto":
        return config
    on_gpu = False
    if (device or config.device) != "cpu":
        import torch

        on_gpu = torch.cuda.is_available()
    # A GPU would go through the standard library in a few seconds.
    return with_changes(config, {"data.kind": "packages" if on_gpu else "stdlib"})


def _read(settings: DictConfig, arguments: Sequence[str]) -> RunConfig:
    # A preset spells its pattern out from the depth.
    require_at_most("model.depth", OmegaConf.select(settings, "model.depth"), LIMITS["model.depth"])
    config, overridden = to_run_config(resolved(settings)), overridden_keys(arguments)
    load_plugins(config.plugins)
    if "model.depth" in overridden:
        fix = "has no effect on this model; use model=hydra or model=transformer"
        require(
            OmegaConf.is_interpolation(settings.model, "width") or "model.width" in overridden,
            "model.depth",
            config.model.depth,
            fix,
        )
    # A fraction on the command line is meant as it is.
    if "data.validation_fraction" in overridden and "data.validation_documents" not in overridden:
        config = with_changes(config, {"data.validation_documents": 0})
    # A length on the command line replaces one in another unit from a config file.
    if any(f"train.{unit}" in overridden for unit in config.train.lengths):
        return with_changes(
            config, {f"train.{unit}": None for unit in LENGTHS if f"train.{unit}" not in overridden}
        )
    return config


@contextmanager
def searching(config_dir: Path | None) -> Iterator[None]:
    """Set Hydra up for `composed`, with `config_dir` where its own --config-dir would put it."""
    with initialize_config_module(CONFIG_PACKAGE, version_base="1.3"):
        if config_dir is not None:
            loader: Any = GlobalHydra.instance().config_loader()
            path = loader.get_search_path()
            path.prepend("command-line", f"file://{config_dir.resolve()}", anchor=SearchPathQuery("schema"))
            loader.repository.initialize_sources(path)
        yield


def composed(
    arguments: Iterable[str], name: str | None = "config", *, with_hydra: bool = False
) -> DictConfig:
    try:
        return compose(name, list(map(quoted, arguments)), return_hydra_config=with_hydra)
    except HydraException as error:
        raise SettingError(str(error).splitlines()[0]) from None


def checked(settings: DictConfig, arguments: Sequence[str]) -> RunConfig:
    """For a config that no stored run adds to."""
    config = _read(settings, arguments)
    _with_corpus(config, "cpu").check()
    return _with_corpus(config)


def load_config(arguments: Sequence[str] = (), config_dir: Path | None = None) -> RunConfig:
    """The config that `hydralm train` would make of these overrides."""
    check_overrides(arguments, config_dir)
    with searching(config_dir):
        return checked(composed(arguments), arguments)
