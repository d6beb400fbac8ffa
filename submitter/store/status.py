"""A snapshot of a run, for people and programs."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any, Literal, NamedTuple

from ..errors import RunFailed, storage_errors
from .journal import INTERRUPTED, Attempt
from .node_state import NodeState, span_of
from .outlook import NodeOutlook, final_state, look_ahead
from .run_state import RunState

FINAL_STATES = ("succeeded", "failed", "cancelled")
STATE_ORDER = ("succeeded", "running", "queued", "waiting", "paused", "failed", "blocked", "cancelled")
_NO_ATTEMPT = Attempt(0)
_MOST_TELLING_FIRST = ("running", "queued", "paused", "waiting", "failed", "cancelled", "blocked", "succeeded")


class Placement(NamedTuple):
    """Where the scheduler holds a chunk."""

    job: str
    phase: Literal["pending", "held", "running"]
    detail: str | None = None


@dataclass
class Activity:
    """What the engine adds to the run folder's own word."""

    driven: bool
    """Whether anything exists that will carry the run on."""
    placements: dict[int, dict[int, Placement]] | None = None
    """By node and chunk. None where no scheduler is involved."""
    notes: list[str] = field(default_factory=list)


class TaskStatus(NamedTuple):
    node: str
    chunk: int
    state: str
    reused: bool
    attempts: int
    exit_code: int | None
    reason: str | None
    job: str | None
    host: str | None
    slots: int | None
    started: float | None
    ended: float | None
    item: str | None
    detail: str | None
    memory_mb: int | None
    peak_mb: float | None
    cpu_s: float | None


class NodeStatus:
    def __init__(self, run: RunState, position: int, outlooks: list[NodeOutlook], activity: Activity) -> None:
        node = run.nodes[position]
        self._run, self._position = run, position
        self._placements = (activity.placements or {}).get(position, {})
        # Only a run that has succeeded cannot change under this snapshot, so only its attempts can be read later.
        self._is_settled = run.closed == "succeeded"
        if not self._is_settled:
            self.latest_attempts = node.latest_attempts()
        self.name = node.planned.name
        self.error = node.error
        self.total = node.chunks.total if node.chunks else None
        """None until a fan-out is known."""
        self.reused = len(node.reused)
        self.states = _chunk_states(run, position, outlooks[position], activity)
        self.state = self._overall(outlooks[position], "cancelled" if run.cancelled else "waiting")

    @property
    def out(self) -> str:
        return self._run.out(self._position)

    @cached_property
    def counts(self) -> Counter[str]:
        return Counter(self.states)

    @cached_property
    def _node(self) -> NodeState:
        node = self._run.nodes[self._position]
        if self._is_settled and not node.is_done:
            with storage_errors():
                self._run.read_journals()
                # Raises if the run has been removed meanwhile.
                os.stat(self._run.folder.journals)
        return node

    @cached_property
    def latest_attempts(self) -> dict[int, Attempt]:
        return self._node.latest_attempts()

    def _overall(self, outlook: NodeOutlook, idle: str) -> str:
        if self.error:
            return "failed"
        if not self.states:
            return "succeeded" if outlook.complete else "blocked" if outlook.doomed else idle
        return min(set(self.states), key=_MOST_TELLING_FIRST.index)

    def task(self, chunk: int) -> TaskStatus:
        attempt, state = self.latest_attempts.get(chunk) or _NO_ATTEMPT, self.states[chunk]
        placement = self._placements.get(chunk)
        reason, detail = attempt.reason, attempt.detail
        if state == "cancelled" and reason in (None, INTERRUPTED):
            reason, detail = "cancelled", None
        items = self._node.chunks.items if self._node.chunks else None
        return TaskStatus(
            self.name,
            chunk,
            state,
            chunk in self._node.reused,
            attempt.number,
            attempt.exit_code,
            reason,
            placement.job if placement else attempt.job,
            attempt.host,
            attempt.slots,
            attempt.started,
            attempt.ended,
            items[chunk] if items else None,
            detail,
            attempt.memory_mb,
            attempt.peak_mb,
            attempt.cpu_s,
        )

    def attempts(self, chunk: int) -> list[Attempt]:
        return self._node.history(chunk)

    @cached_property
    def tasks(self) -> list[TaskStatus]:
        return [self.task(chunk) for chunk in range(len(self.states))]

    @property
    def progress(self) -> str:
        return f"{self.counts['succeeded']:,}/{'?' if self.total is None else format(self.total, ',')}"

    @cached_property
    def own_attempts(self) -> dict[int, Attempt]:
        """The latest attempts of the chunks that are not reused."""
        return {chunk: attempt for chunk, attempt in self.latest_attempts.items() if chunk not in self._node.reused}

    @cached_property
    def span(self) -> tuple[float, float | None] | None:
        """First start and last end of the work that this run did."""
        span = self._run.spans[self._position] if self._is_settled else span_of(self.own_attempts.values())
        return span and (span[0], None if self.counts["running"] else span[1])

    def to_json(self) -> dict[str, Any]:
        keys = TaskStatus._fields[1:]
        tasks = [dict(zip(keys, self.task(chunk)[1:], strict=True)) for chunk in range(len(self.states))]
        return {"state": self.state, "out": self.out, "error": self.error, "tasks": tasks}


def _chunk_states(run: RunState, position: int, outlook: NodeOutlook, activity: Activity) -> list[str]:
    node = run.nodes[position]
    if outlook.complete:
        return ["succeeded"] * node.total
    idle = "cancelled" if run.cancelled else "paused" if run.paused else "waiting"
    states = [idle] * node.total
    partners = [run.nodes[other].results for other in node.planned.needs_each]
    placements = (activity.placements or {}).get(position, {})
    if idle == "waiting" and outlook.needs_met and activity.driven:
        for chunk in range(node.total) if activity.placements is None else placements:
            if all(chunk in results for results in partners):
                states[chunk] = "queued"
    for chunk, placement in placements.items():
        if placement.phase == "held" and not run.cancelled:
            states[chunk] = "paused"
    for chunk in outlook.blocked:
        states[chunk] = "blocked"
    for chunk in node.tries:
        attempt = node.latest(chunk) or _NO_ATTEMPT
        requeued = chunk in placements and placements[chunk].phase != "running"
        if chunk in outlook.failed:
            states[chunk] = "cancelled" if attempt.reason == "cancelled" else "failed"
        elif attempt.reason is None and activity.driven and not requeued:
            states[chunk] = "running"
    for chunk in node.results:
        states[chunk] = "succeeded"
    return states


class Status:
    def __init__(self, run: RunState, activity: Activity) -> None:
        outlooks = look_ahead(run)
        self.run, self.label, self.engine = run.header.id, run.header.label, run.header.engine
        self.work, self.created = run.folder.work, run.header.created
        self.plan, self.releases = run.plan, list(run.releases)
        self.nodes = {
            planned.name: NodeStatus(run, position, outlooks, activity)
            for position, planned in enumerate(run.plan.nodes)
        }
        self.counts = Counter(chain.from_iterable(node.states for node in self.nodes.values()))
        outcome = final_state(run, outlooks)
        self.has_work_left = outcome is None or self.counts["running"] > 0
        self.state = self._overall(run, outcome, activity.driven)
        self.notes = [*filter(None, [run.note if not self.is_final else None]), *activity.notes]
        if run.final_exit_code:
            self.notes.append(f"The 'finally' command exited with {run.final_exit_code}; see {run.folder.finally_log}")

    def _overall(self, run: RunState, outcome: str | None, driven: bool) -> str:
        if run.closed:
            return run.closed
        if outcome and not driven:
            return "stalled" if run.plan.final_argv else outcome
        if run.paused and not outcome:
            return "paused"
        if not driven:
            return "stalled"
        has_begun = any(node.tries or len(node.results) > len(node.reused) for node in run.nodes)
        return "running" if outcome or has_begun else "queued"

    @property
    def is_final(self) -> bool:
        return self.state in FINAL_STATES

    def failures(self) -> list[TaskStatus]:
        return [
            node.task(chunk)
            for node in self.nodes.values()
            if node.counts["failed"]
            for chunk, state in enumerate(node.states)
            if state == "failed"
        ]

    def check(self) -> Status:
        """Raises RunFailed unless the run has succeeded."""
        if self.state != "succeeded":
            failed = [f"{task.node}[{task.chunk}] ({task.detail or task.reason})" for task in self.failures()[:5]]
            failed += [f"{node.name} ({node.error})" for node in self.nodes.values() if node.error]
            raise RunFailed(f"run {self.run} is {self.state}" + (f": {', '.join(failed)}" if failed else ""))
        return self

    def summary(self) -> dict[str, Any]:
        return {
            "run": self.run,
            "name": self.plan.name,
            "label": self.label,
            "engine": self.engine,
            "state": self.state,
            "work": self.work,
            "created": self.created,
            "notes": self.notes,
            "counts": dict(self.counts),
        }

    def to_json(self) -> dict[str, Any]:
        return {**self.summary(), "nodes": {name: node.to_json() for name, node in self.nodes.items()}}
