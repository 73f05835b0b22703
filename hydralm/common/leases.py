"""Keeps out other nodes where a file lock binds only its own, as on Lustre with `localflock`.

The holder keeps rewriting a file. One that has stopped changing was left by a process that died, so no two
clocks are compared, and a killed job leaves nothing that a user must remove.
"""

import itertools
import os
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hydralm.common.console import console
from hydralm.common.locks import node_name

RENEW_SECONDS = 3.0
MISSED_RENEWALS = 10


@contextmanager
def lease(path: Path, locked: bool) -> Iterator[bool]:
    """Yields whether this process got it. `locked` says that a file lock keeps out the rest of this node."""
    descriptor = _claim(path, locked)
    if descriptor is None:
        yield False
        return
    owner, released = f"{node_name()} {secrets.token_hex(8)} ".encode(), threading.Event()

    def renew() -> None:
        for count in itertools.count(1):
            if released.wait(RENEW_SECONDS):
                return
            with suppress(OSError):  # the holder's own writes will report a failing disk
                os.pwrite(descriptor, str(count).encode(), len(owner))
                os.fsync(descriptor)

    thread = threading.Thread(target=renew, name="lease", daemon=True)
    thread.start()
    try:
        os.write(descriptor, owner)
        yield True
    finally:
        released.set()
        thread.join()
        os.close(descriptor)
        if _read(path).startswith(owner):
            path.unlink()


def _claim(path: Path, locked: bool) -> int | None:
    while True:
        with suppress(FileExistsError):
            return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        seen = _read(path)
        if not (locked and seen.startswith(f"{node_name()} ".encode())) and _is_renewed(path, seen):
            return None
        path.unlink(missing_ok=True)


def _is_renewed(path: Path, seen: bytes) -> bool:
    seconds = RENEW_SECONDS * MISSED_RENEWALS
    console.print(f"Waiting up to {seconds:g} s to see whether another process still uses {path.parent}.")
    for _ in range(MISSED_RENEWALS):
        time.sleep(RENEW_SECONDS)
        if (now := _read(path)) != seen:
            return bool(now)
    return False


def _read(path: Path) -> bytes:
    """Opening it anew makes NFS ask the server."""
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""
