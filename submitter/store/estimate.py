"""Estimates how long a run has to go, by playing its remaining tasks at the pace that it has kept so far."""

from __future__ import annotations

import heapq
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

from .readiness import UNFINISHED_STATES
from .run_state import RunState
from .timings import Interval, duration_s, earlier_timings, interval_of, peak

if TYPE_CHECKING:
    from .status import NodeStatus

RECENT_ROUNDS, MIN_RECENT_TASKS = 3, 12
"""A cluster's room changes, so only a node's last few rounds of tasks show how many run at once."""
MIN_PERCENT, TRUSTED_PERCENT = 1, 25
MAX_UNTIMED_SHARE = 0.2
MAX_IDLE_S = 60
MAX_STEPS = 2000
"""With more tasks left than this, the simulation takes several in one step."""


class Estimate(NamedTuple):
    seconds: float | None = None
    untimed: Sequence[str] = ()
    """The nodes with work that `seconds` leaves out, because nothing shows how long it takes."""
    is_mostly_timed: bool = True


def _mean(values: Sequence[float]) -> float:
    return sum(values) / len(values) if values else 0.0


class _Node:
    """What has been measured of a node, and what is left of it."""

    def __init__(self, run: RunState, position: int, status: NodeStatus, now: float) -> None:
        self.status, self.planned, counts = status, run.plan.nodes[position], status.counts
        self.to_start = counts["queued"] + counts["waiting"]
        self.left = self.to_start + counts["running"]
        self.is_unknown = status.total is None and status.state == "waiting"
        self.batch = self.planned.program.batch[0] if self.planned.program.batch else 1
        self.ended = sorted(map(interval_of, status.measured), key=lambda interval: interval.end)
        running = status.running
        starts = (running.attempts[chunks[0]] for chunks in running.processes) if counts["running"] else ()
        self.active = [Interval(min(now, a.started or now), now + 1e-6, a.slots or 1) for a in starts]
        self.recent = [*self._last_rounds(), *self.active]
        self.slots = min((one.slots for one in self.recent), default=self.planned.resources.slots[0])
        self.limit = self.planned.max_parallel or self.left
        self.gap_s = 0.0
        self.task_s: float | None = None
        self.running: list[tuple[float, int, int]] = []
        """For each process: the seconds that it has to go, its chunks and its slots."""
        self.untimed = 0
        self.earlier_at_once = 0
        if self.left:
            self._time_tasks(run, position)

    def _last_rounds(self) -> list[Interval]:
        if len(self.ended) <= MIN_RECENT_TASKS:
            return self.ended
        round_s = self.batch * _mean([end - start for start, end, _ in self.ended])
        since = min(self.ended[-1].end - RECENT_ROUNDS * round_s, self.ended[-MIN_RECENT_TASKS * 2 :][0].end)
        return [interval for interval in self.ended if interval.end >= since]

    def _time_tasks(self, run: RunState, position: int) -> None:
        status, running = self.status, self.status.running
        times_s = status.task_times_s
        earlier = None if self.ended else earlier_timings(run).get(position)
        usual_s = _mean(times_s) if times_s else earlier and earlier.seconds
        sums_s = list(accumulate(reversed(times_s), initial=0.0))
        expected_s = []
        for chunks, interval in zip(running.processes, self.active, strict=True):
            elapsed_s = running.elapsed_s(chunks[0])
            total_s = self._reported_s(chunks, usual_s)
            if total_s is None and usual_s is not None and not running.is_overdue(chunks, times_s or [usual_s] * 3):
                # It will be like the tasks that took longer than it has so far. Past all of them, it gets a bit more.
                longer = len(times_s) - bisect_right(times_s, elapsed_s / len(chunks))
                total_s = len(chunks) * (sums_s[longer] / longer if longer else usual_s)
                total_s = max(total_s, elapsed_s + (elapsed_s - total_s) / 2)
            if total_s is None:
                self.untimed += len(chunks)
            else:
                expected_s.append(total_s / len(chunks))
            self.running.append((max(0.0, (total_s or 0) - elapsed_s), len(chunks), interval.slots))
        # Short tasks end first, so those that still run count too. So do those that `when` has cut short.
        refused = [duration_s(a) for a in status.measured if a.reason == "skipped"] if self.planned.program.when else []
        known_s = [*times_s, *expected_s, *refused]
        self.task_s = _mean(known_s) if times_s or expected_s else usual_s
        self.untimed += self.to_start if self.task_s is None else 0
        self.earlier_at_once = earlier.at_once if earlier and not self.active else 0

    def _reported_s(self, chunks: list[int], usual_s: float | None) -> float | None:
        """How long a process takes in all, going by its percentage."""
        running = self.status.running
        percent, elapsed_s = running.sampled.get(chunks[0], 0), running.elapsed_s(chunks[0])
        # A batch's percentage may be that of its current chunk.
        if percent < MIN_PERCENT or (usual_s is not None and len(chunks) > 1):
            return None
        total_s = (elapsed_s - (running.silent_s(chunks[0]) or 0)) * 100 / percent
        if total_s < elapsed_s:
            # It should have ended by now.
            if elapsed_s > 2 * total_s + MAX_IDLE_S:
                return None
            total_s = elapsed_s * 100 / percent
        trust = 1.0 if usual_s is None else min(1.0, percent / TRUSTED_PERCENT)
        return trust * total_s + (1 - trust) * max(usual_s or 0, elapsed_s)

    def gaps_s(self, since: float, all_starts: Sequence[float]) -> list[float]:
        """How long slots have stood empty between two of its tasks, which is the scheduler's delay."""
        retried = {attempt.started for attempt in self.status.measured if attempt.number > 1}
        retried.update(attempt.started for attempt in self.status.running.attempts.values() if attempt.number > 1)
        own_starts = sorted(interval.start for interval in self.recent)
        events = [(start, True) for start in own_starts] + [(i.end, False) for i in self.recent if i not in self.active]
        freed: list[float] = []
        gaps_s = []
        for moment, is_start in sorted(events):
            if not is_start:
                freed.append(moment)
            elif freed and (end := freed.pop()) >= since:
                # If another node's task has started meanwhile, it may have had the slot.
                was_lent = _between(all_starts, end, moment) > _between(own_starts, end, moment)
                if not was_lent and moment not in retried:
                    gaps_s.append(moment - end)
        return gaps_s


def _between(moments: Sequence[float], first: float, last: float) -> int:
    return bisect_left(moments, last) - bisect_left(moments, first)


def _can_be_timed(run: RunState, position: int, status: NodeStatus) -> bool:
    """A quick test, which spares a graph of thousands of new single tasks the simulation."""
    has_reports = status.state == "running" and status.running.sampled
    return bool(has_reports or "succeeded" in status.states or position in earlier_timings(run))


def estimate(run: RunState, statuses: Sequence[NodeStatus], now: float) -> Estimate:
    """Estimate what is left of a run that is going on, and has no task held."""
    unfinished = {position: status for position, status in enumerate(statuses) if status.state in UNFINISHED_STATES}
    if unfinished and not any(_can_be_timed(run, *entry) for entry in unfinished.items()):
        return Estimate(None, [status.name for status in unfinished.values()])
    nodes = [_Node(run, position, status, now) for position, status in enumerate(statuses)]
    left = sum(node.left for node in nodes)
    untimed = [node.planned.name for node in nodes if node.untimed or node.is_unknown]
    if not left:
        return Estimate(None if untimed or run.plan.final_argv else 0.0, untimed)
    recent = [interval for node in nodes for interval in node.recent]
    handover_s = _measure_delays(run, nodes, sorted(interval.start for interval in recent))
    # If nothing has run for a while, it is the scheduler that decides when the run goes on.
    idle_s = now - max([interval.end for interval in recent] + run.releases[-1:], default=0)
    if not recent or idle_s > MAX_IDLE_S + 3 * max(handover_s, *(node.gap_s for node in nodes)):
        return Estimate()
    seconds = _Simulation(nodes, _measure_room(nodes, recent), handover_s).run()
    is_mostly_timed = sum(node.untimed for node in nodes) <= MAX_UNTIMED_SHARE * left
    return Estimate(round(seconds, 1), untimed, is_mostly_timed and not any(node.is_unknown for node in nodes))


def _measure_delays(run: RunState, nodes: Sequence[_Node], starts: Sequence[float]) -> float:
    """Set each node's `gap_s`, and return the usual delay between a node's last prerequisite and its first task."""
    resumed, handovers_s = max(run.releases, default=0.0), []
    gaps_s: dict[_Node, list[float]] = {}
    for node in (node for node in nodes if node.recent):
        before = [nodes[other] for other in (*node.planned.needs, *node.planned.needs_each)]
        if not any(other.left for other in before):
            ready = max((other.ended[-1].end for other in before if other.ended), default=0.0)
            gaps_s[node] = node.gaps_s(max(resumed, ready), starts) if len(node.recent) > 1 else []
            if resumed < ready and (span := node.status.span) and ready <= span[0]:
                handovers_s.append(span[0] - ready)
    usual_s = _mean([gap_s for of_node in gaps_s.values() for gap_s in of_node])
    for node in nodes:
        node.gap_s = _mean(gaps_s[node]) if gaps_s.get(node) else usual_s
    return sorted(handovers_s)[len(handovers_s) // 2] if handovers_s else 0.0


def _measure_room(nodes: Sequence[_Node], recent: Sequence[Interval]) -> int:
    """Return how many slots the run gets, and set the `limit` of each node that something else holds back."""
    slots = peak(recent, of_slots=True)
    free = slots - sum(interval.slots for node in nodes for interval in node.active)
    for node in nodes:
        is_special = node.planned.resources.gpus[0] or node.planned.resources.licenses
        if node.recent and node.status.counts["queued"] and (is_special or free >= node.slots):
            node.limit = min(node.limit, peak(node.recent))
        elif is_special and node.earlier_at_once:
            node.limit = min(node.limit, node.earlier_at_once)
    # While tasks wait for room, the run has all that it can get.
    if not any(node.status.counts["queued"] for node in nodes):
        slots = max(slots, *(node.earlier_at_once * node.slots for node in nodes))
    return max([slots, *(node.slots for node in nodes if node.to_start)])


class _Simulation:
    """Starts each ready task as soon as there is room, in the order of the local engine. It uses up the nodes."""

    def __init__(self, nodes: Sequence[_Node], slots: int, handover_s: float) -> None:
        self._nodes, self._slots, self._free, self._handover_s = nodes, slots, slots, handover_s
        self._stride = max(1, sum(node.to_start for node in nodes) // MAX_STEPS)
        self._busy = [len(node.running) for node in nodes]
        self._ends: list[tuple[float, int, int, int]] = []
        """A heap of times, each with a node, and the chunks and slots that it is then done with."""
        self._ready: list[tuple[int, int]] = []
        """A heap of the nodes that may have a task to start, by falling priority and then by position."""
        self._listed: set[int] = set()
        self._unmet = [0] * len(nodes)
        self._dependents: list[list[tuple[int, bool]]] = [[] for _ in nodes]
        for position, node in enumerate(nodes):
            for other in node.status.dependencies.on_nodes:
                self._unmet[position] += bool(nodes[other].left or self._unmet[other])
                self._dependents[other].append((position, True))
            for dependency in node.status.dependencies.on_chunks:
                self._dependents[dependency.node].append((position, False))
            for seconds, chunks, held in node.running:
                heapq.heappush(self._ends, (seconds, position, chunks, held))
                self._free -= held
            self._list(position)

    def run(self) -> float:
        now = 0.0
        self._start_tasks(now)
        while self._ends:
            now, position, chunks, slots = heapq.heappop(self._ends)
            self._end(now, position, chunks, slots)
            self._start_tasks(now)
        return now

    def _list(self, position: int) -> None:
        if position not in self._listed and self._nodes[position].to_start and not self._unmet[position]:
            self._listed.add(position)
            heapq.heappush(self._ready, (-self._nodes[position].planned.priority, position))

    def _end(self, now: float, position: int, chunks: int, slots: int) -> None:
        """Take in the end of some tasks or, with no chunks, that the node has heard of a prerequisite's end."""
        node = self._nodes[position]
        node.left, self._free = node.left - chunks, self._free + slots
        (self._busy if chunks else self._unmet)[position] -= 1
        self._list(position)
        for dependent, is_whole in self._dependents[position]:
            if not is_whole:
                self._list(dependent)
            elif not node.left and not self._unmet[position]:
                heapq.heappush(self._ends, (now + self._handover_s * bool(chunks), dependent, 0, 0))

    def _startable(self, node: _Node) -> int:
        """How many chunks wait for nothing. Linked nodes are taken to go through their chunks in step."""
        others = (self._nodes[dependency.node] for dependency in node.status.dependencies.on_chunks)
        held = (-(-other.left * (node.status.total or 0) // (other.status.total or 1)) for other in others)
        return node.to_start - max(held, default=0)

    def _start_tasks(self, now: float) -> None:
        while self._ready:
            node = self._nodes[position := self._ready[0][1]]
            if self._busy[position] >= node.limit or (startable := self._startable(node)) <= 0:
                self._listed.remove(heapq.heappop(self._ready)[1])
            elif node.slots > self._free:
                return
            else:
                at_once = min(node.limit, self._slots // node.slots)
                chunks = min(startable, max(node.batch, min(self._stride, startable // (2 * at_once))))
                seconds = 0 if node.task_s is None else chunks * (node.task_s + node.gap_s)
                heapq.heappush(self._ends, (now + seconds, position, chunks, node.slots))
                node.to_start, self._free = node.to_start - chunks, self._free - node.slots
                self._busy[position] += 1
