"""When and where tasks ran, how long they queued, and the critical path.

Times from different hosts' clocks are compared here, but only for display.
"""

from __future__ import annotations

import heapq
import math
import time
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import NamedTuple

from ..store.readiness import Task
from ..store.retries import UNCOUNTED_REASONS
from ..store.status import Status

MAX_BARS, MAX_LANES_PER_HOST, MAX_HOSTS = 1500, 16, 60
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
    """A task on the critical path. Times are from the run's start."""

    node: str
    chunk: int
    ready: float
    start: float
    end: float
    item: str | None = None


class Timeline:
    """The times of the tasks that this run ran itself. Reused tasks are left out."""

    def __init__(self, status: Status) -> None:
        self._status, self._nodes, self._now = status, list(status.nodes.values()), time.time()
        self._spans = [
            {
                chunk: (a.started, a.ended or (self._now if node.states[chunk] == "running" else a.started))
                for chunk, a in node.own_attempts.items()
                if a.started
            }
            for node in self._nodes
        ]
        starts = [min(spans.values())[0] for spans in self._spans if spans]
        self.origin = min([status.created, *starts])
        self._last_needed: list[tuple[float, Task] | None] = []
        """By node: the end time and key of the last task to end among the nodes that it needs as a whole."""
        self._last_by_node: list[tuple[float, Task] | None] = []
        for position, node in enumerate(self._nodes):
            whole = node.dependencies.on_nodes
            self._last_needed.append(max(filter(None, (self._last_by_node[other] for other in whole)), default=None))
            ends = ((span[1], (position, chunk)) for chunk, span in self._spans[position].items())
            self._last_by_node.append(max(ends, default=self._last_needed[position]))
        self._last = max(filter(None, self._last_by_node), default=None)
        self.length = max(0.001, self._last[0] - self.origin) if self._last else 0.0

    def _released_by(self, position: int, chunk: int) -> tuple[float, Task] | None:
        last = self._last_needed[position]
        for dependency in self._nodes[position].dependencies.on_chunks:
            for other in dependency.prerequisites(chunk):
                if (span := self._spans[dependency.node].get(other)) and (last is None or span[1] > last[0]):
                    last = (span[1], (dependency.node, other))
        return last

    def ready_at(self, position: int, chunk: int) -> float:
        """Return when the task's latest attempt could have started."""
        node, before = self._nodes[position], self._released_by(position, chunk)
        ready = before[0] if before else self.origin
        if node.own_attempts[chunk].number > 1:
            ready = max([ready, *(a.ended or a.started or 0 for a in node.attempts(chunk)[:-1])])
        start = self._spans[position][chunk][0]
        # Time spent paused, failed or cancelled does not count as time in the queue.
        for release in self._status.releases:
            ready = release if ready < release <= start else ready
        return min(ready, start)

    def queued_s(self, position: int) -> dict[int, float]:
        return {chunk: span[0] - self.ready_at(position, chunk) for chunk, span in self._spans[position].items()}

    @cached_property
    def critical_path(self) -> list[Step]:
        """Start at the last task to end, and step back each time to the prerequisite that ended last."""
        # This visits only the path. networkx needs a graph of all tasks first: 0.45 s for 10,000 nodes of 10 chunks.
        steps, link = [], self._last
        while link:
            position, chunk = link[1]
            times = (self.ready_at(position, chunk), *self._spans[position][chunk])
            node, (ready, start, end) = self._nodes[position], (moment - self.origin for moment in times)
            steps.append(Step(node.name, chunk, ready, start, end, node.task(chunk).item))
            link = self._released_by(position, chunk)
        return steps[::-1]

    def name_of(self, task: Step | Bar) -> str:
        return self._status.nodes[task.node].name_of(task.chunk)

    @cached_property
    def hosts(self) -> list[HostLanes]:
        by_host: dict[str, list[Row]] = defaultdict(list)
        for node, spans in zip(self._nodes, self._spans, strict=True):
            for chunk, (start, end) in spans.items():
                latest = node.own_attempts[chunk]
                by_host[latest.host or ""].append((start, end, node.states[chunk], node.name, chunk))
                for a in node.attempts(chunk)[:-1] if latest.number > 1 else ():
                    if a.started:
                        state = "cancelled" if a.reason in UNCOUNTED_REASONS else "failed"
                        by_host[a.host or ""].append((a.started, a.ended or a.started, state, node.name, chunk))
        return _host_lanes(by_host, self.origin, self.length)

    @property
    def ticks(self) -> list[float]:
        steps = (0.01, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 86400)
        step = next((step for step in steps if self.length / step <= 8), self.length / 8)
        return [index * step for index in range(int(self.length / step) + 1)]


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
