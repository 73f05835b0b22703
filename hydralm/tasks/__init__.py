"""Synthetic tasks that stand in for a corpus, each built to need one ability of a mixer."""

from typing import TYPE_CHECKING

from hydralm.common.lazy import import_on_use
from hydralm.tasks.config import TaskConfig

__all__ = ["HeldOutSamples", "Task", "TaskConfig", "TaskSamples"]

if TYPE_CHECKING:
    from hydralm.tasks.task import HeldOutSamples, Task, TaskSamples

__getattr__ = import_on_use(__name__, dict.fromkeys(("HeldOutSamples", "Task", "TaskSamples"), "task"))
