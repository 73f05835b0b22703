"""Running tasks of lm-evaluation-harness, and showing their results."""

import difflib
import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager
from lm_eval.utils import handle_non_serializable

from hydralm.common.console import console
from hydralm.common.errors import UserError
from hydralm.common.files import write_atomically
from hydralm.data.hub import quiet_datasets, summary
from hydralm.evaluation.adapter import HarnessLM

RESAMPLES = 5000  # give a standard error to about 1%; the harness's 100,000 can take longer than scoring


class Tasks:
    """Tasks by name, with their data. `option` is how the user gave `include_path`."""

    def __init__(
        self, names: Sequence[str], include_path: Path | None = None, option: str = "--include-path"
    ) -> None:
        if include_path is not None and not include_path.is_dir():
            raise UserError(f"{option} {include_path} is not a folder.")
        # Indexing the harness's thousands of tasks takes seconds.
        manager = TaskManager(include_path=include_path, include_defaults=False)
        if not set(names) <= set(manager.all_subtasks):
            manager = TaskManager(include_path=include_path)
        for name in names:
            if name not in manager.all_tasks:
                close = difflib.get_close_matches(name, manager.all_tasks)
                hint = f"Did you mean {' or '.join(close)}?" if close else "`lm-eval ls tasks` lists them."
                raise UserError(f"{name} is not a task of the harness or of {option}. {hint}")
        self._manager = manager
        # The harness prints some of its progress, and standard output is for the results.
        with quiet_datasets(), redirect_stdout(sys.stderr):
            self._tasks = [task for name in dict.fromkeys(names) for task in _load(manager, name)]

    def run(
        self,
        lm: HarnessLM,
        limit: int | None = None,
        num_fewshot: int | None = None,
        standard_errors: bool = True,
    ) -> dict[str, Any]:
        """The harness's own record, with `results` by task and `samples` by task and item."""
        with quiet_datasets(), redirect_stdout(sys.stderr):
            record = simple_evaluate(
                lm,
                tasks=self._tasks,
                task_manager=self._manager,
                limit=limit,
                num_fewshot=num_fewshot,
                bootstrap_iters=RESAMPLES * standard_errors,
            )
        assert record is not None
        if lm.truncated:
            console.print(
                f"warning: {lm.truncated:,} requests lost the start of their context to fit "
                f"{lm.max_length:,} tokens. {lm.option} changes that."
            )
        return dict(record)


def _load(manager: TaskManager, name: str) -> list[Any]:
    """A task, a group, or the tasks that have a tag, with their data."""
    try:
        loaded = manager.load([name])
    except Exception as error:  # a task runs code of its own, and reads files or the hub
        raise UserError(f"The task {name} cannot be loaded: {summary(error)}") from error
    if any(getattr(task, "UNSAFE_CODE", False) for task in loaded["tasks"].values()):
        raise UserError(f"The task {name} would run code that the model writes, which hydralm never does.")
    return [loaded["groups"][name]] if name in loaded["groups"] else list(loaded["tasks"].values())


def scores_of(record: dict[str, Any]) -> list[dict[str, Any]]:
    """One entry for each task and metric."""
    scores = []
    for task, results in record["results"].items():
        for key, value in results.items():
            metric, comma, answer_filter = key.partition(",")
            if comma and not metric.endswith("_stderr"):
                error = results.get(f"{metric}_stderr,{answer_filter}")
                scores.append(
                    {
                        "task": task,
                        "metric": metric if answer_filter == "none" else key,
                        "value": float(value),
                        "stderr": None if isinstance(error, str | None) else float(error),
                        "items": record["n-samples"].get(task, {}).get("effective"),
                        "shots": record["n-shot"].get(task),
                    }
                )
    return scores


def describe(scores: list[dict[str, Any]]) -> str:
    forms = {
        "task": "{}",
        "metric": "{}",
        "value": "{:,.4f}",
        "stderr": "{:,.4f}",
        "items": "{:,}",
        "shots": "{}",
    }
    rows = [list(forms)]
    rows += [["-" if s[key] is None else form.format(s[key]) for key, form in forms.items()] for s in scores]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    line = "  ".join(f"{{:{align}{width}}}" for align, width in zip("<<>>>>", widths, strict=True))
    return "".join(line.format(*row) + "\n" for row in rows)


def write_samples(record: dict[str, Any], path: Path) -> None:
    samples = ({"task": task, **sample} for task, each in record["samples"].items() for sample in each)
    write_atomically(path, "".join(json.dumps(s, default=handle_non_serializable) + "\n" for s in samples))
