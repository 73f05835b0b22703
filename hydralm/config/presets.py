"""The presets of each group, as in `model=hydra_tiny`."""

from importlib import resources
from pathlib import Path

from hydralm.common.settings import SettingError

CONFIG_PACKAGE = "hydralm.conf"


def preset_names(config_dir: Path | None = None) -> dict[str, list[str]]:
    """Ours and those of `--config-dir`, by group."""
    if config_dir is not None and not config_dir.is_dir():
        raise SettingError(f"--config-dir {config_dir} is not a folder.")
    names: dict[str, set[str]] = {}
    for folder in filter(None, (resources.files(CONFIG_PACKAGE), config_dir)):
        for group in folder.iterdir():
            for file in group.iterdir() if group.is_dir() else ():
                if file.name.endswith(".yaml"):
                    names.setdefault(group.name, set()).add(file.name.removesuffix(".yaml"))
    return {group: sorted(names[group]) for group in sorted(names)}
