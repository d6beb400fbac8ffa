"""Gives slot ranges to a scheduler that has none: a job is queued at its minimum, and grown once it is ready."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..engine.scheduler import Target
from ..engine.site import Site
from ..planning.resources import Resources
from ..store.ledger import Job
from ..store.readiness import Readiness
from ..store.run_state import RunState
from .job_requests import is_elastic
from .scheduler_client import SchedulerClient

GUARD_DELAY_S = 15
SIZING_DELAYS_S = (GUARD_DELAY_S, 240, 3600)
"""A guard for grown jobs waits longer after each one that had nothing to shrink, so a healthy run needs few."""


class Demand(NamedTuple):
    job: int
    resources: Resources
    tasks: int


class Resized(NamedTuple):
    any_grown: bool = False
    """Whether some job now waits at more than its minimum."""
    any_shrunk: bool = False


def sizing_guard(client: SchedulerClient) -> Job:
    """A guard that is only there to shrink grown jobs which do not start."""
    # A guard that has just started has yet to count itself.
    is_starting = any(job.kind == "guard" and client.queue.live(job) for job in client.state.jobs.values())
    step = min(max(client.state.idle_guards, is_starting), len(SIZING_DELAYS_S) - 1)
    return Job(client.next_number, "guard", delay_s=SIZING_DELAYS_S[step])


def has_ready_elastic_job(state: RunState) -> bool:
    """Whether `resize` may have anything to do. This does not ask the scheduler."""
    readiness = Readiness(state)
    elastic = (job for job in state.work_jobs() if job.links and is_elastic(state, job.node))
    return any(_ready_elements(readiness, job, state.open_elements(job)) for job in elastic)


def _ready_elements(readiness: Readiness, job: Job, elements: Iterable[int]) -> list[int]:
    return [index for index in elements if list(readiness.ready(job.node, job.elements[index])) == job.elements[index]]


def resize(client: SchedulerClient, new: Sequence[Job], ensure_guard: Callable[[], bool], *, overdue: bool) -> Resized:
    """Set the slots of new jobs, and of pending ones in the scheduler.

    A job grows only if `ensure_guard` says that a guard job is pending. That guard calls with `overdue`, which
    shrinks a grown job again if the scheduler has considered it and left it waiting.
    """
    state, engine = client.state, client.engine
    if not client.requests.resizes or state.paused:
        return Resized()
    jobs = {job.number: job for job in (*client.pending("work"), *new)}
    if not any(is_elastic(state, job.node) for job in jobs.values()):
        return Resized()
    readiness = Readiness(state)
    pending = {job.number: set(client.queue.pending(job)) - job.fenced for job in client.pending("work")}
    pending.update({job.number: set(range(len(job.elements))) for job in new})
    ready = {number: _ready_elements(readiness, job, sorted(pending[number])) for number, job in jobs.items()}
    elastic = [job for job in jobs.values() if ready[job.number] and is_elastic(state, job.node)]
    if not elastic or client.requests.site is None:
        return Resized()
    asked = {number: client.requests.route(job).resources for number, job in jobs.items() if ready[number]}
    demands = [Demand(number, resources, len(pending[number])) for number, resources in asked.items()]
    chosen = _choose_slots(demands, client.requests.site, _slots_soon_free(client))
    grown = shrunk = False
    for job in elastic:
        minimum, slots = state.planned_for(job).resources.slots[0], chosen[job.number]
        rows = client.queue.pending(job)
        may_grow = any(index not in rows or rows[index].phase != "queued" for index in ready[job.number])
        if may_grow and slots > minimum and (job.node in client.requests.plain_nodes or not ensure_guard()):
            slots = minimum
        if job.id is None:
            job.slots = slots if len(ready[job.number]) == len(job.elements) else minimum
            grown |= job.slots > minimum
            continue
        changes: dict[int, list[int]] = {}
        for index in ready[job.number]:
            seen = rows[index]
            size = now = seen.slots or minimum
            if seen.phase != "queued":
                size = slots
            elif overdue or now > slots or seen.reason == "unfit":
                size = minimum
            if size != now:
                changes.setdefault(size, []).append(index)
            grown, shrunk = grown or size > minimum, shrunk or size < now
        for size, indices in changes.items():
            target = Target(job.id, indices if len(indices) < len(job.elements) else None)
            engine.resize_to(target, replace(asked[job.number], slots=(size, size)))
    return Resized(grown, shrunk)


def _slots_soon_free(client: SchedulerClient) -> dict[str, int]:
    """Count, by host, the slots of elements that have finished their work but not yet exited, such as the caller."""
    slots: dict[str, int] = {}
    for job in client.state.jobs.values():
        if job.kind == "work" and (live := client.queue.live(job)):
            for index in live.keys() - client.state.open_elements(job):
                if host := live[index].host:
                    slots[host] = slots.get(host, 0) + (live[index].slots or 0)
    return slots


def _choose_slots(demands: Sequence[Demand], site: Site, soon_free: dict[str, int]) -> dict[int, int]:
    """Give each job as many slots as let all of its tasks start now, without making another job's minimum wait."""
    free = {host.name: host.free_slots + soon_free.get(host.name, 0) for host in site.hosts}
    hosts = {
        demand.job: list(dict.fromkeys(host.name for host in site.suitable(demand.resources))) for demand in demands
    }
    placed = {
        demand.job: _place(free, hosts[demand.job], demand.tasks, demand.resources.slots[0]) for demand in demands
    }
    chosen = {}
    for demand in demands:
        minimum, maximum = demand.resources.slots
        chosen[demand.job] = minimum
        if minimum == maximum or len(placed[demand.job]) < demand.tasks:
            continue
        for name in placed[demand.job]:
            free[name] += minimum
        maximum = min(maximum, max(free[name] for name in hosts[demand.job]))
        for slots in range(maximum, minimum - 1, -1):
            if sum(free[name] // slots for name in hosts[demand.job]) >= demand.tasks:
                chosen[demand.job] = slots
                _place(free, hosts[demand.job], demand.tasks, slots)
                break
    return chosen


def _place(free: dict[str, int], hosts: list[str], tasks: int, slots: int) -> list[str]:
    """Take slots from `free`, and return a host for each task that fits."""
    placed: list[str] = []
    for name in sorted(hosts, key=free.__getitem__):
        count = min(tasks - len(placed), free[name] // slots)
        free[name] -= count * slots
        placed += [name] * count
    return placed
