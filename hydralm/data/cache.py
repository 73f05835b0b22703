"""A cache of folders, each of which appears whole or not at all."""

import hashlib
import json
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hydralm.common.console import console
from hydralm.common.errors import UserError
from hydralm.common.files import checksum, sync
from hydralm.common.locks import Lock, file_lock, node_name

# Raise this when the files change, and also when the same input would now give other tokens.
FORMAT_VERSION = 1
MANIFEST = "manifest.json"

_LARGE_FILE_BYTES = 64 << 20
# A file written this recently could change again within the same tick of a coarse file system clock.
_SETTLED_SECONDS = 2.0
_SILENT_WAIT_SECONDS = 10
_ABANDONED_SECONDS = 24 * 3600

Facts = dict[str, Any]


def digest(*content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:32]


def file_version(path: Path) -> tuple[int, ...]:
    """Changes with every edit: ctime does even when a tool puts the modification time back."""
    stat = path.stat()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


class Cache:
    def __init__(self, root: Path) -> None:
        self.root = root / f"v{FORMAT_VERSION}"

    def entry(self, kind: str, key: object, build: Callable[[Path], Facts]) -> tuple[Path, Facts]:
        """The folder for `key`, and the facts that `build` returned when it filled that folder."""
        folder = self.root / kind / digest(key)
        facts = _facts_if_whole(folder)
        if facts is not None:
            return folder, facts
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with _locked(folder) as held:
                facts = _facts_if_whole(folder)
                if facts is None:
                    _clear_remains(folder, held)
                    facts = _build(folder, build)
                return folder, facts
        except OSError as error:
            raise UserError(
                f"Cannot write the token cache in {self.root}: {error.strerror or error}. "
                "Set data.cache_dir to a folder that is writable and has room."
            ) from error

    def without_own(self, files: list[Path]) -> list[Path]:
        """The cache may lie inside a folder of data."""
        root = self.root.resolve()
        return [file for file in files if not file.resolve().is_relative_to(root)]

    def file_digest(self, path: Path) -> str:
        """A hash of the file's bytes. That of a large file is remembered until the file changes."""
        try:
            stat = path.stat()
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}.") from error
        if stat.st_size < _LARGE_FILE_BYTES or time.time() - stat.st_ctime < _SETTLED_SECONDS:
            return _hash_file(path)
        key = [str(path.resolve()), file_version(path)]
        return self.entry("digests", key, lambda _: {"sha256": _hash_file(path)})[1]["sha256"]

    def joint_digest(self, files: list[Path]) -> str:
        """One hash of many small files, remembered until any of them changes."""
        versions = [file_version(file) for file in files]

        def hashed(_: Path | None = None) -> Facts:
            return {"sha256": digest([_hash_file(file) for file in files])}

        if time.time() - max(ctime_ns for *_, ctime_ns in versions) / 1e9 < _SETTLED_SECONDS:
            return hashed()["sha256"]
        return self.entry("digests", [list(map(str, files)), versions], hashed)[1]["sha256"]


def _hash_file(path: Path) -> str:
    try:
        return checksum(path)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def _facts_if_whole(folder: Path) -> Facts | None:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        whole = all((folder / name).stat().st_size == size for name, size in manifest["sizes"].items())
        return manifest["facts"] if whole else None
    except (OSError, ValueError, KeyError):
        return None


@contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """Yields whether the file system has locks. They only save work: an entry is right without them."""
    path = folder.with_suffix(".lock")
    with file_lock(path, timeout=_SILENT_WAIT_SECONDS) as lock:
        if lock is not Lock.BUSY:
            yield lock is Lock.HELD
            return
    console.print(f"Waiting for another process to finish preparing {folder}")
    with file_lock(path, timeout=None) as lock:
        yield lock is Lock.HELD


def _draft_prefix(folder: Path) -> str:
    return f"{folder.name}.partial-{digest(node_name())[:8]}-"


def _clear_remains(folder: Path, locked: bool) -> None:
    """Remove the drafts of killed processes. A lock may bind only this host: other drafts must be old."""
    for draft in folder.parent.glob(f"{folder.name}.partial-*"):
        with suppress(OSError):  # its owner may be moving it
            idle = time.time() - max(path.stat().st_mtime for path in [draft, *draft.rglob("*")])
            if idle > _ABANDONED_SECONDS or (locked and draft.name.startswith(_draft_prefix(folder))):
                shutil.rmtree(draft)


def _build(folder: Path, build: Callable[[Path], Facts]) -> Facts:
    with tempfile.TemporaryDirectory(prefix=_draft_prefix(folder), dir=folder.parent) as private:
        # The temporary folder is the owner's alone; one made inside it has the usual permissions.
        draft = Path(private) / "draft"
        draft.mkdir()
        facts = build(draft)
        sizes = {file.name: file.stat().st_size for file in sorted(draft.iterdir())}
        manifest = {"format_version": FORMAT_VERSION, "sizes": sizes, "facts": facts}
        (draft / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
        for file in draft.iterdir():
            sync(file)
        # A damaged entry goes only now, in one step: another node may have mended it in the meantime.
        if folder.exists() and _facts_if_whole(folder) is None:
            with suppress(FileNotFoundError):
                folder.rename(Path(private) / "damaged")
        try:
            draft.rename(folder)
        except OSError:
            theirs = _facts_if_whole(folder)  # of a process that the lock did not keep out
            if theirs is None:
                raise
            return theirs
    return facts
