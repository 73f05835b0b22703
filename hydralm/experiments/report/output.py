"""Writing a report's files, over an earlier report's but never over a user's own."""

import hashlib
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path

from hydralm.common.errors import UserError
from hydralm.common.files import checksum, require_known_format, to_json

PAGE = "report.html"
# It lists the checksums of what hydralm wrote. A file that was edited since is the user's.
MANIFEST = ".hydralm-report.json"
FORMAT_VERSION = 1

# Version 0.1 wrote no manifest.
OLD_PAGE_MARK = " · hydralm</title>".encode()
OLD_TABLES = ("arms", "differences", "accuracy", "cost", "learning_rates", "failures", "settings")
OLD_PLOTS = (
    "quality",
    "differences",
    "accuracy",
    "loss_by_tokens",
    "loss_by_time",
    "speed",
    "learning_rates",
)


def write_files(out: Path, files: Mapping[str, bytes]) -> None:
    """Write all of them or none. An earlier report's other files are removed, as they would be stale."""
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file. Name a folder with --out.")
    out.mkdir(parents=True, exist_ok=True)
    earlier = _earlier_report(out)
    present = {path.name for path in out.iterdir()}
    if foreign := sorted((files.keys() & present) - earlier.keys()):
        raise UserError(
            f"The report would overwrite {', '.join(foreign)} in {out}, which hydralm did not write, "
            "or which changed since. Move that away, or name another folder with --out."
        )
    new = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    # The manifest comes first and names both reports' files, so that an interrupted write can be repeated.
    manifest = {"format_version": FORMAT_VERSION, "files": [*earlier.items(), *new.items()]}
    with tempfile.TemporaryDirectory(dir=out, prefix=".partial-") as drafts:
        for name, data in {MANIFEST: to_json(manifest).encode(), **files}.items():
            Path(drafts, name).write_bytes(data)
            Path(drafts, name).replace(out / name)
    for name in earlier.keys() - files.keys():
        (out / name).unlink()


def _earlier_report(out: Path) -> dict[str, str]:
    """Its files, with their checksums."""
    paths = {path.name: path for path in out.iterdir() if path.is_file() and not path.is_symlink()}
    if MANIFEST in paths:
        listed = _read_manifest(paths[MANIFEST])
        found = {name: checksum(paths[name]) for name, _ in listed if name in paths}
        return dict(found.items() & listed)
    if PAGE in paths and OLD_PAGE_MARK in paths[PAGE].read_bytes():
        return {name: checksum(path) for name, path in paths.items() if _is_from_old_report(path)}
    return {}


def _read_manifest(path: Path) -> set[tuple[str, str]]:
    try:
        manifest = json.loads(path.read_bytes())
        require_known_format(path, manifest["format_version"], FORMAT_VERSION)
        return {(name, digest) for name, digest in manifest["files"]}
    except (ValueError, KeyError, TypeError):
        raise UserError(
            f"{path} is damaged. Delete that report, or name another folder with --out."
        ) from None


def _is_from_old_report(path: Path) -> bool:
    if path.name == "report.md":
        return b"\n## Arms\n\nMeans over seeds" in path.read_bytes()
    if path.suffix == ".csv" and path.stem in OLD_TABLES:
        return path.read_bytes().startswith((b"arm,", b"setting,"))
    if path.suffix in (".svg", ".pdf") and path.stem in OLD_PLOTS:
        return b"Matplotlib" in path.read_bytes()
    return path.name == PAGE
