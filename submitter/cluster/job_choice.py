"""Chooses the jobs to submit, and finds the pending array elements that can never run. It changes nothing.

A chunk is *covered* if a live job is expected to finish it. A chunk is submitted once each of its prerequisites
is done or covered. A pending element is *stale* once it covers none of its chunks.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..planning.program import split_into_packs
from ..ranges import format_ranges
from ..runner.element import Awaited
from ..store.ledger import Condition, Elements, Job, Link
from ..store.readiness import Readiness, done_chunks, must_run
from ..store.retries import next_request
from ..store.run_state import RunState
from .bad_hosts import HostRecord, hosts_that_failed
from .job_requests import JobRequests, NewJob, hides_failures
from .scheduler_client import Queue

FOLLOW_UP_ROOM = 3
"""Places kept free under a cap on queued jobs: for the running follow-up, its guard and the next follow-up."""
MAX_LIVE_JOBS = 2000
"""Keeps a dependency list well within what schedulers accept."""


@dataclass
class JobChoice:
    stale: Elements = field(default_factory=dict)
    new: list[NewJob] = field(default_factory=list)
    held_back: bool = False
    """More could be submitted, but for the cap."""
    unlinkable: set[int] = field(default_factory=set)
    """Jobs that more work waits for, but that this scheduler cannot make a new job depend on."""
    suspects: Sequence[str] = ()
    """Hosts that will count as bad if the retries that avoid them succeed."""


class _Request(NamedTuple):
    """What the elements of one array have in common."""

    partners: frozenset[int]
    memory_mb: int | None
    time_s: int | None


class JobChooser:
    """Makes one choice. New jobs are numbered from `first_number`."""

    def __init__(self, state: RunState, queue: Queue, requests: JobRequests, first_number: int) -> None:
        self.state, self.queue, self.requests, self.next_number = state, queue, requests, first_number
        self.first_number, self.cancels_pending = first_number, state.paused and not requests.capabilities.holds
        self.hosts = HostRecord(state)
        self.readiness, self.result = Readiness(state), JobChoice(suspects=self.hosts.suspects)
        self.jobs = dict(state.jobs)
        self.cover: list[dict[int, int]] = []
        """By node and chunk: the number of the job that covers it."""
        self.completed_by: list[dict[int, str] | None] = []
        """By node: the jobs, with their chunks, that complete it. None if some chunk is not covered."""
        self.will_fail: set[int] = set()
        """Jobs that the scheduler will not see succeed as a whole."""
        self.by_node: dict[int, list[Job]] = {}
        self.live_jobs = self.live_elements = 0
        for job in state.work_jobs():
            self.by_node.setdefault(job.node, []).append(job)
            self.live_elements += (live := len(queue.live(job)))
            self.live_jobs += bool(live)

    def choose(self) -> JobChoice:
        for position, node in enumerate(self.state.nodes):
            needed = self._needed_jobs(position)
            self.cover.append({})
            in_open_elements = self._check_live_jobs(position, needed)
            if needed is not None and not self.cancels_pending:
                waiting = (c for c in range(node.total) if c not in in_open_elements and must_run(node, c))
                chunks = [c for c in waiting if self._partner_jobs(position, c) is not None]
                if chunks and self._can_link(needed):
                    self._add_jobs(position, chunks, needed)
            self.completed_by.append(self._completing_jobs(position, needed))
        return self.result

    def _needed_jobs(self, position: int) -> dict[int, str] | None:
        """The jobs, with their chunks, that the whole node waits for. None if it cannot be submitted yet."""
        node = self.state.nodes[position]
        parts = [self.completed_by[other] for other in self.readiness.dependencies[position].on_nodes]
        if node.chunks is None or node.error is not None or None in parts:
            return None
        return {number: chunks for part in parts for number, chunks in (part or {}).items()}

    def _completing_jobs(self, position: int, needed: dict[int, str] | None) -> dict[int, str] | None:
        node, cover = self.state.nodes[position], self.cover[position]
        if not node.total or needed is None:
            return needed
        if len(done_chunks(node)) + len(cover) < node.total:
            return None
        by_job: dict[int, list[int]] = {}
        for chunk, number in cover.items():
            by_job.setdefault(number, []).append(chunk)
        return {number: format_ranges(chunks) for number, chunks in by_job.items()}

    def _partner_jobs(self, position: int, chunk: int) -> list[int] | None:
        """The jobs that cover the single chunks which this one waits for. None if one of those is not covered."""
        unmet = self.readiness.unmet_chunks(position, chunk)
        numbers = [self.cover[other][awaited] for other, awaited in unmet if awaited in self.cover[other]]
        return numbers if len(numbers) == len(unmet) else None

    def _check_live_jobs(self, position: int, needed: dict[int, str] | None) -> set[int]:
        """Note what the node's jobs cover, and which elements are stale. Returns the chunks that they still hold."""
        node, in_open_elements = self.state.nodes[position], set()
        for job in self.by_node.get(position, ()):
            live = self.queue.live(job)
            reachable = needed is not None and job.linked.issuperset(needed)
            # A pending job that could land on a bad host is submitted again. One that has begun is left to finish.
            is_outdated = bool(live) and self._predates_bad_host(job)
            if job.settled or job.fenced:
                self.will_fail.add(job.number)
            for index in self.state.open_elements(job):
                chunks = [chunk for chunk in job.elements[index] if chunk not in node.results]
                in_open_elements.update(chunks)
                may_run = reachable and index in live and index not in job.fenced and live[index].phase != "never"
                may_run = may_run and not (is_outdated and live[index].phase in ("waiting", "queued"))
                covered = [chunk for chunk in chunks if self._can_finish(job, chunk)] if may_run else []
                self.cover[position].update(dict.fromkeys(covered, job.number))
                if len(covered) < len(chunks):
                    self.will_fail.add(job.number)
                if (not covered or self.cancels_pending) and index in live and live[index].phase != "running":
                    self.result.stale.setdefault(job.number, set()).add(index)
        return in_open_elements

    def _predates_bad_host(self, job: Job) -> bool:
        """Whether the job would keep off a further bad host if it were submitted now."""
        if job.number > self.state.jobs_before_bad_host:
            return False
        usable = self.requests.usable_hosts(job.node, job.memory_mb, job.time_s)
        avoid = self.hosts.to_avoid(usable, needed=self.state.plan.nodes[job.node].resources.hosts)
        return any(host in self.state.bad_hosts and host not in job.avoid for host in avoid)

    def _can_finish(self, job: Job, chunk: int) -> bool:
        attempt = self.state.nodes[job.node].attempt(chunk, job.attempt(chunk))
        if attempt and attempt.reason not in (None, "interrupted"):
            return False
        partners = self._partner_jobs(job.node, chunk)
        return partners is not None and job.linked.issuperset(partners)

    def _add_jobs(self, position: int, chunks: list[int], needed: dict[int, str]) -> None:
        """Group chunks into arrays whose elements wait for the same jobs and ask for the same resources."""
        node = self.state.nodes[position]
        groups: dict[_Request, list[list[int]]] = {}
        for pack in split_into_packs(chunks, node.planned.pack):
            memory_mb, time_s = node.planned.resources.memory_mb, node.planned.resources.time_s
            for chunk in filter(node.running_or_failed.__contains__, pack):
                retry = next_request(node, chunk, *self.requests.ceilings(position))
                memory_mb, time_s = _highest(memory_mb, retry.memory_mb), _highest(time_s, retry.time_s)
            partners = frozenset(number for chunk in pack for number in self._partner_jobs(position, chunk) or ())
            if self._can_link(partners) and self._max_parallel_allows(position, sum(map(len, groups.values()))):
                groups.setdefault(_Request(partners, memory_mb, time_s), []).append(pack)
        for request, alike in groups.items():
            for avoid, packs in self._by_hosts_to_avoid(position, alike, request):
                while packs and (size := self._room_for(len(packs))):
                    self._add_job(position, packs[:size], needed, request, avoid)
                    packs = packs[size:]

    def _by_hosts_to_avoid(
        self, position: int, packs: list[list[int]], request: _Request
    ) -> list[tuple[list[str], list[list[int]]]]:
        """Split packs by the hosts that they keep off. Groups are merged while half of the hosts are left."""
        node = self.state.nodes[position]
        if not (node.running_or_failed or self.hosts.bad or self.hosts.suspects):
            return [([], packs)]
        usable = self.requests.usable_hosts(position, request.memory_mb, request.time_s)
        by_failures: dict[tuple[str, ...], list[list[int]]] = {}
        for pack in packs:
            by_failures.setdefault(tuple(hosts_that_failed(node, pack)), []).append(pack)
        groups: list[tuple[set[str], list[list[int]]]] = []
        for failed_on, members in by_failures.items():
            avoid = set(self.hosts.to_avoid(usable, failed_on, node.planned.resources.hosts))
            max_avoided = len(usable or ()) - max(len(usable or ()) / 2, node.planned.resources.hosts)
            for hosts, others in groups:
                if hosts == avoid or len(hosts | avoid) <= max_avoided:
                    hosts.update(avoid)
                    others.extend(members)
                    break
            else:
                groups.append((avoid, members))
        return [(sorted(hosts), sorted(members)) for hosts, members in groups]

    def _can_link(self, numbers: Iterable[int]) -> bool:
        """Whether a new job can depend on these jobs. Notes those that it cannot depend on."""
        linkable = self.requests.capabilities.dependencies
        beyond = {
            number for number in numbers if linkable == "none" or (linkable == "batch" and number < self.first_number)
        }
        self.result.unlinkable |= beyond
        return not beyond

    def _max_parallel_allows(self, position: int, chosen: int) -> bool:
        """Whether `max_parallel` allows another element, where dependencies cannot make arrays take turns."""
        limit, linkable = self.state.plan.nodes[position].max_parallel, self.requests.capabilities.dependencies
        if not limit or linkable == "full":
            return True
        live = {job.number: len(self.queue.live(job)) for job in self.by_node.get(position, ()) if self.queue.live(job)}
        return self._can_link(live) if linkable == "batch" else sum(live.values()) + chosen < limit

    def _room_for(self, wanted: int) -> int:
        """Reserve room in the queue for an array of up to `wanted` elements, and return its size."""
        size = min(wanted, self.requests.max_elements)
        room = size
        if self.requests.cap is not None:
            # Arrays of half the cap let the queue be refilled before it runs dry.
            allowed = max(1, self.requests.cap - FOLLOW_UP_ROOM)
            size, room = min(size, max(1, allowed // 2)), allowed - self.live_elements
        if room < size or self.live_jobs >= MAX_LIVE_JOBS:
            self.result.held_back = True
            return 0
        self.live_elements += size
        self.live_jobs += 1
        return size

    def _add_job(
        self, position: int, packs: list[list[int]], needed: dict[int, str], request: _Request, avoid: list[str]
    ) -> None:
        node = self.state.nodes[position]
        chunks = [chunk for pack in packs for chunk in pack]
        job = Job(
            self.next_number,
            "work",
            node=position,
            chunks=format_ranges(chunks),
            pack=node.planned.pack,
            attempts={str(chunk): last.number + 1 for chunk in chunks if (last := node.latest(chunk))},
            slots=node.planned.resources.slots[0],
            memory_mb=request.memory_mb,
            time_s=request.time_s,
            held=self.state.paused,
            avoid=avoid,
        )
        paired: dict[int, dict[int, list[int]]] = {}
        for chunk in chunks:
            for other, prerequisite in self.readiness.unmet_chunks(position, chunk):
                paired.setdefault(self.cover[other][prerequisite], {}).setdefault(chunk, []).append(prerequisite)
        awaited = [
            Awaited(n, self.jobs[n].chunks, self.jobs[n].pack, ranges, each=False) for n, ranges in needed.items()
        ]
        awaited += [Awaited.by_chunk(n, self.jobs[n].chunks, self.jobs[n].pack, pairs) for n, pairs in paired.items()]
        job.links = self._links(job, awaited)
        self.next_number += 1
        self.jobs[job.number] = job
        self.by_node.setdefault(position, []).append(job)
        self.cover[position].update(dict.fromkeys(chunks, job.number))
        self.result.new.append(NewJob(job, awaited, hides_failures(self.readiness, job)))

    def _links(self, job: Job, awaited: list[Awaited]) -> list[Link]:
        """Choose the scheduler's dependencies. The runner checks its prerequisites too, so `ended` is always safe."""
        conditions: dict[int, Condition] = {}
        if self.state.plan.nodes[job.node].max_parallel and self.requests.capabilities.dependencies != "none":
            # A scheduler's throttle is for one array, so a node's arrays take turns.
            for earlier in self.by_node.get(job.node, ()):
                if earlier.id is None or self.queue.live(earlier).keys() - self.result.stale.get(earlier.number, set()):
                    conditions[earlier.number] = "ended"
        # In reverse, so that waiting for a whole job overrides waiting for some of its chunks.
        for entry in reversed(awaited):
            if entry.each:
                is_pairwise = entry.partners is None and _line_up(job, self.jobs[entry.job])
                conditions[entry.job] = "each" if is_pairwise else "ended"
            else:
                conditions[entry.job] = "ended" if entry.job in self.will_fail else "succeeded"
        return [Link(condition, number) for number, condition in sorted(conditions.items())]


def _highest(first: int | None, second: int | None) -> int | None:
    return max(first or 0, second or 0) or None


def _line_up(job: Job, other: Job) -> bool:
    """Whether two arrays hold the same packs of chunks at the same indices."""
    if job.pack != other.pack or len(job.elements) != len(other.elements):
        return False
    return all(a[0] // job.pack == b[0] // job.pack for a, b in zip(job.elements, other.elements, strict=True))
