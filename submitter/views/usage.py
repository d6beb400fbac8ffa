"""Resource usage: by node, with the request that would have been enough, by bundle, and by task as CSV."""

from __future__ import annotations

import csv
import json
import math
import time
from collections.abc import Iterable, Mapping
from statistics import median
from typing import Any, NamedTuple, TextIO

from ..planning.bundles import why_alone
from ..planning.plan import Plan
from ..planning.role_shares import rank_count
from ..spec.units import format_time
from ..store.journal import Attempt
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


class BundleUsage(NamedTuple):
    """How much of one bundle's allocation its tasks used."""

    job: str
    host: str
    slots: int
    elapsed_s: float
    attempts: int
    used: float  # the share of its slot time that tasks held


def bundle_usage(status: Status) -> list[BundleUsage]:
    if not status.plan.bundles:
        return []
    by_job: dict[str | None, list[Attempt]] = {}
    for node in status.nodes.values():
        for attempt in (attempt for chunk in node.own_attempts for attempt in node.attempts(chunk) if attempt.started):
            by_job.setdefault(attempt.job, []).append(attempt)
    usages = []
    for job, host, slots, started, ended in status.allocations():
        attempts = by_job.get(job, [])
        is_running = not status.is_final and any(not attempt.reason and not attempt.ended for attempt in attempts)
        # A bundle that was killed has recorded no end.
        last = max([started, *(attempt.ended or attempt.started or 0 for attempt in attempts)])
        end = ended or (time.time() if is_running else last)
        held_s = sum(((attempt.ended or end) - (attempt.started or end)) * (attempt.slots or 1) for attempt in attempts)
        used = min(1.0, held_s / (slots * (end - started))) if end > started else 0.0
        usages.append(BundleUsage(job, host, slots, end - started, len(attempts), used))
    return usages


def bundle_advice(status: Status, timeline: Timeline) -> str | None:
    """Suggest bundles to a cluster run that has spent most of its time in the queue, step after step."""
    plan, path = status.plan, timeline.critical_path
    steps = [step for step in path if not why_alone(plan.nodes[plan.positions[step.node]])]
    on_cluster = any(status.nodes[step.node].task(step.chunk).job for step in path[:1])
    tasks = sum(len(node.own_attempts) for node in status.nodes.values())
    queued_s = sum(step.start - step.ready for step in steps)
    if plan.bundles or not on_cluster or tasks < 2 or queued_s <= timeline.length / 2:
        return None
    return (
        f"The run spent {format_time(queued_s)} of its {format_time(timeline.length)} waiting in the queue. "
        "With `--bundle`, many tasks share one job and one wait."
    )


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
