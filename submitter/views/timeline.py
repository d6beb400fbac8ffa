"""When and where tasks ran, how long they queued, and the chain that decided the run's length.

Hosts' clocks are put side by side here, for display only.
"""

from __future__ import annotations

import time
from functools import cached_property
from typing import NamedTuple

from ..store.retries import FREE_REASONS
from ..store.status import Status
from .lanes import HostLanes, Row, host_lanes

TaskKey = tuple[int, int]


class Step(NamedTuple):
    """A task on the critical path. Times are from the run's start."""

    node: str
    chunk: int
    ready: float
    start: float
    end: float


class Timeline:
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
        self._gates: list[tuple[float, TaskKey] | None] = []
        """By node: the last task to end of those that it needs as a whole."""
        self._lasts: list[tuple[float, TaskKey] | None] = []
        for position, planned in enumerate(status.plan.nodes):
            whole = (*planned.needs, *(() if self._nodes[position].total else planned.needs_each))
            self._gates.append(max(filter(None, (self._lasts[other] for other in whole)), default=None))
            ends = ((span[1], (position, chunk)) for chunk, span in self._spans[position].items())
            self._lasts.append(max(ends, default=self._gates[position]))
        self._last = max(filter(None, self._lasts), default=None)
        self.length = max(0.001, self._last[0] - self.origin) if self._last else 0.0

    def _released_by(self, position: int, chunk: int) -> tuple[float, TaskKey] | None:
        last = self._gates[position]
        for other in self._status.plan.nodes[position].needs_each:
            if (span := self._spans[other].get(chunk)) and (last is None or span[1] > last[0]):
                last = (span[1], (other, chunk))
        return last

    def ready_at(self, position: int, chunk: int) -> float:
        """When its latest attempt could have started."""
        node, before = self._nodes[position], self._released_by(position, chunk)
        ready = before[0] if before else self.origin
        if node.own_attempts[chunk].number > 1:
            ready = max([ready, *(a.ended or a.started or 0 for a in node.attempts(chunk)[:-1])])
        start = self._spans[position][chunk][0]
        # Time spent paused, failed or cancelled is no wait in the queue.
        for release in self._status.releases:
            ready = release if ready < release <= start else ready
        return min(ready, start)

    def queued_s(self, position: int) -> dict[int, float]:
        return {chunk: span[0] - self.ready_at(position, chunk) for chunk, span in self._spans[position].items()}

    @cached_property
    def critical_path(self) -> list[Step]:
        steps, link = [], self._last
        while link:
            position, chunk = link[1]
            times = (self.ready_at(position, chunk), *self._spans[position][chunk])
            steps.append(Step(self._nodes[position].name, chunk, *(moment - self.origin for moment in times)))
            link = self._released_by(position, chunk)
        return steps[::-1]

    @cached_property
    def hosts(self) -> list[HostLanes]:
        by_host: dict[str, list[Row]] = {}
        for node, spans in zip(self._nodes, self._spans, strict=True):
            for chunk, (start, end) in spans.items():
                latest = node.own_attempts[chunk]
                by_host.setdefault(latest.host or "", []).append((start, end, node.states[chunk], node.name, chunk))
                for a in node.attempts(chunk)[:-1] if latest.number > 1 else ():
                    if a.started:
                        word = "cancelled" if a.reason in FREE_REASONS else "failed"
                        by_host.setdefault(a.host or "", []).append(
                            (a.started, a.ended or a.started, word, node.name, chunk)
                        )
        return host_lanes(by_host, self.origin, self.length)

    @property
    def ticks(self) -> list[float]:
        steps = (0.01, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 86400)
        step = next((step for step in steps if self.length / step <= 8), self.length / 8)
        return [index * step for index in range(int(self.length / step) + 1)]
