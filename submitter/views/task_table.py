"""A row per task, as CSV."""

from __future__ import annotations

import csv
from typing import TextIO

from ..store.status import Status, TaskStatus
from .timeline import Timeline


def _cell(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    is_formula = isinstance(value, str) and (
        value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r"))
    )
    return f"'{value}" if is_formula else value


def write_csv(status: Status, timeline: Timeline, file: TextIO) -> None:
    # Quotes keep a semicolon from starting a cell where that is the separator.
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow([*TaskStatus._fields, "elapsed_s", "queued_s"])
    for position, node in enumerate(status.nodes.values()):
        queued = timeline.queued_s(position)
        for task in node.tasks:
            elapsed = round(task.ended - task.started, 3) if task.started and task.ended else None
            writer.writerow(
                [*map(_cell, task), elapsed, round(queued[task.chunk], 3) if task.chunk in queued else None]
            )
