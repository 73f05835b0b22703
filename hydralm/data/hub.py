"""Calls into `datasets` and `huggingface_hub`, without their progress bars and tracebacks."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType

from hydralm.errors import UserError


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

    with _quiet_hub(), _errors_only("datasets"), ExitStack() as restore:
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

    with _errors_only("huggingface_hub"), ExitStack() as restore:
        if not utils.are_progress_bars_disabled():
            utils.disable_progress_bars()
            restore.callback(utils.enable_progress_bars)
        yield


@contextmanager
def _errors_only(library: str) -> Iterator[None]:
    logger = logging.getLogger(library)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
