"""Chooses the jobs to submit, and finds the pending array elements that can never run. It changes nothing.

A chunk is *covered* if a live job is expected to finish it. A chunk is submitted once each of its prerequisites
is done or covered. A pending element is *stale* once it covers none of its chunks.

Two kinds of prerequisite must be done, and not only covered: one that the run may go on without, and one to which
the scheduler cannot link the chunk exactly. Follow-up jobs submit such chunks as they become ready.

A chunk that is left for bundles is never covered, because no one job is known to finish it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from ..bundle.demand import Demand
from ..engine.scheduler import Seen
from ..planning.chunks import format_elements, in_preview_order, split_into_packs
from ..planning.resources import Resources
from ..ranges import format_ranges, parse_ranges
from ..runner.element import Awaited
from ..store.ledger import Condition, Elements, Job, Link
from ..store.readiness import Readiness, Task, done_chunks, must_run
from ..store.retries import next_request
from ..store.run_state import RunState
from ..store.task_values import batches
from .bad_hosts import HostRecord, hosts_that_failed
from .bundles import BundleChooser
from .controls import is_retried_out_of
from .job_requests import JobRequests, NewJob, Relinks, hides_failures
from .relinking import Relinker
from .runner_calls import RunnerCalls
from .scheduler_client import Queue

FOLLOW_UP_ROOM = 3
"""Places kept free under a cap on queued jobs: for the running follow-up, its guard and the next follow-up."""
MAX_LIVE_JOBS = 2000
"""Keeps a dependency list well within what schedulers accept."""
MIN_QUEUED_UNDER_LIMIT, QUEUED_PER_PARALLEL = 100, 8
"""How many elements a node with `max_parallel` may have in the queue: the first, or the second for each that runs."""


@dataclass
class JobChoice:
    stale: Elements = field(default_factory=dict)
    new: list[NewJob] = field(default_factory=list)
    held_back: bool = False
    """More could be submitted, but for the cap."""
    unlinkable: set[int] = field(default_factory=set)
    """Jobs that more work waits for, but that this scheduler cannot make a new job depend on."""
    polls: bool = False
    """Chunks will become ready while the jobs that they wait for still run, so a follow-up must look now and then."""
    suspects: Sequence[str] = ()
    """Hosts that will count as bad if the retries that avoid them succeed."""
    relinks: Relinks = field(default_factory=dict)
    before_fan_outs: set[int] = field(default_factory=set)
    """The nodes whose end lets an item list be read."""


class _Request(NamedTuple):
    """What the elements of one array have in common."""

    partners: frozenset[int]
    memory_mb: int | None
    time_s: int | None
    of_items: Resources


class JobChooser:
    """Makes one choice. New jobs are numbered from `first_number`. Bundles may still have the tasks in `claimed`."""

    def __init__(
        self, state: RunState, queue: Queue, requests: JobRequests, first_number: int, claimed: Collection[Task] = ()
    ) -> None:
        self.claimed = claimed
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
        self.needed: list[dict[int, str] | None] = []
        """By node: what `_needed_jobs` has found."""
        self.throttled: set[int] = set()
        """The nodes of which more would be queued, but for `max_parallel`."""
        self.relinker = Relinker(queue, requests, self.jobs, self.will_fail, self.hosts.suspects)
        self.demand = Demand(self.readiness) if state.plan.bundles else None
        self.by_node: dict[int, list[Job]] = {}
        self.live_jobs = self.live_elements = len(state.open_bundles())
        for job in state.work_jobs():
            self.by_node.setdefault(job.node, []).append(job)
            self.live_elements += (live := len(queue.live(job)))
            self.live_jobs += bool(live)

    def choose(self) -> JobChoice:
        if self.demand:
            for kind in range(len(self.state.plan.bundles)):
                self._choose_bundles(self.demand, kind)
        for position, node in enumerate(self.state.nodes):
            self.needed.append(needed := self._needed_jobs(position))
            self.cover.append({})
            in_open_elements = self._check_live_jobs(position, needed)
            if needed is not None and not self.cancels_pending:
                own = self.demand.own_job_chunks(position) if self.demand else range(node.total)
                free = (c for c in own if c not in in_open_elements and (position, c) not in self.claimed)
                waiting = (c for c in free if must_run(node, c))
                linkable = (c for c in waiting if self._partner_jobs(position, c) is not None)
                if (chunks := list(islice(linkable, self._most_chunks(position)))) and self._can_link(needed):
                    self._add_jobs(position, chunks, needed)
            self.completed_by.append(self._completing_jobs(position, needed))
        for position, cover in enumerate(self.cover):
            if cover and self._holds_others_back(position):
                self._wait_for(set(cover.values()), by_chunk=position in self.readiness.needed_by_chunk)
        for job in (job for position in self.throttled for job in self.by_node.get(position, ())):
            self.result.unlinkable.add(job.number)
        self.result.relinks, self.result.before_fan_outs = self.relinker.relinks, _before_fan_outs(self.readiness)
        self._add_runner_calls()
        return self.result

    def _choose_bundles(self, demand: Demand, kind: int) -> None:
        bundles = BundleChooser(demand, kind, self.requests, self.hosts)
        self.result.stale.update({job.number: {0} for job in bundles.unwanted() if self.queue.pending(job)})
        for job in bundles.wanted(self.next_number):
            if self._room_for(1):
                self._add(NewJob(job))
                bundles.live.append(job)
        self.result.polls |= bundles.needs_polling()

    def _add_runner_calls(self) -> None:
        result, queued = self.result, {p: needed or {} for p, needed in enumerate(self.needed) if self.cover[p]}
        calls = RunnerCalls(self.state, self.queue, self.requests, self.jobs, queued)
        for index, new in enumerate(result.new):
            if new.job.kind == "work":
                acts_at_end = new.job.number in result.unlinkable or new.job.node in result.before_fan_outs
                result.new[index] = calls.add_to(new, acts_at_end=acts_at_end)

    def _add(self, new: NewJob) -> None:
        self.next_number += 1
        self.jobs[new.job.number] = new.job
        self.result.new.append(new)

    def _holds_others_back(self, position: int) -> bool:
        """Whether dependents wait for this node's jobs, and cannot do so in the queue."""
        planned, dependents = self.state.plan.nodes[position], self.state.plan.dependents[position]
        if planned.may_leave_out or not self.demand:
            return planned.may_leave_out and bool(dependents)
        left = (sum(map(len, self.demand.left[other].values())) - len(self.cover[other]) for other in dependents)
        return any(count > 0 for count in left) or not all(self.state.nodes[other].total for other in dependents)

    def _wait_for(self, numbers: Iterable[int], *, by_chunk: bool) -> None:
        """Have a follow-up run when these jobs end and, if single chunks of them are awaited, while they run."""
        for job in map(self.jobs.__getitem__, numbers):
            self.result.unlinkable.add(job.number)
            if by_chunk and len(job.elements) > 1:
                whole = (self.jobs[link.job] for link in job.links if link.condition != "each")
                earlier = {other.number for other in whole if other.id is None or self.state.open_elements(other)}
                self.result.unlinkable |= earlier
                self.result.polls |= not earlier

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
        if len(done_chunks(node)) + len(cover) < node.total or (cover and node.planned.may_leave_out):
            return None
        by_job: dict[int, list[int]] = {}
        for chunk, number in cover.items():
            by_job.setdefault(number, []).append(chunk)
        return {number: format_ranges(chunks) for number, chunks in by_job.items()}

    def _partner_jobs(self, position: int, chunk: int) -> list[int] | None:
        """The jobs that cover the single chunks which this one waits for. None if one of those is not covered."""
        unmet = self.readiness.unmet_chunks(position, chunk)
        numbers = [self.cover[other][awaited] for other, awaited in unmet if awaited in self.cover[other]]
        is_certain = not any(self.state.plan.nodes[other].may_leave_out for other, _ in unmet)
        return numbers if len(numbers) == len(unmet) and is_certain else None

    def _check_live_jobs(self, position: int, needed: dict[int, str] | None) -> set[int]:
        """Note what the node's jobs cover, and which elements are stale. Returns the chunks that they still hold."""
        node, in_open_elements = self.state.nodes[position], set[int]()
        for job in self.by_node.get(position, ()):
            live = self.queue.live(job)
            # A pending job that could land on a bad host is submitted again. One that has begun is left to finish.
            is_outdated = bool(live) and self._predates_bad_host(job)
            if job.settled or job.fenced:
                self.will_fail.add(job.number)
            for index in self.state.open_elements(job):
                chunks = [
                    chunk for chunk in job.elements[index] if chunk not in node.results and chunk not in node.left_out
                ]
                in_open_elements.update(c for c in chunks if not is_retried_out_of(node, job, c))
                row = live.get(index) if index not in job.fenced else None
                row = None if row and is_outdated and row.phase in ("waiting", "queued") else row
                covered = self._covered(job, index, row, chunks, needed) if row and needed is not None else []
                self.cover[position].update(dict.fromkeys(covered, job.number))
                if len(covered) < len(chunks):
                    self.will_fail.add(job.number)
                is_kept = covered or (row and self._awaits_retry(job, row, chunks))
                if (not is_kept or self.cancels_pending) and index in live and live[index].phase != "running":
                    self.result.stale.setdefault(job.number, set()).add(index)
        return in_open_elements

    def _predates_bad_host(self, job: Job) -> bool:
        """Whether the job would keep off a further bad host if it were submitted now."""
        if job.number > self.state.jobs_before_bad_host:
            return False
        usable = self.requests.usable_hosts(job.node, job.elements[0][0], job.memory_mb, job.time_s)
        avoid = self.hosts.to_avoid(usable, needed=self.state.plan.nodes[job.node].resources.hosts)
        return any(host in self.state.bad_hosts and host not in job.avoid for host in avoid)

    def _covered(self, job: Job, index: int, row: Seen, chunks: list[int], needed: dict[int, str]) -> list[int]:
        """Those of a live element's chunks that it will finish. It is relinked if it waits for the wrong jobs."""
        node, linked = self.state.nodes[job.node], job.waits_for(index)
        possible, covered = [], []
        for chunk in chunks:
            attempt, partners = node.attempt(chunk, job.attempt(chunk)), self._partner_jobs(job.node, chunk)
            if partners is not None and not (attempt and attempt.reason not in (None, "interrupted")):
                possible.append(chunk)
                if row.phase != "never" and linked.issuperset(partners) and needed.keys() <= linked:
                    covered.append(chunk)
        if len(covered) == len(possible) or self.cancels_pending or not self.relinker.may_relink(job, row):
            return covered
        awaited: dict[int, set[int]] = {}
        for other, partner in (task for chunk in possible for task in self.readiness.unmet_chunks(job.node, chunk)):
            awaited.setdefault(self.cover[other][partner], set()).add(partner)
        return possible if self.relinker.relink(job, index, row, needed, awaited) else covered

    def _awaits_retry(self, job: Job, row: Seen, chunks: list[int]) -> bool:
        """Whether an element that covers nothing may stay, to be relinked once its prerequisite is submitted again."""
        # Under a cap, it could take up the room that the retry needs.
        has_room = self.requests.cap is None and self.live_jobs < MAX_LIVE_JOBS // 2
        if not (has_room and row.phase != "queued" and self.relinker.may_relink(job, row)):
            return False
        blocked, is_uncovered = self.readiness.failures[job.node].blocked, self.needed[job.node] is None
        return any(c not in blocked and (is_uncovered or self._partner_jobs(job.node, c) is None) for c in chunks)

    def _add_jobs(self, position: int, chunks: list[int], needed: dict[int, str]) -> None:
        """Group chunks into arrays whose elements wait for the same jobs and ask for the same resources."""
        node = self.state.nodes[position]
        groups: dict[_Request, list[list[int]]] = {}
        beyond_reach: set[int] = set()
        for pack in self._packs(position, chunks):
            planned = node.planned_for(pack[0])
            memory_mb, time_s = planned.resources.memory_mb, planned.resources.time_s
            for chunk in filter(node.running_or_failed.__contains__, pack):
                retry = next_request(node, chunk, *self.requests.ceilings(planned))
                memory_mb, time_s = _highest(memory_mb, retry.memory_mb), _highest(time_s, retry.time_s)
            partners = frozenset(number for chunk in pack for number in self._partner_jobs(position, chunk) or ())
            if not self._can_link(partners):
                beyond_reach |= partners
            elif self._max_parallel_allows(position, sum(map(len, groups.values()))):
                groups.setdefault(_Request(partners, memory_mb, time_s, planned.resources), []).append(pack)
        if node.chunks and node.chunks.links:
            self._wait_for(beyond_reach, by_chunk=True)
        for request, candidates in groups.items():
            alike = self._linkable_packs(position, candidates, request.partners)
            for avoid, packs in self._by_hosts_to_avoid(position, alike, request) if alike else ():
                # Two arrays of a throttled node take turns, so that one is running while the next is submitted.
                window = self._window(position)
                most = window // 2 if window and position in self.throttled else len(packs)
                while packs and (size := self._room_for(min(len(packs), most))):
                    self._add_job(position, packs[:size], needed, request, avoid)
                    packs = packs[size:]

    def _packs(self, position: int, chunks: list[int]) -> list[list[int]]:
        """Divide chunks into array elements, in the order in which they are to start."""
        node, packs = self.state.nodes[position], list[list[int]]()
        planned, by_resources = node.planned, dict[int, list[int]]()
        for chunk in chunks:
            by_resources.setdefault(id(node.planned_for(chunk)), []).append(chunk)
        for alike in by_resources.values():
            if not planned.program.batch:
                packs += split_into_packs(alike, planned.pack)
                continue
            processes, count = (
                list(batches(self.state, position, alike)),
                planned.chunks_per_job // planned.program.batch[0],
            )
            packs += [[c for batch in processes[i : i + count] for c in batch] for i in range(0, len(processes), count)]
        return in_preview_order(sorted(packs)) if planned.in_preview_order else packs

    def _linkable_packs(self, position: int, packs: list[list[int]], partners: frozenset[int]) -> list[list[int]]:
        """Return the packs that can wait in the queue for these jobs, and no longer than they must.

        Those wait either for all that is left of an array, or element by element. They then get that array's order.
        """
        if not partners:
            return packs
        index_of = {n: {c: index for index, pack in enumerate(self.jobs[n].elements) for c in pack} for n in partners}
        awaited: list[set[tuple[int, int]]] = []
        for pack in packs:
            unmet = (task for chunk in pack for task in self.readiness.unmet_chunks(position, chunk))
            awaited.append({(n := self.cover[other][c], index_of[n][c]) for other, c in unmet})
        indices = [{index for _, index in elements} for elements in awaited]
        is_whole = all(len(self.jobs[number].elements) == len(packs) for number in partners)
        if is_whole and all(len(own) == 1 for own in indices) and len(set().union(*indices)) == len(packs):
            return [pack for _, pack in sorted(zip(map(min, indices), packs, strict=True))]
        chunks = self.state.nodes[position].chunks
        if not (chunks and chunks.links) and position not in self.throttled:
            return packs  # `needs_each` waits for whole jobs then, and needs no follow-up.
        left = sum(len(self.state.open_elements(self.jobs[number])) for number in partners)
        linkable = [pack for pack, elements in zip(packs, awaited, strict=True) if len(elements) >= left]
        self._wait_for(partners if len(linkable) < len(packs) else (), by_chunk=True)
        return linkable

    def _by_hosts_to_avoid(
        self, position: int, packs: list[list[int]], request: _Request
    ) -> list[tuple[list[str], list[list[int]]]]:
        """Split packs by the hosts that they keep off. Groups are merged while half of the hosts are left."""
        node = self.state.nodes[position]
        if not (node.running_or_failed or self.hosts.bad or self.hosts.suspects):
            return [([], packs)]
        usable = self.requests.usable_hosts(position, packs[0][0], request.memory_mb, request.time_s)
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
        rank = {pack[0]: index for index, pack in enumerate(packs)}
        return [(sorted(hosts), sorted(members, key=lambda pack: rank[pack[0]])) for hosts, members in groups]

    def _can_link(self, numbers: Iterable[int]) -> bool:
        """Whether a new job can depend on these jobs. Notes those that it cannot depend on."""
        linkable = self.requests.capabilities.dependencies
        beyond = {
            number for number in numbers if linkable == "none" or (linkable == "batch" and number < self.first_number)
        }
        self.result.unlinkable |= beyond
        return not beyond

    def _max_parallel_allows(self, position: int, chosen: int) -> bool:
        """Whether `max_parallel` allows another element in the queue."""
        limit, linkable = self.state.plan.nodes[position].max_parallel, self.requests.capabilities.dependencies
        if not limit:
            return True
        live = {job.number: len(self.queue.live(job)) for job in self.by_node.get(position, ()) if self.queue.live(job)}
        if linkable != "none" and self._is_overtaking(position):
            if is_full := sum(live.values()) + chosen >= limit:
                self.throttled.add(position)
                rows = (row for number in live for row in self.queue.live(self.jobs[number]).values())
                self.result.polls |= chosen > 1 or any(row.phase != "waiting" for row in rows)
            return not is_full
        if window := self._window(position):
            queued = sum(len(self.state.open_elements(self.jobs[number])) for number in live)
            if is_full := queued + chosen >= window:
                self.throttled.add(position)
            return not is_full
        return self._can_link(live) if linkable == "batch" else sum(live.values()) + chosen < limit

    def _is_overtaking(self, position: int) -> bool:
        """Whether new elements of a node with `max_parallel` are queued only as places come free, and wait for no turn.

        That holds while a job lives from before a retry, skip or update. It may be kept alive by a task that hangs.
        """
        older = (job for job in self.by_node.get(position, ()) if job.number <= self.state.jobs_before_control)
        return any(map(self.queue.live, older))

    def _window(self, position: int) -> int | None:
        """How many of a node's elements may be queued, if dependencies make its arrays take turns."""
        limit = self.state.plan.nodes[position].max_parallel
        if limit is None or self.requests.capabilities.dependencies != "full":
            return None
        return max(MIN_QUEUED_UNDER_LIMIT, QUEUED_PER_PARALLEL * limit)

    def _most_chunks(self, position: int) -> int | None:
        """How many waiting chunks are worth looking at: enough to fill the window, and to show that it is full."""
        planned, window = self.state.plan.nodes[position], self._window(position)
        return None if window is None or planned.in_preview_order else (window + 2) * planned.chunks_per_job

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
            chunks=format_elements(packs, node.planned.pack),
            pack=node.planned.pack,
            attempts={str(chunk): last.number + 1 for chunk in chunks if (last := node.latest(chunk))},
            slots=request.of_items.slots[0],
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
        self.by_node.setdefault(position, []).append(job)
        self.cover[position].update(dict.fromkeys(chunks, job.number))
        self._add(NewJob(job, awaited, hides_failures(self.readiness, job)))

    def _links(self, job: Job, awaited: list[Awaited]) -> list[Link]:
        """Choose the scheduler's dependencies. The runner checks its prerequisites too, so `ended` is always safe."""
        conditions: dict[int, Condition] = {}
        is_limited, linkable = self.state.plan.nodes[job.node].max_parallel, self.requests.capabilities.dependencies
        if is_limited and linkable != "none" and not self._is_overtaking(job.node):
            # A scheduler's throttle is for one array, so a node's arrays take turns.
            for earlier in self.by_node.get(job.node, ()):
                if earlier.id is None or self.queue.live(earlier).keys() - self.result.stale.get(earlier.number, set()):
                    conditions[earlier.number] = "ended"
        # In reverse, so that waiting for a whole job overrides waiting for some of its chunks.
        for entry in reversed(awaited):
            if entry.each:
                conditions[entry.job] = "each" if _line_up(job, self.jobs[entry.job], entry) else "ended"
            else:
                conditions[entry.job] = "ended" if entry.job in self.will_fail else "succeeded"
        return [Link(condition, number) for number, condition in sorted(conditions.items())]


def _before_fan_outs(readiness: Readiness) -> set[int]:
    """The nodes whose end lets an item list be read, directly or through nodes that have no tasks."""
    nodes = readiness.state.nodes
    fan_outs = [
        position
        for position, node in enumerate(nodes)
        if node.chunks is None and (node.planned.source or node.deferred)
    ]
    if not fan_outs:
        return set()
    import networkx as nx

    graph: nx.DiGraph[int] = nx.DiGraph()
    for position, node in enumerate(nodes):
        if not node.total:
            graph.add_node(position)
            graph.add_edges_from((position, other) for other in readiness.dependencies[position].on_nodes)
    return {position for layer in nx.bfs_layers(graph, fan_outs) for position in layer}


def _highest(first: int | None, second: int | None) -> int | None:
    return max(first or 0, second or 0) or None


def _line_up(job: Job, other: Job, awaited: Awaited) -> bool:
    """Whether each element of an array waits only for the element of the other that has the same index."""
    if len(job.elements) != len(other.elements):
        return False
    waiting = set(parse_ranges(awaited.chunks))
    pairs = zip(job.elements, other.elements, strict=True)
    return all(
        {p for c in waiting.intersection(own) for p in awaited.partners_of(c)} <= set(theirs) for own, theirs in pairs
    )
