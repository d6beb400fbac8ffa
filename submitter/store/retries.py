"""Decides whether a failed task is retried, and with how much memory and time. Every engine asks here.

A task is retried until `has_failed_for_good` is true: until then, `readiness.must_run` has it started again.
"""

from __future__ import annotations

from typing import NamedTuple

from ..planning.program import Checkpoint
from .journal import Attempt, Reason
from .node_state import NodeState

UNCOUNTED_REASONS: tuple[Reason | None, ...] = (
    None,
    "interrupted",
    "preempted",
    "skipped",
    "checkpointed",
    "bundle_ended",
)
"""An attempt that ends for one of these does not count against `retries`. None is one that has not ended."""
FINAL_REASONS: tuple[Reason, ...] = ("refused", "cancelled", "changed_input")
"""These get no retry. `cancelled` is a job cancelled in the scheduler; `submit cancel` gives `interrupted`."""
HOST_REASONS: tuple[Reason, ...] = ("exit", "signal", "missing_output", "cannot_start", "lost")
"""A host may be to blame for these. A retry after `timeout` or `out_of_memory` gets more, so it shows nothing."""
MIN_FAILED_TASKS = 3
"""How many tasks must fail on a host before it is suspected."""


class NextAttempt(NamedTuple):
    """What a chunk's next attempt asks for."""

    attempt: int
    memory_mb: int | None
    time_s: int | None


def counted_failures(node: NodeState, chunk: int) -> list[Attempt]:
    """The chunk's attempts that count against its retries. A resume starts the count again."""
    since, attempts = node.resumed_after.get(chunk, 0), node.running_or_failed.get(chunk, {}).values()
    return [attempt for attempt in attempts if attempt.number > since and attempt.reason not in UNCOUNTED_REASONS]


def has_failed_for_good(node: NodeState, chunk: int) -> bool:
    """Whether the chunk has failed and gets no further retry."""
    if chunk in node.results or chunk not in node.running_or_failed:
        return False
    failures = counted_failures(node, chunk)
    if len(failures) > node.retries_of(chunk) or any(a.reason in FINAL_REASONS for a in failures):
        return True
    if not (reasons := node.retry_reasons(chunk)):
        return False
    # Running out twice with the same amount shows that there is no more to be had.
    too_little = [("memory", a.memory_mb) for a in failures if a.reason == "out_of_memory"]
    too_little += [("time", a.time_s) for a in failures if a.reason == "timeout"]
    return len(set(too_little)) < len(too_little) or any(a.reason not in reasons for a in failures)


def has_no_restart_left(node: NodeState, chunk: int) -> bool:
    """Whether a task with `checkpoint` has started again as often as it may. A resume starts the count again."""
    if not node.planned.program.checkpoint:
        return False
    since, attempts = node.resumed_after.get(chunk, 0), node.running_or_failed.get(chunk, {}).values()
    restarts = sum(attempt.number > since and attempt.reason == "checkpointed" for attempt in attempts)
    return restarts >= Checkpoint(*node.planned.program.checkpoint).max_restarts


def next_request(node: NodeState, chunk: int, max_memory_mb: int | None, max_time_s: int | None) -> NextAttempt:
    """Double the memory or time each time that it ran out, up to the limits. A resume keeps the raised amounts."""
    resources = node.planned_for(chunk).resources
    memory_mb, time_s = resources.memory_mb, resources.time_s
    attempts = node.running_or_failed.get(chunk, {})
    for number in sorted(attempts):
        attempt, updates = attempts[number], node.updates_of(chunk)
        # An amount that a user has since raised is tried as it is.
        if attempt.reason == "out_of_memory" and (attempt.memory_mb or 0) >= updates.get("memory_mb", 0):
            memory_mb = _doubled(attempt.memory_mb or memory_mb, max_memory_mb)
        elif attempt.reason == "timeout" and (attempt.time_s or 0) >= updates.get("time_s", 0):
            time_s = _doubled(attempt.time_s or time_s, max_time_s)
    return NextAttempt(max(attempts, default=0) + 1, memory_mb, time_s)


def _doubled(amount: int | None, ceiling: int | None) -> int | None:
    return amount and max(amount, min(2 * amount, ceiling or 2 * amount))
