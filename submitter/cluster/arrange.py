"""Decides which pending elements can never run, and which jobs to submit.

A chunk is *covered* if a live job is on course to finish it. A chunk is submitted once each of its
prerequisites is finished or covered, and a pending element is stale once none of its chunks can be reached.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ..engine.scheduler import Capabilities
from ..planning.program import split_into_packs
from ..ranges import format_ranges
from ..runner.element import Awaited
from ..store.jobs import Condition, Job, Link
from ..store.journal import INTERRUPTED
from ..store.run_state import RunState
from .queue import Elements, Queue

FOLLOW_UP_ROOM = 3
"""Kept free under a cap: the running follow-up, its guard and its successor."""
MAX_LIVE_JOBS = 2000
"""Keeps a dependency list well within what schedulers accept."""


class Limits(NamedTuple):
    """Functions, so that the scheduler is asked only when there is something to submit."""

    most_elements: Callable[[], int]
    ceilings: Callable[[int], tuple[int | None, int | None]]
    """A node's most memory and time."""
    cap: int | None
    capabilities: Capabilities


class NewJob(NamedTuple):
    job: Job
    awaited: list[Awaited]


@dataclass
class Arrangement:
    stale: Elements = field(default_factory=dict)
    new: list[NewJob] = field(default_factory=list)
    held_back: bool = False
    """More could be submitted, but for the cap."""
    in_the_way: set[int] = field(default_factory=set)
    """Jobs that more work waits for, and that it cannot be linked to."""


def arrange(state: RunState, queue: Queue, limits: Limits, first_number: int) -> Arrangement:
    return _Arranger(state, queue, limits, first_number).run()


class _Arranger:
    def __init__(self, state: RunState, queue: Queue, limits: Limits, first_number: int) -> None:
        self.state, self.queue, self.limits, self.next_number = state, queue, limits, first_number
        self.first_number, self.withdraws_all = first_number, state.paused and not limits.capabilities.holds
        self.result = Arrangement()
        self.jobs = dict(state.jobs)
        self.cover: list[dict[int, int]] = []
        """By node and chunk: the job's number."""
        self.whole: list[dict[int, str] | None] = []
        """By node: the jobs, with their chunks, that complete it. None if some chunk is not covered."""
        self.tainted: set[int] = set()
        """Jobs that the scheduler will not see succeed as a whole."""
        self.by_node: dict[int, list[Job]] = {}
        self.live_jobs = self.live_elements = 0
        for job in state.jobs.values():
            if job.kind == "work" and not job.is_void:
                self.by_node.setdefault(job.node, []).append(job)
                self.live_elements += (live := len(queue.live(job)))
                self.live_jobs += bool(live)

    def run(self) -> Arrangement:
        for position, node in enumerate(self.state.nodes):
            needed = self._needed_jobs(position)
            self.cover.append({})
            carried = self._follow_live_jobs(position, needed)
            if needed is not None and not self.withdraws_all:
                waiting = (c for c in range(node.total) if c not in node.results and c not in carried)
                chunks = [c for c in waiting if not node.has_given_up(c) and self._partners(position, c) is not None]
                if chunks and self._can_link(needed):
                    self._submit(position, chunks, needed)
            self.whole.append(self._completion(position, needed))
        return self.result

    def _needed_jobs(self, position: int) -> dict[int, str] | None:
        node = self.state.nodes[position]
        parts = [self.whole[other] for other in self.state.whole_needs(position)]
        if node.chunks is None or node.error is not None or None in parts:
            return None
        return {number: chunks for part in parts for number, chunks in (part or {}).items()}

    def _completion(self, position: int, needed: dict[int, str] | None) -> dict[int, str] | None:
        node, cover = self.state.nodes[position], self.cover[position]
        if not node.total or needed is None:
            return needed
        if len(node.results) + len(cover) < node.total:
            return None
        by_job: dict[int, list[int]] = {}
        for chunk, number in cover.items():
            by_job.setdefault(number, []).append(chunk)
        return {number: format_ranges(chunks) for number, chunks in by_job.items()}

    def _partners(self, position: int, chunk: int) -> list[int] | None:
        """The jobs that cover the chunk's unfinished `needs_each` partners. None if one is not covered."""
        numbers = []
        for other in self.state.plan.nodes[position].needs_each:
            if chunk not in self.state.nodes[other].results:
                if chunk not in self.cover[other]:
                    return None
                numbers.append(self.cover[other][chunk])
        return numbers

    def _follow_live_jobs(self, position: int, needed: dict[int, str] | None) -> set[int]:
        """Notes what the node's jobs cover. Returns every chunk that one of them still holds."""
        node, carried = self.state.nodes[position], set()
        for job in self.by_node.get(position, ()):
            live = self.queue.live(job)
            reachable = needed is not None and job.linked.issuperset(needed)
            if job.settled or job.withdrawn:
                self.tainted.add(job.number)
            for index in self.state.open_elements(job):
                chunks = [chunk for chunk in job.elements[index] if chunk not in node.results]
                carried.update(chunks)
                hopeful = reachable and index in live and index not in job.withdrawn and live[index].phase != "never"
                able = [chunk for chunk in chunks if self._can_finish(job, chunk)] if hopeful else []
                self.cover[position].update(dict.fromkeys(able, job.number))
                if len(able) < len(chunks):
                    self.tainted.add(job.number)
                if (not able or self.withdraws_all) and index in live and live[index].phase != "running":
                    self.result.stale.setdefault(job.number, set()).add(index)
        return carried

    def _can_finish(self, job: Job, chunk: int) -> bool:
        attempt = self.state.nodes[job.node].attempt(chunk, job.attempt(chunk))
        if attempt and attempt.reason not in (None, INTERRUPTED):
            return False
        partners = self._partners(job.node, chunk)
        return partners is not None and job.linked.issuperset(partners)

    def _submit(self, position: int, chunks: list[int], needed: dict[int, str]) -> None:
        node = self.state.nodes[position]
        groups: dict[tuple[frozenset[int], int | None, int | None], list[list[int]]] = {}
        for pack in split_into_packs(chunks, node.planned.pack):
            memory_mb, time_s = node.planned.resources.memory_mb, node.planned.resources.time_s
            for chunk in filter(node.tries.__contains__, pack):
                request = node.next_request(chunk, *self.limits.ceilings(position))
                memory_mb, time_s = _highest(memory_mb, request.memory_mb), _highest(time_s, request.time_s)
            partners = frozenset(number for chunk in pack for number in self._partners(position, chunk) or ())
            if self._can_link(partners) and self._has_turn(position, sum(map(len, groups.values()))):
                groups.setdefault((partners, memory_mb, time_s), []).append(pack)
        for (_, memory_mb, time_s), packs in groups.items():
            while packs and (size := self._room_for(len(packs))):
                self._add(position, packs[:size], needed, memory_mb, time_s)
                packs = packs[size:]

    def _can_link(self, numbers: Iterable[int]) -> bool:
        reach = self.limits.capabilities.dependencies
        beyond = {number for number in numbers if reach == "none" or (reach == "batch" and number < self.first_number)}
        self.result.in_the_way |= beyond
        return not beyond

    def _has_turn(self, position: int, chosen: int) -> bool:
        """Keeps to `max_parallel` where a node's arrays cannot be linked to take turns."""
        limit, reach = self.state.plan.nodes[position].max_parallel, self.limits.capabilities.dependencies
        if not limit or reach == "full":
            return True
        live = {job.number: len(self.queue.live(job)) for job in self.by_node.get(position, ()) if self.queue.live(job)}
        return self._can_link(live) if reach == "batch" else sum(live.values()) + chosen < limit

    def _room_for(self, wanted: int) -> int:
        size = min(wanted, self.limits.most_elements())
        room = size
        if self.limits.cap is not None:
            # Arrays of half the cap let the queue be refilled before it runs dry.
            allowed = max(1, self.limits.cap - FOLLOW_UP_ROOM)
            size, room = min(size, max(1, allowed // 2)), allowed - self.live_elements
        if room < size or self.live_jobs >= MAX_LIVE_JOBS:
            self.result.held_back = True
            return 0
        self.live_elements += size
        self.live_jobs += 1
        return size

    def _add(
        self, position: int, packs: list[list[int]], needed: dict[int, str], memory_mb: int | None, time_s: int | None
    ) -> None:
        node = self.state.nodes[position]
        chunks = [chunk for pack in packs for chunk in pack]
        job = Job(
            self.next_number,
            "work",
            node=position,
            chunks=format_ranges(chunks),
            pack=node.planned.pack,
            attempts={str(chunk): max(node.tries[chunk]) + 1 for chunk in chunks if chunk in node.tries},
            slots=node.planned.resources.slots[0],
            memory_mb=memory_mb,
            time_s=time_s,
            held=self.state.paused,
        )
        paired: dict[int, list[int]] = {}
        for chunk in chunks:
            for number in self._partners(position, chunk) or ():
                paired.setdefault(number, []).append(chunk)
        job.links = self._links(job, needed, paired)
        awaited = [self._awaited(number, ranges, each=False) for number, ranges in needed.items()]
        awaited += [self._awaited(number, format_ranges(own), each=True) for number, own in paired.items()]
        self.next_number += 1
        self.jobs[job.number] = job
        self.by_node.setdefault(position, []).append(job)
        self.cover[position].update(dict.fromkeys(chunks, job.number))
        self.result.new.append(NewJob(job, awaited))

    def _awaited(self, number: int, chunks: str, *, each: bool) -> Awaited:
        return Awaited(number, self.jobs[number].chunks, self.jobs[number].pack, chunks, each)

    def _links(self, job: Job, needed: dict[int, str], paired: dict[int, list[int]]) -> list[Link]:
        """The runner checks its prerequisites itself, so `ended` is always safe, if less exact."""
        conditions: dict[int, Condition] = {}
        if self.state.plan.nodes[job.node].max_parallel and self.limits.capabilities.dependencies != "none":
            # A scheduler's throttle is for one array, so a node's arrays take turns.
            for earlier in self.by_node.get(job.node, ()):
                if earlier.id is None or self.queue.live(earlier).keys() - self.result.stale.get(earlier.number, set()):
                    conditions[earlier.number] = "ended"
        for number in paired:
            conditions[number] = "each" if _line_up(job, self.jobs[number]) else "ended"
        for number in needed:
            conditions[number] = "ended" if number in self.tainted else "succeeded"
        return [Link(condition, number) for number, condition in sorted(conditions.items())]


def _highest(first: int | None, second: int | None) -> int | None:
    return max(first or 0, second or 0) or None


def _line_up(job: Job, other: Job) -> bool:
    if job.pack != other.pack or len(job.elements) != len(other.elements):
        return False
    return all(a[0] // job.pack == b[0] // job.pack for a, b in zip(job.elements, other.elements, strict=True))
