"""From a file, a folder or a glob to a list of files."""

import glob
import os
import re
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from hydralm.common.console import console
from hydralm.common.errors import UserError

_ALTERNATIVES = re.compile(r"\{([^{}]*,[^{}]*)\}")

Wanted = Callable[[Path], bool]


def find_files(key: str, pattern: str, exclude: str | None = None) -> list[Path]:
    """Each file once, however many links lead to it, and sorted so that the order is the same everywhere.

    A name that exists is never taken as a glob.
    """
    path = Path(pattern).expanduser()
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise UserError(f"{key}.path={pattern} is a pipe or a device. Save its data to a file first.")
    root = path if path.is_dir() else next(parent for parent in path.parents if parent.is_dir())
    wanted = _Exclusion(root, exclude)
    if path.exists():
        matches = [path]
    else:
        globs = _expand_braces(str(path.relative_to(root)))
        matches = [match for rest in globs for match in _matches(root, Path(rest).parts, wanted)]
    if not matches and not wanted.used:
        where = "" if path.is_absolute() else f" (looked from {Path.cwd()})"
        raise UserError(f"{key}.path={pattern} matches no file or folder{where}.")

    found = {file for match in matches for file in _files(match, wanted)}
    files: dict[str, Path] = {}
    for file in sorted(found, key=Path.as_posix):
        files.setdefault(os.path.realpath(file), file)
    if not files:
        outside = f" outside {key}.exclude={exclude}" if wanted.used else ""
        raise UserError(f"{key}.path={pattern} holds no files{outside}.")
    if exclude is not None and not wanted.used:
        console.print(f"warning: {key}.exclude={exclude} matches nothing in {pattern}.")
    return list(files.values())


class _Exclusion:
    """Says whether a path is wanted. A pattern may name it, or any folder between it and `root`."""

    def __init__(self, root: Path, exclude: str | None) -> None:
        self.used = False
        self._root = root
        patterns = [] if exclude is None else [exclude, *_expand_braces(exclude)]
        self._patterns = [str(Path(pattern).expanduser()) for pattern in patterns]

    def __call__(self, path: Path) -> bool:
        if not self._patterns:
            return True
        inner = f"/{os.path.relpath(path, self._root)}/"
        excluded = path != self._root and any(self._names(pattern, inner) for pattern in self._patterns)
        self.used |= excluded
        return not excluded

    def _names(self, pattern: str, inner: str) -> bool:
        pattern = pattern.removeprefix(f"{self._root}/").removeprefix("**/")
        return f"/{pattern}/" in inner or fnmatchcase(inner, f"*/{pattern}/*")


def _expand_braces(pattern: str) -> list[str]:
    """As a shell turns *.{py,cu} into *.py and *.cu."""
    braces = _ALTERNATIVES.search(pattern)
    if braces is None:
        return [pattern]
    before, after = pattern[: braces.start()], pattern[braces.end() :]
    return [whole for choice in braces[1].split(",") for whole in _expand_braces(before + choice + after)]


def _matches(path: Path, parts: Sequence[str], wanted: Wanted) -> Iterator[Path]:
    """One part at a time, because the `**` of `glob` goes round and round a loop of links."""
    if not parts:
        yield path
    elif not path.is_dir():
        return
    elif parts[0] == "**" and len(parts) == 1:
        yield path
    elif parts[0] == "**":
        for folder, _ in _walk(path, wanted):
            yield from _matches(folder, parts[1:], wanted)
    else:
        for name in glob.glob(parts[0], root_dir=path):  # noqa: PTH207 (Path.glob matches hidden names)
            yield from _matches(path / name, parts[1:], wanted)


def _files(match: Path, wanted: Wanted) -> Iterator[Path]:
    if not wanted(match):
        return
    inside = (folder / name for folder, names in _walk(match, wanted) for name in names)
    for file in filter(wanted, inside) if match.is_dir() else [match]:
        # Reading a pipe would wait for ever. A broken link stays, to be reported when it is read.
        if file.is_file() or not file.exists():
            yield file


def _walk(top: Path, wanted: Wanted) -> Iterator[tuple[Path, list[str]]]:
    """Folders and their files' names, without hidden ones. Follows links, but never twice or above `top`."""

    def refuse(error: OSError) -> None:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.")

    seen = set(top.resolve().parents)
    for name, folders, files in os.walk(top, onerror=refuse, followlinks=True):
        parent = Path(name)
        if parent.resolve() in seen:
            folders.clear()
            continue
        seen.add(parent.resolve())
        folders[:] = sorted(folder for folder in folders if folder[0] != "." and wanted(parent / folder))
        yield parent, [file for file in files if file[0] != "."]
