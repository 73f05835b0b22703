"""Synthetic tasks that stand in for a corpus, each built to need one ability of a mixer."""

from hydralm.tasks.config import TaskConfig
from hydralm.tasks.task import HeldOutSamples, Task, TaskSamples

__all__ = ["HeldOutSamples", "Task", "TaskConfig", "TaskSamples"]
