"""wandb, which never prompts and never stops a run."""

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydralm.common.console import console
from hydralm.config.schema import LoggerConfig, RunConfig

if TYPE_CHECKING:
    import wandb

CONNECT_SECONDS = 10
UPLOAD_SECONDS = 120  # at the end; what is left stays in the run folder
OFFLINE_MODES = ("offline", "dryrun")


class Tracker:
    """Does nothing until it is started, or after a failure: metrics.jsonl has everything."""

    def __init__(self) -> None:
        self.whereabouts: str | None = None
        self._run: Any = None

    def start(self, config: RunConfig, folder: Path, run_id: str, facts: Mapping[str, Any]) -> None:
        if config.logger.name == "wandb":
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
        settings = wandb_settings()
        if settings.mode == "disabled":
            return
        import wandb

        logger, has_login = config.logger, logged_in()
        online = has_login and settings.mode not in OFFLINE_MODES
        name = folder.name if logger.group is None else f"{logger.group}/{folder.name}"
        # An argument to `init` would override what the user has told wandb, so these only fill gaps.
        defaults: dict[str, Any] = dict(
            run_name=name,
            silent=True,
            console="off",
            init_timeout=CONNECT_SECONDS,
            finish_timeout=UPLOAD_SECONDS,
        )
        unset = {key: value for key, value in defaults.items() if key not in settings.model_fields_set}

        def start(online: bool) -> Any:
            return wandb.init(
                mode=None if online else "offline",
                id=run_id,
                resume="allow" if online else None,
                dir=folder,
                project=default_project() if logger.project == LoggerConfig.project else logger.project,
                entity=logger.entity,
                group=logger.group,
                config={**asdict(config), **facts},
                reinit="create_new",
                settings=wandb.Settings(**unset),
            )

        if online:
            try:
                self._run = start(online=True)
                self.whereabouts = self._run.url
            except wandb.Error as error:
                console.print(f"warning: wandb cannot connect, so it runs offline: {error}")
                wandb.teardown()  # the failed attempt still holds the run's id
        if self._run is None:
            self._run = start(online=False)
            login = "" if has_login else "wandb login && "
            self.whereabouts = f"offline; to upload: {login}wandb sync {folder}/wandb/offline-run-*"
        # wandb's own step counter restarts on an offline resume, and drops steps that are run again.
        self._run.define_metric("*", step_metric="tokens")

    @contextmanager
    def _tolerating_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._run = self.whereabouts = None
            console.print(f"warning: training goes on without wandb, which failed: {error!r}")


def wandb_settings() -> "wandb.Settings":
    """What wandb's own files and variables say, as `wandb login`, `wandb offline` and the like left them."""
    # Crash reports would go to wandb's own hosts, even offline or beside a self-hosted server.
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    from wandb.sdk import wandb_setup

    return wandb_setup.singleton().settings  # `wandb.setup` would also start wandb's service


def default_project() -> str:
    return wandb_settings().project or LoggerConfig.project


def logged_in() -> bool:
    """Whether wandb finds credentials for its server. `wandb.login` would also contact that server."""
    host = wandb_settings().base_url
    from wandb.sdk.lib.wbauth import authenticate_session

    return authenticate_session(host=host, source="hydralm", prompt=False, update_session=False) is not None
