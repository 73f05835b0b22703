"""Writes that a crash cannot leave half done, checksums, and files that carry a format version."""

import hashlib
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hydralm.common.errors import UserError


def sync(path: Path) -> None:
    """Force a file, or a folder's list of names, onto the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]


def write_atomically(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.partial")
    try:
        draft.write_text(text, encoding="utf-8")
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def to_json(record: Mapping[str, Any], indent: int | None = None) -> str:
    """Strict JSON, in which a value that is not finite becomes null."""
    finite = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in record.items()}
    return json.dumps(finite, indent=indent) + "\n"


def require_known_format(path: Path, found: int, newest: int) -> None:
    if found > newest:
        raise UserError(
            f"{path} has format version {found}, and this hydralm reads up to {newest}. Upgrade hydralm."
        )
