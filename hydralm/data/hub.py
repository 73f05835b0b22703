"""Calls into `datasets` and `huggingface_hub`, without their progress bars and tracebacks."""

import logging
import math
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType

from hydralm.common.console import console
from hydralm.common.errors import UserError

_SECONDS_BETWEEN_NOTICES = 30


def is_hub_name(name: str | Path) -> bool:
    """OWNER/NAME, unless OWNER is a local folder: a mistyped `runs/…` must not be looked up on the hub."""
    matches = isinstance(name, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)
    return bool(matches) and not Path(name).parent.exists()


def hub_file(repo: str, filename: str, key: str) -> Path | None:
    """A file of a model on the hub, or None if it has no such file. A cached one needs no network."""
    import huggingface_hub as hub
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        cached = hub.try_to_load_from_cache(repo, filename)
        if cached is not None:
            return Path(cached) if isinstance(cached, str) else None
        with _quiet_hub():
            return Path(hub.hf_hub_download(repo, filename))
    except Exception as error:  # the types depend on the HTTP library of the hub client's version
        if isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
            return None
        raise UserError(
            f"{key}={repo} is not a local path, and the hub did not give its {filename}: {summary(error)}"
        ) from error


@contextmanager
def quiet_datasets() -> Iterator[ModuleType]:
    import datasets

    with _quiet_hub(), _errors_and_waits_only("datasets"), ExitStack() as restore:
        if not datasets.are_progress_bars_disabled():
            datasets.disable_progress_bars()
            restore.callback(datasets.enable_progress_bars)
        yield datasets


def summary(error: BaseException) -> str:
    """`datasets` hides the reason for a failure in `__cause__`."""
    text = " ".join(str(error).split())[:400] or type(error).__name__
    cause = summary(error.__cause__) if error.__cause__ else ""
    return text if cause in text else f"{text} ({cause})"


@contextmanager
def _quiet_hub() -> Iterator[None]:
    from huggingface_hub import utils

    with _errors_and_waits_only("huggingface_hub"), ExitStack() as restore:
        if not utils.are_progress_bars_disabled():
            utils.disable_progress_bars()
            restore.callback(utils.enable_progress_bars)
        yield


@contextmanager
def _errors_and_waits_only(library: str) -> Iterator[None]:
    logger = logging.getLogger(library)
    level, handlers, propagate = logger.level, logger.handlers, logger.propagate
    logger.setLevel(logging.WARNING)
    logger.handlers, logger.propagate = [_WaitNotices()], False
    try:
        yield
    finally:
        logger.setLevel(level)
        logger.handlers, logger.propagate = handlers, propagate


class _WaitNotices(logging.Handler):
    """Both libraries retry for up to half an hour, and say so only in warnings."""

    def __init__(self) -> None:
        super().__init__()
        self._last_notice = -math.inf
        self._reason: str | None = None

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if record.levelno >= logging.ERROR:
            console.print(message)
        elif status := re.search(r"HTTP Error (\d+)|\b(429) ", message):  # the warning before a wait
            code = status[1] or status[2]
            self._reason = (
                f"limits the rate of requests (HTTP {code})" if code == "429" else f"answers with HTTP {code}"
            )
        elif wait := re.search(r"(?:Retrying in|Waiting) ([\d.]+)s", message):
            seconds, now = float(wait[1]), time.monotonic()
            if now + seconds - self._last_notice >= _SECONDS_BETWEEN_NOTICES:
                reason = self._reason or "does not answer"
                console.print(f"Waiting for the hub, which {reason}. Next try in {seconds:g} s.")
                self._last_notice = now
            self._reason = None
