"""When and where tasks ran, how long they queued, and the critical path.

Times from different hosts' clocks are compared here, but only for display.
"""

from __future__ import annotations

import heapq
import math
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, groupby
from operator import itemgetter
from typing import NamedTuple

from ..store.journal import Attempt
from ..store.readiness import Task
from ..store.retries import UNCOUNTED_REASONS
from ..store.status import NodeStatus, Status

MAX_BARS, MAX_LANES_PER_HOST, MAX_HOSTS = 1500, 16, 60
CUT_SHORT_REASONS = frozenset({*UNCOUNTED_REASONS, "cancelled"}) - {None}
"""An attempt that ends for one of these has neither succeeded nor failed."""
Row = tuple[float, float, str, str, int]  # the first five fields of a Bar, as a tuple because a run can have millions


@dataclass(slots=True)
class Bar:
    """One attempt on the timeline, or several neighbouring ones merged."""

    start: float
    end: float
    state: str
    node: str
    chunk: int
    tasks: int = 1


class HostLanes(NamedTuple):
    name: str
    lanes: list[list[Bar]]


class Step(NamedTuple):
    """An attempt on the critical path. Times are from the run's start."""

    node: str
    chunk: int
    ready: float
    start: float
    end: float
    item: str | None = None
    attempt: int = 1
    state: str = "succeeded"


class PathTimes(NamedTuple):
    """How the critical path spent the run's time, in seconds."""

    ran: float
    lost: float  # in attempts that failed or were cut short
    queued: float
    held: float  # while the run was paused or had ended, or a task waited for someone to retry or skip it


class _Span(NamedTuple):
    """When an attempt ran."""

    start: float
    end: float
    attempt: Attempt


class Timeline:
    """The times of the tasks that this run ran itself. Reused tasks are left out."""

    def __init__(self, status: Status) -> None:
        self._status, self._nodes, self._now = status, list(status.nodes.values()), time.time()
        self._spans = [self._spans_of(node) for node in self._nodes]
        """By node and chunk: the attempts that have started, in order."""
        self.origin = min([status.created, *(own[0].start for spans in self._spans for own in spans.values())])
        self._controlled_at = [node.controlled_at for node in status.run_state.nodes]
        self._last_control = [max(map(max, times.values()), default=0.0) for times in self._controlled_at]
        self._has_controls = any(self._controlled_at)
        self._last_needed: list[tuple[float, Task] | None] = []
        """By node: the end time and key of the last task to end among the nodes that it needs as a whole."""
        self._last_by_node: list[tuple[float, Task] | None] = []
        for position, node in enumerate(self._nodes):
            whole = node.dependencies.on_nodes
            self._last_needed.append(max(filter(None, (self._last_by_node[other] for other in whole)), default=None))
            ends = ((own[-1].end, (position, chunk)) for chunk, own in self._spans[position].items())
            self._last_by_node.append(max(ends, default=self._last_needed[position]))
        self._last = max(filter(None, self._last_by_node), default=None)
        self.length = max(0.001, self._last[0] - self.origin) if self._last else 0.0

    def _spans_of(self, node: NodeStatus) -> dict[int, list[_Span]]:
        found = {}
        for chunk, latest in node.own_attempts.items():
            if latest.number == 1 and latest.started and latest.ended:
                found[chunk] = [_Span(latest.started, latest.ended, latest)]
                continue
            # An attempt whose runner was killed has recorded no end. It is taken to have lasted until the next.
            spans: list[_Span] = []
            until = self._now if node.states[chunk] == "running" else None
            for attempt in reversed(node.attempts(chunk)):
                if attempt.started:
                    spans.append(_Span(attempt.started, attempt.ended or until or attempt.started, attempt))
                    until = attempt.started
            if spans:
                found[chunk] = spans[::-1]
        return found

    def _released_by(self, position: int, chunk: int) -> tuple[float, Task] | None:
        last = self._last_needed[position]
        for dependency in self._nodes[position].dependencies.on_chunks:
            for other in dependency.prerequisites(chunk):
                if (own := self._spans[dependency.node].get(other)) and (last is None or own[-1].end > last[0]):
                    last = (own[-1].end, (dependency.node, other))
        return last

    def _awaited(self, position: int, chunk: int, index: int) -> tuple[float, Task, int] | None:
        """Find what ended last before one of a task's spans: its previous attempt, or a prerequisite's last."""
        before, own = self._released_by(position, chunk), self._spans[position][chunk]
        if index and not (before and own[index - 1].end < before[0] <= own[index].start):
            return own[index - 1].end, (position, chunk), index - 1
        return before and self._with_last_span(*before)

    def _with_last_span(self, end: float, task: Task) -> tuple[float, Task, int]:
        return end, task, len(self._spans[task[0]][task[1]]) - 1

    def _ready_at(self, position: int, chunk: int, index: int) -> float:
        """Return when one of a task's spans could have started."""
        before, start = self._awaited(position, chunk, index), self._spans[position][chunk][index].start
        ready = before[0] if before else self.origin
        # Waiting for a person to resume the run, or to retry or skip a task, is no time in the queue.
        for release in chain(self._status.releases, self._controls(position, chunk) if self._has_controls else ()):
            ready = release if ready < release <= start else ready
        return min(ready, start)

    def _controls(self, position: int, chunk: int) -> Iterator[float]:
        """Yield the times at which people retried or skipped this task, or one that it waits for."""
        needs = self._nodes[position].dependencies
        yield from self._controlled_at[position].get(chunk, ())
        yield from (self._last_control[other] for other in needs.on_nodes)
        for link in needs.on_chunks:
            for other in link.prerequisites(chunk):
                yield from self._controlled_at[link.node].get(other, ())

    def queued_s(self, position: int) -> dict[int, float]:
        """By chunk: how long its latest attempt waited. That is not known if the one before has recorded no end."""
        return {
            chunk: own[-1].start - self._ready_at(position, chunk, len(own) - 1)
            for chunk, own in self._spans[position].items()
            if len(own) == 1 or own[-2].attempt.ended
        }

    @cached_property
    def critical_path(self) -> list[Step]:
        """Start at the last attempt to end, and step back each time to what it waited for."""
        # This visits only the path. networkx needs a graph of all tasks first: 0.45 s for 10,000 nodes of 10 chunks.
        steps = []
        link = self._last and self._with_last_span(*self._last)
        while link:
            _, (position, chunk), index = link
            node, span = self._nodes[position], self._spans[position][chunk][index]
            ready, start, end = (moment - self.origin for moment in (self._ready_at(position, chunk, index), *span[:2]))
            state = _state_of(node, chunk, span.attempt)
            steps.append(Step(node.name, chunk, ready, start, end, node.task(chunk).item, span.attempt.number, state))
            link = self._awaited(position, chunk, index)
        return steps[::-1]

    @property
    def path_times(self) -> PathTimes:
        path = self.critical_path
        lost = sum(step.end - step.start for step in path if step.state in ("failed", "cancelled"))
        ran = sum(step.end - step.start for step in path) - lost
        queued = sum(step.start - step.ready for step in path)
        return PathTimes(ran, lost, queued, max(0.0, self.length - ran - lost - queued))

    @property
    def path_tasks(self) -> list[tuple[str, int]]:
        """The names of the tasks on the critical path, each with how many of its attempts are on it."""
        return [(name, len(list(steps))) for name, steps in groupby(self.critical_path, self.name_of)]

    def name_of(self, task: Step | Bar) -> str:
        return self._status.nodes[task.node].name_of(task.chunk)

    @cached_property
    def hosts(self) -> list[HostLanes]:
        by_host: dict[str, list[Row]] = defaultdict(list)
        for node, spans in zip(self._nodes, self._spans, strict=True):
            for chunk, own in spans.items():
                for start, end, attempt in own:
                    by_host[attempt.host or ""].append((start, end, _state_of(node, chunk, attempt), node.name, chunk))
        return _host_lanes(by_host, self.origin, self.length)

    @property
    def ticks(self) -> list[float]:
        steps = (0.01, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 86400)
        step = next((step for step in steps if self.length / step <= 8), self.length / 8)
        return [index * step for index in range(int(self.length / step) + 1)]


def _state_of(node: NodeStatus, chunk: int, attempt: Attempt) -> str:
    """The state in which one attempt is shown. One that saved a checkpoint did its part of the work."""
    if attempt.succeeded or attempt.reason == "checkpointed":
        return "succeeded"
    if attempt.reason is None:
        is_running = node.states[chunk] == "running" and attempt.number == node.latest_attempts[chunk].number
        return "running" if is_running else "cancelled"
    if attempt.reason == "skipped":
        return "skipped"
    return "cancelled" if attempt.reason in CUT_SHORT_REASONS else "failed"


def _host_lanes(by_host: dict[str, list[Row]], origin: float, length: float) -> list[HostLanes]:
    """Pack each host's attempts into a few lanes, merging neighbours if there are more than a screen can show."""
    merge_within = length / 400 if sum(map(len, by_host.values())) > MAX_BARS else -math.inf
    names = sorted(by_host)
    groups = [(name, by_host[name]) for name in names[:MAX_HOSTS]]
    if rest := names[MAX_HOSTS:]:
        groups.append((f"{len(rest)} more hosts", [row for name in rest for row in by_host[name]]))
    return [HostLanes(name, _pack_lanes(rows, origin, merge_within)) for name, rows in groups]


def _pack_lanes(rows: list[Row], origin: float, merge_within: float) -> list[list[Bar]]:
    lanes: list[list[Bar]] = []
    free_at: list[tuple[float, int]] = []
    for start, end, state, node, chunk in sorted(rows, key=itemgetter(0)):
        start, end = start - origin, end - origin
        if free_at and (free_at[0][0] <= start or len(lanes) == MAX_LANES_PER_HOST):
            index = free_at[0][1]
            heapq.heapreplace(free_at, (end, index))
        else:
            heapq.heappush(free_at, (end, index := len(lanes)))
            lanes.append([])
        last = lanes[index][-1] if lanes[index] else None
        if last and start - last.end <= merge_within and (last.state, last.node) == (state, node):
            last.end, last.tasks = max(last.end, end), last.tasks + 1
        else:
            lanes[index].append(Bar(start, end, state, node, chunk))
    return lanes
