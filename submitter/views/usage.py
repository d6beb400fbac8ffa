"""Resource usage: by node, with the request that would have been enough, and by task as CSV."""

from __future__ import annotations

import csv
import json
import math
from collections.abc import Iterable, Mapping
from statistics import median
from typing import Any, NamedTuple, TextIO

from ..planning.plan import Plan
from ..planning.role_shares import rank_count
from ..store.status import Status, TaskStatus
from .timeline import Timeline

MEMORY_MARGIN, TIME_MARGIN = 1.25, 1.5
CORE_TOLERANCE = 0.2  # a task that kept 1.1 cores busy fits one slot


class Usage(NamedTuple):
    """What one node's tasks used, beside what the node requested."""

    node: str
    tasks: int  # those that have ended, reused ones included
    median_s: float | None = None
    longest_s: float | None = None
    time_limit_s: int | None = None
    queued_s: float | None = None  # the median
    slots: int | None = None
    cpu_efficiency: float | None = None
    peak_mb: float | None = None
    memory_mb: int | None = None
    fits: dict[str, Any] | None = None  # the node's settings that would have been enough


def usage_of(status: Status, timeline: Timeline) -> list[Usage]:
    return [_node_usage(status, timeline, position) for position in range(len(status.plan.nodes))]


def _node_usage(status: Status, timeline: Timeline, position: int) -> Usage:
    planned = status.plan.nodes[position]
    node = status.nodes[planned.name]
    ended = [
        (a, a.ended - a.started)
        for a in node.latest_attempts.values()
        if a.started and a.ended and a.reason != "skipped"
    ]
    if not ended:
        return Usage(planned.name, 0, time_limit_s=planned.resources.time_s, memory_mb=planned.resources.memory_mb)
    queued, seconds = timeline.queued_s(position).values(), [elapsed for _, elapsed in ended]
    # A runner sees only the processes of its own host.
    is_measured = planned.resources.hosts == 1
    slot_seconds = sum(elapsed * (attempt.slots or 1) for attempt, elapsed in ended)
    peak_mb = max(attempt.peak_mb or 0 for attempt, _ in ended)
    # A failed task may have stopped early, so only successful ones show what is needed.
    succeeded = [(attempt, elapsed) for attempt, elapsed in ended if attempt.succeeded]
    cores = max(((attempt.cpu_s or 0) / max(elapsed, 0.05) for attempt, elapsed in succeeded), default=0)
    can_advise = len(succeeded) + node.counts["skipped"] == node.total and not rank_count(planned)
    return Usage(
        planned.name,
        len(ended),
        median(seconds),
        max(seconds),
        planned.resources.time_s,
        median(queued) if queued else None,
        max(attempt.slots or 1 for attempt, _ in ended),
        sum(attempt.cpu_s or 0 for attempt, _ in ended) / slot_seconds if slot_seconds > 0 and is_measured else None,
        peak_mb if is_measured else None,
        planned.resources.memory_mb,
        _fits(status.plan, cores, peak_mb, max(seconds)) if can_advise else None,
    )


def _fits(plan: Plan, cores: float, peak_mb: float, longest_s: float) -> dict[str, Any]:
    """Return the lowest levels, and the exact resources, that cover this usage with a margin."""
    slots, memory_mb = max(1, math.ceil(cores - CORE_TOLERANCE)), 100 * max(1, math.ceil(peak_mb * MEMORY_MARGIN / 100))
    fits: dict[str, Any] = {}
    for axis, needed in (("cpu", slots), ("ram", memory_mb)):
        levels = plan.levels.get(axis, {})
        if level := next((name for name, amount in levels.items() if amount and amount >= needed), None):
            fits[axis] = level
    minutes = max(1, math.ceil(longest_s * TIME_MARGIN / 60))
    return {**fits, "resources": {"slots": slots, "memory": f"{memory_mb}M", "time": f"{minutes}m"}}


def format_fits(fits: Mapping[str, Any] | None) -> str:
    if not fits:
        return ""
    levels = ", ".join(f"{axis} {fits[axis]}" for axis in ("cpu", "ram") if axis in fits)
    exact = ", ".join(f"{key} {value}" for key, value in fits["resources"].items())
    return f"{levels}; or {exact}" if levels else exact


def _escape_formula(value: object) -> object:
    """Escape text that a spreadsheet would run as a formula."""
    is_formula = isinstance(value, str) and (
        value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r"))
    )
    return f"'{value}" if is_formula else value


def write_rows(rows: Iterable[Iterable[object]], file: TextIO) -> None:
    """Write CSV in which text stays text for a spreadsheet."""
    # Text is quoted, so that a semicolon starts no new cell in spreadsheets that split on semicolons.
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    for row in rows:
        cells = (json.dumps(cell, ensure_ascii=False) if isinstance(cell, (dict, list)) else cell for cell in row)
        writer.writerow(map(_escape_formula, cells))


def task_rows(status: Status, timeline: Timeline) -> Iterable[Iterable[object]]:
    yield [*TaskStatus._fields[:-1], "elapsed_s", "queued_s", "fields"]
    for position, node in enumerate(status.nodes.values()):
        queued = timeline.queued_s(position)
        for task in node.tasks:
            elapsed = round(task.ended - task.started, 3) if task.started and task.ended else None
            queued_s = round(queued[task.chunk], 3) if task.chunk in queued else None
            yield [*task[:-1], elapsed, queued_s, task.fields or None]
