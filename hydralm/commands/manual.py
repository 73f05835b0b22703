"""The settings as `train --help` shows them, read from the manual's page, which is part of the package."""

import re
from collections.abc import Iterator
from importlib import resources

from hydralm.config.presets import preset_names

KEY_WIDTH = 36
LINK = re.compile(r"\[([^\]`]+|`[^`]+`)\]\(([^)]+)\)")


def settings_by_section() -> Iterator[tuple[str, dict[str, str]]]:
    """Each heading, with the rows of its table of keys."""
    page = (resources.files("hydralm.config") / "configuration.md").read_text(encoding="utf-8")
    for section in re.split(r"^#+ ", page, flags=re.MULTILINE):
        if table := re.search(r"^\| key \| meaning \|\n.*\n((?:\|.*\n)+)", section, re.MULTILINE):
            rows = LINK.sub(r"\1", table[1]).replace("`", "")
            yield section.partition("\n")[0], dict(re.findall(r"\| (.+?) \| (.+) \|", rows))


def describe_settings() -> str:
    presets = {f"{group}=": ", ".join(names) for group, names in preset_names().items()}
    lines = []
    for heading, rows in [("Presets", presets), *settings_by_section()]:
        lines += ["", heading]
        for keys, meaning in rows.items():
            if len(keys) > KEY_WIDTH - 2:
                lines.append(f"  {keys}")
                keys = ""
            lines.append(f"  {keys:<{KEY_WIDTH}}{meaning}")
    return "\n".join(lines)
