"""A wandb workspace that shows where a run's time goes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import wandb

from hydralm.common.errors import UserError
from hydralm.training.metrics import STEP_LAPS
from hydralm.training.tracking import default_project, logged_in, wandb_settings

X_AXIS = "tokens"
# Sections, their panels, and each panel's metrics.
SECTIONS = {
    "Throughput": {
        "Tokens per second": ["tokens_per_s"],
        "Model FLOPs utilisation": ["mfu"],
        "Peak GPU memory, MiB": ["memory_mib"],
    },
    "Time, in seconds": {
        "A step": ["step_time"],
        "Its parts": list(STEP_LAPS),
        "Waiting for data": ["time/data"],
        "Between steps": ["time/validation", "time/checkpoint", "time/health"],
    },
    "Learning": {
        "Loss": ["loss", "val_loss"],
        "Bits per byte": ["val_bits_per_byte"],
        "Gradient norm": ["grad_norm"],
    },
    "Experts": {
        "Busiest expert's load over the mean": ["moe/max_load"],
        "Share of idle experts": ["moe/idle_experts"],
        "Router entropy": ["moe/router_entropy"],
        "MXFP4 error and clipping": ["mxfp4/error", "mxfp4/clipped"],
    },
    "Streams": {"Gain": ["streams/gain"], "Similarity": ["streams/similarity"]},
}


def definition(name: str, project: str | None, entity: str | None, group: str | None) -> dict[str, Any]:
    """All that `create` needs, as plain data. wandb's own settings name a missing project or entity."""
    project, entity = project or default_project(), entity or wandb_settings().entity
    return dict(name=name, project=project, entity=entity, group=group, x_axis=X_AXIS, sections=SECTIONS)


def create(dashboard: dict[str, Any]) -> str:
    """Save the workspace as a new view of the project, and return its address."""
    with _explaining_refusal():  # a malformed key raises
        has_login = logged_in()
    if not has_login:  # or wandb would prompt
        raise UserError("Saving a dashboard needs `wandb login`. --print shows its definition without one.")
    with _explaining_refusal():
        entity = dashboard["entity"] or wandb.Api().default_entity
    if not entity:
        raise UserError("This wandb account has no default entity. Name one with --entity.")
    workspace = _workspace(dashboard, entity)
    with _explaining_refusal():
        return workspace.save().url


@contextmanager
def _explaining_refusal() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # what the server refuses does not come as a wandb.Error
        raise UserError(f"wandb did not save the workspace: {error}") from None


def _workspace(dashboard: dict[str, Any], entity: str) -> Any:
    try:
        import wandb_workspaces.workspaces as ws
        from wandb_workspaces.reports.v2 import LinePlot
    except ImportError:
        raise UserError("The dashboard needs one more package: pip install wandb-workspaces") from None

    x_axis, group = dashboard["x_axis"], dashboard["group"]
    sections = [
        ws.Section(
            name=name,
            panels=[LinePlot(title=title, x=x_axis, y=metrics) for title, metrics in panels.items()],
            is_open=True,
        )
        for name, panels in dashboard["sections"].items()
    ]
    return ws.Workspace(
        entity=entity,
        project=dashboard["project"],
        name=dashboard["name"],
        sections=sections,
        settings=ws.WorkspaceSettings(x_axis=x_axis),
        runset_settings=ws.RunsetSettings(filters=ws.And(ws.Metric("Group") == group) if group else ""),
    )
