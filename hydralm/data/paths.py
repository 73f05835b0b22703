"""From a file, a folder or a glob to a list of files."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path

from hydralm.errors import UserError


def find_files(key: str, pattern: str) -> list[Path]:
    """Sorted, so that the order is the same everywhere. A name that exists is never taken as a glob."""
    path = Path(pattern).expanduser()
    if path.exists():
        if not (path.is_file() or path.is_dir()):
            raise UserError(f"{key}.path={pattern} is a pipe or a device. Save its data to a file first.")
        matches = [path]
    else:
        folder = next(parent for parent in path.parents if parent.is_dir())
        rest = str(path.relative_to(folder))
        matches = [folder / name for name in glob.glob(rest, root_dir=folder, recursive=True)]  # noqa: PTH207
    if not matches:
        where = "" if path.is_absolute() else f" (looked from {Path.cwd()})"
        raise UserError(f"{key}.path={pattern} matches no file or folder{where}.")
    files = {file for match in matches for file in (_walk(match) if match.is_dir() else [match])}
    if not files:
        raise UserError(f"{key}.path={pattern} holds no files.")
    return sorted(files, key=Path.as_posix)


def _walk(folder: Path) -> Iterator[Path]:
    """Follows links, but not twice to one folder, and leaves out hidden names."""

    def refuse(error: OSError) -> None:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.")

    seen = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if Path(parent).resolve() in seen:
            folders.clear()
            continue
        seen.add(Path(parent).resolve())
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(parent, name) for name in names if not name.startswith("."))
