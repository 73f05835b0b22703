"""Terminal output: a live bar on a terminal, and plain lines when piped."""

import re
import textwrap
import time
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Protocol

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.text import Text

__all__ = ["console", "output", "printable", "track"]

# These do not print either, but emoji and some scripts are written with them.
JOINERS = "\N{ZERO WIDTH JOINER}\N{ZERO WIDTH NON-JOINER}"


def printable(text: str, keep: str = "\n\t") -> str:
    """With control characters spelt out, as in \\x1b. A terminal would obey them, and XML forbids them."""
    kept = JOINERS + keep
    return "".join(
        char
        if char.isprintable() or char in kept or unicodedata.category(char) == "Zs"
        else ascii(char)[1:-1]
        for char in text
    )


def wrapped(line: str, width: int) -> str:
    """Broken only at spaces, and under the text of a row such as "data    text". A long path stays whole."""
    if len(line) <= width:
        return line
    label = re.match(r" *(?:\S+(?: \S+)* {2,})?", line)
    indent = label.end() if label and label.end() <= width // 2 else 0
    return textwrap.fill(
        line, width, subsequent_indent=" " * indent, break_long_words=False, break_on_hyphens=False
    )


class _Console(Console):
    """Names and paths come from users and from stored files, so every string is made printable."""

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)

    def print(self, *objects: Any, **options: Any) -> None:
        """A terminal would break a long line at any character. A file or a pipe gets it whole."""
        if self.is_terminal:
            objects = tuple(self._wrapped(each) if isinstance(each, str) else each for each in objects)
        super().print(*objects, **options)

    def _wrapped(self, text: str) -> str:
        return "\n".join(wrapped(line, self.width) for line in printable(text).split("\n"))


# Markup is off because paths and config values may hold square brackets.
console = _Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
# For a command's result, which goes to standard output.
output = _Console(markup=False, highlight=False, emoji=False, soft_wrap=True)

SECONDS_BETWEEN_LINES = 10.0


class Advance(Protocol):
    def __call__(self, amount: float = 1, status: str = "") -> None: ...


@contextmanager
def track(description: str, total: float | None, done: int = 0) -> Iterator[Advance]:
    """Show the progress of a long job. `total` is None when its size is unknown."""
    if not console.is_terminal:
        yield _PlainLines(description, total, done)
        return
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        TaskProgressColumn(),
        TextColumn("{task.fields[status]}", markup=False),
        TimeRemainingColumn(),
    )
    with Progress(*columns, console=console, refresh_per_second=4) as progress:
        task = progress.add_task(printable(description), total=total, completed=done, status="")
        yield lambda amount=1, status="": progress.update(task, advance=amount, status=printable(status))


class _PlainLines:
    def __init__(self, description: str, total: float | None, done: float) -> None:
        self.description = description
        self.total = total
        self.done = done
        self.done_at_last_line: float | None = None
        self.last_line = time.monotonic()

    def __call__(self, amount: float = 1, status: str = "") -> None:
        self.done += amount
        now = time.monotonic()
        finished = self.total is not None and self.done - amount < self.total <= self.done
        first = self.done_at_last_line is None
        if now - self.last_line < SECONDS_BETWEEN_LINES and not (status and (first or finished)):
            return
        parts = [self.description, f"{self.done / self.total:4.0%}" if self.total else f"{self.done:,.0f}"]
        if status:
            parts.append(status)
        # The first line has no estimate, since its time includes any compilation.
        if (
            self.total
            and self.done_at_last_line is not None
            and self.done_at_last_line < self.done < self.total
        ):
            pace = (now - self.last_line) / (self.done - self.done_at_last_line)
            parts.append(f"{timedelta(seconds=round(pace * (self.total - self.done)))} left")
        console.print("  ".join(parts))
        self.last_line, self.done_at_last_line = now, self.done
