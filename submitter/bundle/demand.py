"""Works out which tasks are left for a run's bundles, and how many bundles of what size they need.

This asks no scheduler. `advance` uses it to choose jobs, and a bundle to know when to call `advance`.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from statistics import fmean
from typing import NamedTuple

from ..planning.plan import PlannedNode
from ..store.ledger import Job
from ..store.node_state import NodeState
from ..store.readiness import Readiness, Task, must_run
from ..store.retries import next_request
from ..store.run_state import RunState

UNKNOWN_TIME_S = 60.0
"""How long a task is taken to be, until one of its node's has finished."""
UNKNOWN_MEMORY_MB = 500
"""What is set aside for a task that asks for no memory, beside tasks that do."""
MIN_BACKLOG_S = 20.0
"""Less waiting work than this is done before a further bundle would have started."""
MIN_FURTHER_SHARE = 0.25
"""A further bundle has at least this share of the largest size, or is as large as the others together."""
MAX_FRUITLESS_BUNDLES = 3
"""When this many in a row have failed without starting a task, the tasks become jobs of their own."""


class Amounts(NamedTuple):
    min_slots: float = 0
    max_slots: float = 0
    memory_mb: float = 0
    gpus: float = 0

    def times(self, factor: float) -> Amounts:
        return Amounts(*(amount * factor for amount in self))

    def plus(self, other: Amounts) -> Amounts:
        return Amounts(*(one + two for one, two in zip(self, other, strict=True)))


class BundleSize(NamedTuple):
    slots: int
    memory_mb: int | None
    gpus: int


class _Tasks(NamedTuple):
    """Tasks of one node that have not started, and ask for the same."""

    planned: PlannedNode
    memory_mb: int | None
    number: int
    ready: int
    starts_in_s: float
    time_s: float | None

    @property
    def each(self) -> Amounts:
        return Amounts(
            *self.planned.resources.slots, self.memory_mb or UNKNOWN_MEMORY_MB, self.planned.resources.gpus[0]
        )

    @property
    def at_once(self) -> int:
        return min(self.number, self.planned.max_parallel or self.number)


def kind_of(state: RunState, position: int, chunk: int) -> int | None:
    """The kind of bundle that makes a task's next attempt, or None if that is a job of its own.

    Once this is None it stays so, which keeps a bundle and a job from having the same task.
    """
    node, plan = state.nodes[position], state.plan
    if chunk in node.unbundled:
        return None
    request = next_request(node, chunk, plan.ceiling_memory_mb, plan.ceiling_time_s)
    return plan.bundle_for(node.planned_for(chunk), request.memory_mb, request.time_s)


def by_kind(state: RunState, position: int, chunks: Iterable[int]) -> dict[int | None, list[int]]:
    """Divide a node's chunks by `kind_of`."""
    node, kinds = state.nodes[position], dict[int | None, list[int]]()
    usual: dict[int, int | None] = {}
    for chunk in chunks:
        if chunk in node.running_or_failed or chunk in node.unbundled:
            kind = kind_of(state, position, chunk)
        elif (variant := id(node.planned_for(chunk))) in usual:
            kind = usual[variant]
        else:
            kind = usual[variant] = kind_of(state, position, chunk)
        kinds.setdefault(kind, []).append(chunk)
    return kinds


def is_between_attempts(node: NodeState, chunk: int) -> bool:
    """Whether all of the task's attempts so far are known to be over, and why."""
    attempts = node.running_or_failed.get(chunk)
    return not attempts or all(node.has_concluded(chunk, number) for number in range(1, max(attempts) + 1))


def is_of_unknown_length(node: NodeState) -> bool:
    return not (node.results or node.planned.resources.time_s)


def measured_times_s(node: NodeState) -> list[float]:
    return [(attempt.ended or 0) - (attempt.started or 0) for attempt in node.results.values()]


class Demand:
    """The work that a run has left, by kind of bundle. `started` are tasks whose start the state does not show."""

    def __init__(self, readiness: Readiness, started: Collection[Task] = ()) -> None:
        self._started = started
        self._readiness, self.state = readiness, readiness.state
        self.left: list[dict[int | None, list[int]]] = []
        """By node and `kind_of`: the chunks that need an attempt, or are in one, and are not blocked."""
        for position, node in enumerate(self.state.nodes):
            blocked = readiness.failures[position].blocked
            chunks = (chunk for chunk in range(node.total) if must_run(node, chunk) and chunk not in blocked)
            self.left.append(by_kind(self.state, position, chunks))

    @cached_property
    def _work(self) -> list[list[_Tasks]]:
        return [list(self._within_reach(kind)) for kind in range(len(self.state.plan.bundles))]

    def _within_reach(self, kind: int) -> Iterator[_Tasks]:
        """Yield the tasks that bundles of this kind could start within their time, with no other job's help."""
        plan, ends_in_s = self.state.plan, list[float]()
        for position, node in enumerate(self.state.nodes):
            planned, left = node.planned, self.left[position]
            starts_in_s = max((ends_in_s[other] for other in (*planned.needs, *planned.needs_each)), default=0)
            is_unknown = node.chunks is None and not self._readiness.failures[position].cannot_complete
            time_s = fmean(measured_times_s(node)) if left and node.results else planned.resources.time_s
            # A task of unknown length must not put its dependents out of reach.
            ends_in_s.append(starts_in_s + (time_s or 1) if left or is_unknown else starts_in_s)
            if left.keys() - {kind} or (is_unknown and plan.bundle_for(planned) != kind):
                ends_in_s[-1] = math.inf
            is_in_reach = starts_in_s < plan.bundles[kind].time_s
            if is_unknown and is_in_reach and plan.bundle_for(planned) == kind:
                number = plan.bundles[kind].resources.slots[1]
                yield _Tasks(planned, planned.resources.memory_mb, number, 0, starts_in_s, time_s)
            for variant, memory_mb, chunks in self._alike(position, left.get(kind, ())):
                if (ready := len(list(self._readiness.ready(position, chunks)))) or is_in_reach:
                    number = len(chunks) if is_in_reach else ready
                    yield _Tasks(variant, memory_mb, number, ready, 0 if ready else starts_in_s, time_s)

    def _alike(self, position: int, chunks: Iterable[int]) -> Iterator[tuple[PlannedNode, int | None, list[int]]]:
        """Group the chunks that are not running by what they ask for."""
        node, groups = self.state.nodes[position], dict[tuple[int, int | None], list[int]]()
        for chunk in (chunk for chunk in chunks if (position, chunk) not in self._started):
            memory_mb = (planned := node.planned_for(chunk)).resources.memory_mb
            if chunk in node.running_or_failed:
                if not is_between_attempts(node, chunk):
                    continue
                memory_mb = next_request(node, chunk, self.state.plan.ceiling_memory_mb, None).memory_mb
            groups.setdefault((id(planned), memory_mb), []).append(chunk)
        for (_, memory_mb), members in groups.items():
            yield node.planned_for(members[0]), memory_mb, members

    def has_work(self, kind: int) -> bool:
        """Whether a bundle of this kind that started now might find something to do."""
        return bool(self._work[kind])

    def work_slot_seconds(self, kind: int) -> float:
        return sum(tasks.number * tasks.each.max_slots * (tasks.time_s or UNKNOWN_TIME_S) for tasks in self._work[kind])

    def peak(self, kind: int) -> Amounts:
        """The most that is in use at once, if every task within reach starts as soon as it can."""
        changes = []
        for tasks in self._work[kind]:
            amounts, ends_in_s = tasks.each.times(tasks.at_once), tasks.starts_in_s + (tasks.time_s or 1)
            changes += [(tasks.starts_in_s, amounts), (ends_in_s, amounts.times(-1))]
        in_use = accumulate((amounts for _, amounts in sorted(changes)), Amounts.plus, initial=Amounts())
        return Amounts(*map(max, zip(*in_use, strict=True)))

    def new_bundles(self, kind: int, live: Sequence[Job]) -> list[BundleSize]:
        """Choose the bundles to submit, besides these of the same kind."""
        state, backlog, backlog_s = self.state, Amounts(), 0.0
        for tasks in self._work[kind]:
            ready = min(tasks.ready, self._room_under_max_parallel(tasks.planned))
            backlog = backlog.plus(tasks.each.times(ready))
            backlog_s += tasks.ready * self._bundles_filled(kind, tasks.each) * (tasks.time_s or UNKNOWN_TIME_S)
        is_failing = bool(live) and state.fruitless_bundles.get(kind, 0) >= MAX_FRUITLESS_BUNDLES
        if not backlog.min_slots or state.paused or is_failing:
            return []
        useful = [job for job in live if not job.is_retiring and not job.fenced]
        capacity = sum(self._bundles_filled_by(kind, job) for job in useful)
        # A bundle that has started has taken all that it has room for.
        pending = sum(self._bundles_filled_by(kind, job) for job in useful if not state.element_journals(job.number, 0))
        waiting, sizes = self._bundles_filled(kind, backlog) - pending, list[BundleSize]()
        while len(live) + len(sizes) < state.plan.bundles[kind].max_jobs:
            if capacity and (waiting < min(MIN_FURTHER_SHARE, capacity) or backlog_s < capacity * MIN_BACKLOG_S):
                break
            wanted = backlog.times(waiting / self._bundles_filled(kind, backlog)) if capacity else self.peak(kind)
            sizes.append(self._size(kind, wanted))
            added = min(1, self._bundles_filled(kind, wanted))
            capacity, waiting = capacity + added, waiting - added
        return sizes

    def _room_under_max_parallel(self, planned: PlannedNode) -> float:
        if not planned.max_parallel:
            return math.inf
        node = self.state.nodes[position := self.state.plan.positions[planned.name]]
        running = {c for c in node.running_or_failed if c not in node.results and not is_between_attempts(node, c)}
        return max(0, planned.max_parallel - len(running.union(c for p, c in self._started if p == position)))

    def _bundles_filled(self, kind: int, amounts: Amounts) -> float:
        """How many bundles of the largest size these amounts fill."""
        limits = self.state.plan.bundles[kind]
        return max(
            amounts.min_slots / limits.resources.slots[1],
            amounts.memory_mb / (limits.task_memory_mb or math.inf),
            amounts.gpus / (limits.resources.gpus[1] or 1),
        )

    def _bundles_filled_by(self, kind: int, job: Job) -> float:
        memory_mb = (job.memory_mb or 0) - self.state.plan.bundles[kind].own_memory_mb
        return min(1, self._bundles_filled(kind, Amounts(job.slots, job.slots, memory_mb, job.gpus)))

    def _size(self, kind: int, wanted: Amounts) -> BundleSize:
        """Cut amounts down to one bundle, in which every task within reach still fits."""
        limits, work = self.state.plan.bundles[kind], self._work[kind]
        wanted = wanted.times(1 / max(1, self._bundles_filled(kind, wanted)))
        slots = max(round(wanted.max_slots), *(tasks.each.min_slots for tasks in work))
        gpus = max(round(wanted.gpus), *(tasks.each.gpus for tasks in work))
        memory_mb = None
        if any(tasks.memory_mb for tasks in work):
            # There is room for one retry with twice the memory.
            largest_mb = max(tasks.each.memory_mb * (2 if tasks.planned.retries else 1) for tasks in work)
            task_memory_mb = min(max(wanted.memory_mb, largest_mb), limits.task_memory_mb or math.inf)
            memory_mb = round(task_memory_mb) + limits.own_memory_mb
        return BundleSize(int(min(slots, limits.resources.slots[1])), memory_mb, int(gpus))

    def own_job_chunks(self, position: int) -> list[int]:
        """The chunks that are to be jobs of their own. Under `max_parallel`, they wait for those in bundles."""
        left = self.left[position]
        return [] if len(left) > 1 and self.state.plan.nodes[position].max_parallel else left.get(None, [])

    def may_need_jobs(self, kind: int, live: Sequence[Job]) -> bool:
        """Whether further jobs may be needed before any of these bundles has ended."""
        if any(left.keys() - {kind} for left in self.left) or any(node.chunks is None for node in self.state.nodes):
            return True
        capacity = sum(self._bundles_filled_by(kind, job) for job in live if not job.is_retiring)
        return (
            len(live) < self.state.plan.bundles[kind].max_jobs
            and self._bundles_filled(kind, self.peak(kind)) > capacity
        )

    def needs_jobs(self) -> bool:
        """Whether `advance` would submit something or confirm a skip, as far as the run's folder shows."""
        state, live = self.state, self.state.open_bundles()
        if any(node.unconfirmed_skips for node in state.nodes):
            return True
        if any(self.new_bundles(k, [job for job in live if job.bundle == k]) for k in range(len(state.plan.bundles))):
            return True
        queued = {(job.node, c) for job in state.work_jobs() for i in state.open_elements(job) for c in job.elements[i]}
        return not state.paused and any(
            (position, chunk) not in queued
            and (position, chunk) not in self._started
            and is_between_attempts(state.nodes[position], chunk)
            for position in range(len(state.nodes))
            for chunk in self._readiness.ready(position, self.own_job_chunks(position))
        )
