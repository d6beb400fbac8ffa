"""Tells a host application's `on_change` and `finally` commands how each of its chunks stands."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ..api.run import Run, explainer_of
from ..spec.units import format_memory
from ..store.later_work import LaterWork
from ..store.lease import lease
from ..store.readiness import UNFINISHED_STATES
from ..store.status import Status, TaskStatus
from ..views.explain import describe_failure
from .live_runs import tasks_of


class TaskReport(NamedTuple):
    task: TaskStatus
    explanation: str
    """What `submit explain` says after the task's name."""
    failures: list[str]
    """A sentence for each attempt that has failed."""
    is_stuck: bool
    """Whether the scheduler will never start its job as it is."""


class NodeReport(NamedTuple):
    name: str
    data: dict[str, Any]
    tasks: list[TaskReport]
    """Without those that have since been submitted again."""
    is_shared: bool
    """Whether a later run has tasks of this node too."""


def report_lease(work: str) -> str:
    """The file that exists while some process holds `reporting`."""
    return f"{work}/report.lease"


@contextmanager
def reporting(run: Run, work: str) -> Iterator[tuple[Status, list[NodeReport]]]:
    """Yield the run's status and its nodes that have work. Callers take turns, so that none shows an older state."""
    with lease(report_lease(work)):
        explainer = explainer_of(run)
        status, nodes = explainer.status, []
        later_work = LaterWork(status.run_state)
        for known, node in tasks_of(run, status):
            if node.total == 0:
                continue
            position = status.plan.positions[node.name]
            stored = status.run_state.nodes[position]
            tasks = [
                TaskReport(
                    task, explainer.task(position, task.chunk), _failures(status, task), node.is_stuck(task.chunk)
                )
                for task in (_as_journaled(task, status) for task in node.tasks)
                if not later_work.run_with(stored, task.chunk)
            ]
            nodes.append(NodeReport(node.name, known["data"], tasks, bool(later_work.run_with(stored))))
        yield status, nodes


def _as_journaled(task: TaskStatus, status: Status) -> TaskStatus:
    """Count a task as running once its journal says so. The queue's listing can be older, and show it as pending."""
    is_open = task.attempts > 0 and task.reason is None and task.state in UNFINISHED_STATES
    return task._replace(state="running") if is_open and status.is_live else task


def _failures(status: Status, task: TaskStatus) -> list[str]:
    sentences = []
    for attempt in status.nodes[task.node].attempts(task.chunk):
        if attempt.reason:
            host = f" on {attempt.host}" if attempt.host else ""
            cause = describe_failure(attempt.reason, attempt.exit_code, attempt.detail)
            memory = f" with {format_memory(attempt.memory_mb)}" if attempt.memory_mb else ""
            outcome = f"ran out of memory{memory}" if attempt.reason == "out_of_memory" else "failed"
            sentences.append(f"Attempt {attempt.number}{host} {outcome}: {cause.removesuffix('.')}.")
    return sentences
