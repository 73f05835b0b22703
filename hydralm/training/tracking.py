"""wandb, which never prompts and never stops a run."""

import math
import netrc
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlparse

from hydralm.config.schema import RunConfig
from hydralm.console import console

CONNECT_SECONDS = 10
UPLOAD_SECONDS = 120  # at the end; what is left stays in the run folder
OFFLINE_MODES = ("offline", "dryrun")


class Tracker:
    """Does nothing until it is started, or after a failure: metrics.jsonl has everything."""

    def __init__(self) -> None:
        self.whereabouts: str | None = None
        self._run: Any = None

    def start(self, config: RunConfig, folder: Path, run_id: str, facts: Mapping[str, Any]) -> None:
        if config.logger.name == "wandb" and os.environ.get("WANDB_MODE") != "disabled":
            with self._tolerating_failure():
                self._start(config, folder, run_id, facts)

    def log(self, record: Mapping[str, Any]) -> None:
        if self._run is not None:
            with self._tolerating_failure():
                self._run.log({key: value for key, value in record.items() if math.isfinite(value)})

    def finish(self, summary: Mapping[str, Any]) -> None:
        if self._run is not None:
            with self._tolerating_failure():
                self._run.summary.update(dict(summary))
                self._run.finish(exit_code=0 if summary["status"] == "finished" else 1)

    def _start(self, config: RunConfig, folder: Path, run_id: str, facts: Mapping[str, Any]) -> None:
        online = os.environ.get("WANDB_MODE") not in OFFLINE_MODES and logged_in()
        if not online:
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # offline means no request at all
        import wandb

        def start(mode: Literal["online", "offline"]) -> Any:
            return wandb.init(
                mode=mode,
                id=run_id,
                resume="allow" if mode == "online" else None,
                name=folder.name if config.logger.group is None else f"{config.logger.group}/{folder.name}",
                dir=folder,
                project=config.logger.project,
                entity=config.logger.entity,
                group=config.logger.group,
                config={**asdict(config), **facts},
                reinit="create_new",
                settings=wandb.Settings(
                    silent=True, console="off", init_timeout=CONNECT_SECONDS, finish_timeout=UPLOAD_SECONDS
                ),
            )

        if online:
            try:
                self._run = start("online")
                self.whereabouts = self._run.url
            except wandb.Error as error:
                console.print(f"warning: wandb cannot connect, so it runs offline: {error}")
                wandb.teardown()  # the failed attempt still holds the run's id
        if self._run is None:
            self._run = start("offline")
            self.whereabouts = f"offline; to upload: wandb login && wandb sync {folder}/wandb/offline-run-*"
        # wandb's own step counter restarts on an offline resume, and drops steps that are run again.
        self._run.define_metric("*", step_metric="tokens")

    @contextmanager
    def _tolerating_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._run = self.whereabouts = None
            console.print(f"warning: training goes on without wandb, which failed: {error!r}")


def logged_in() -> bool:
    """Looks for credentials itself, because `wandb.login` would contact the server."""
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = urlparse(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    try:
        return host in netrc.netrc(os.environ.get("NETRC") or Path.home() / ".netrc").hosts
    except (OSError, netrc.NetrcParseError):
        return False
