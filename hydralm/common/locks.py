"""File locks, which the system releases when their process dies, on file systems that may have none.

`filelock` would fall back to a marker file there, which a killed job on another node leaves for good.
"""

import enum
import errno
import fcntl
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

POLL_SECONDS = 0.05
# As from Lustre without `flock`, NFS without its lock daemon, and some FUSE file systems.
NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class Lock(enum.Enum):
    HELD = enum.auto()
    BUSY = enum.auto()  # someone else has it
    UNSUPPORTED = enum.auto()


@contextmanager
def file_lock(
    path: Path, *, timeout: float | None = 0, shared: bool = False, per_process: bool = False
) -> Iterator[Lock]:
    """Try for `timeout` seconds, or for ever if it is None, and yield the outcome. The content is untouched.

    A `shared` lock needs an existing file, and only the right to read it. A lock `per_process` is not
    inherited by forked workers, which might outlive their parent, and keeps out only other processes.
    """
    descriptor = os.open(path, os.O_RDONLY if shared else os.O_RDWR | os.O_CREAT, 0o666)
    try:
        mode = (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if timeout is None else fcntl.LOCK_NB)
        deadline = time.monotonic() + (timeout or 0)
        while (lock := _attempt(descriptor, mode, per_process)) is Lock.BUSY and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        yield lock
    finally:
        os.close(descriptor)


def node_name() -> str:
    """The reach of a local lock. Containers on different nodes may share a host name, but not Linux's id."""
    return f"{socket.gethostname()}/{BOOT_ID.read_text().strip() if BOOT_ID.exists() else ''}"


def _attempt(descriptor: int, mode: int, per_process: bool) -> Lock:
    try:
        (fcntl.lockf if per_process else fcntl.flock)(descriptor, mode)
    except (BlockingIOError, PermissionError):
        return Lock.BUSY
    except OSError as error:
        if error.errno not in NO_LOCKS:
            raise
        return Lock.UNSUPPORTED
    return Lock.HELD
