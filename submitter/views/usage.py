"""Resource usage: by node, with the request that would have been enough, by bundle, and by task as CSV."""

from __future__ import annotations

import csv
import json
import math
import time
from collections.abc import Iterable, Iterator, Mapping
from operator import attrgetter
from statistics import median
from typing import Any, NamedTuple, TextIO

from ..planning.bundles import why_alone
from ..planning.plan import Plan
from ..planning.role_shares import rank_count
from ..spec.units import format_time
from ..store.journal import Attempt
from ..store.status import NodeStatus, Status, TaskStatus
from .timeline import CUT_SHORT_REASONS, Timeline

MEMORY_MARGIN, TIME_MARGIN = 1.25, 1.5
CORE_TOLERANCE = 0.2  # a task that kept 1.1 cores busy fits one slot
_TASK_COLUMNS = TaskStatus._fields[: TaskStatus._fields.index("fields")]


class Usage(NamedTuple):
    """What one node's tasks used. Each limit is the one that applied to the attempt beside it."""

    node: str
    tasks: int  # those that have succeeded or failed, reused ones included
    median_s: float | None = None  # of those that succeeded
    longest_s: float | None = None
    time_limit_s: int | None = None
    queued_s: float | None = None  # the median
    slots: int | None = None  # the most that a task had
    cpu_efficiency: float | None = None
    peak_mb: float | None = None
    memory_mb: int | None = None
    fits: dict[str, Any] | None = None  # the node's settings that would have been enough
    min_slots: int | None = None

    @property
    def slot_range(self) -> str:
        return f"{self.slots}" if self.min_slots == self.slots else f"{self.min_slots}-{self.slots}"


class _Measured(NamedTuple):
    """An attempt that ran to its own end."""

    chunk: int
    attempt: Attempt
    seconds: float


def usage_of(status: Status, timeline: Timeline) -> list[Usage]:
    return [_node_usage(status, timeline, position) for position in range(len(status.plan.nodes))]


def _measured(node: NodeStatus, has_checkpoint: bool) -> Iterator[_Measured]:
    """Yield each task's latest attempt, unless it was cut short or skipped: that shows nothing of what a task needs."""
    for chunk, attempt in node.latest_attempts.items():
        if attempt.started and attempt.ended and attempt.reason not in CUT_SHORT_REASONS:
            measured = _Measured(chunk, attempt, attempt.ended - attempt.started)
            yield _with_checkpointed(measured, node.attempts(chunk)) if has_checkpoint else measured


def _with_checkpointed(last: _Measured, attempts: list[Attempt]) -> _Measured:
    """Add the attempts whose saved work the last one carried on."""
    chunk, whole, seconds = last
    for part in attempts:
        if part.reason == "checkpointed" and part.started and part.ended:
            seconds += part.ended - part.started
            whole = whole._replace(
                time_s=whole.time_s and part.time_s and whole.time_s + part.time_s,
                cpu_s=(whole.cpu_s or 0) + (part.cpu_s or 0),
            )
            if (part.peak_mb or 0) > (whole.peak_mb or 0):
                whole = whole._replace(peak_mb=part.peak_mb, memory_mb=part.memory_mb)
    return _Measured(chunk, whole, seconds)


def _node_usage(status: Status, timeline: Timeline, position: int) -> Usage:
    planned = status.plan.nodes[position]
    node = status.nodes[planned.name]
    waits = timeline.queued_s(position).values()
    queued_s = median(waits) if waits else None
    if not (ended := list(_measured(node, bool(planned.program.checkpoint)))):
        asked = node.requested(0) if node.total else planned.resources
        return Usage(planned.name, 0, time_limit_s=asked.time_s, queued_s=queued_s, memory_mb=asked.memory_mb)
    longest, largest = max(ended, key=attrgetter("seconds")), max(ended, key=lambda one: one.attempt.peak_mb or 0)
    slots = {attempt.slots or 1 for _, attempt, _ in ended}
    slot_seconds = sum(seconds * (attempt.slots or 1) for _, attempt, seconds in ended)
    cpu_s = sum(attempt.cpu_s or 0 for _, attempt, _ in ended)
    # A runner sees only the processes of its own host.
    is_on_one_host = planned.resources.hosts == 1
    # A failed task may have stopped early, so only successful ones show what is needed.
    succeeded = [one for one in ended if one.attempt.reason is None]
    can_advise = succeeded and len(succeeded) + node.counts["skipped"] >= len(node.states) and not rank_count(planned)
    return Usage(
        planned.name,
        len(ended),
        median_s=median(one.seconds for one in succeeded) if succeeded else None,
        longest_s=longest.seconds,
        time_limit_s=longest.attempt.time_s,
        queued_s=queued_s,
        slots=max(slots),
        cpu_efficiency=cpu_s / slot_seconds if slot_seconds > 0 and is_on_one_host else None,
        peak_mb=largest.attempt.peak_mb if is_on_one_host else None,
        # A task that asks for no memory is still told an amount, which is no limit.
        memory_mb=largest.attempt.memory_mb if node.requested(largest.chunk).memory_mb else None,
        fits=_fits(status.plan, succeeded) if can_advise else None,
        min_slots=min(slots),
    )


def _fits(plan: Plan, succeeded: list[_Measured]) -> dict[str, Any]:
    """Return the lowest levels, and the exact resources, that cover these attempts with a margin."""
    cores = max((attempt.cpu_s or 0) / max(seconds, 0.05) for _, attempt, seconds in succeeded)
    peak_mb, longest_s = max(one.attempt.peak_mb or 0 for one in succeeded), max(one.seconds for one in succeeded)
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
    """Yield the headings of the report's CSV, and a row for each task."""
    yield [*_TASK_COLUMNS, "elapsed_s", "queued_s", "fields", "time_limit_s", "earlier_attempts_s"]
    columns = attrgetter(*_TASK_COLUMNS)
    for position, node in enumerate(status.nodes.values()):
        queued = timeline.queued_s(position)
        for task in node.tasks:
            elapsed = round(task.ended - task.started, 3) if task.started and task.ended else None
            queued_s = round(queued[task.chunk], 3) if task.chunk in queued else None
            *earlier, latest = node.attempts(task.chunk) or [Attempt(0)]
            earlier_s = round(sum(one.ended - one.started for one in earlier if one.started and one.ended), 3)
            yield [*columns(task), elapsed, queued_s, task.fields or None, latest.time_s, earlier_s or None]
