"""Applies `sizing` to the jobs that are ready to start."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..engine.scheduler import Target
from ..store.jobs import Job
from ..store.outlook import look_ahead
from .desk import Desk
from .sizing import Demand, choose_slots, is_elastic, ready_elements


def resize(desk: Desk, new: Sequence[Job], may_grow: Callable[[], bool], *, overdue: bool) -> bool:
    """Sizes new jobs in place, and pending ones in the scheduler. Returns whether any is left above its minimum.

    With `overdue`, a grown job that the scheduler has looked at and left waiting is shrunk, whatever seems free.
    """
    state, engine = desk.state, desk.engine
    if engine.capabilities.slot_ranges != "resize" or not engine.options.elastic or state.paused:
        return False
    jobs = {job.number: job for job in (*desk.pending("work"), *new)}
    if not any(is_elastic(state, job.node) for job in jobs.values()):
        return False
    outlooks = look_ahead(state)
    pending = {job.number: set(desk.queue.pending(job)) - job.withdrawn for job in desk.pending("work")}
    pending.update({job.number: set(range(len(job.elements))) for job in new})
    ready = {number: ready_elements(state, outlooks, job, sorted(pending[number])) for number, job in jobs.items()}
    elastic = [job for job in jobs.values() if ready[job.number] and is_elastic(state, job.node)]
    if not elastic or desk.orders.site is None:
        return False
    demands = [Demand(n, desk.orders.resources(job.node), len(pending[n])) for n, job in jobs.items() if ready[n]]
    chosen = choose_slots(demands, desk.orders.site, _soon_free(desk))
    grown = False
    for job in elastic:
        least, slots = state.plan.nodes[job.node].resources.slots[0], chosen[job.number]
        if slots > least and not may_grow():
            slots = least
        if job.id is None:
            job.slots = slots if len(ready[job.number]) == len(job.elements) else least
            grown |= job.slots > least
            continue
        changes: dict[int, list[int]] = {}
        rows = desk.queue.pending(job)
        for index in ready[job.number]:
            seen = rows[index]
            size = now = seen.slots or least
            if seen.phase != "queued":
                size = slots
            elif overdue or now > slots:
                size = least
            if size != now:
                changes.setdefault(size, []).append(index)
            grown |= size > least
        for size, indices in changes.items():
            engine.resize(Target(job.id, indices if len(indices) < len(job.elements) else None), size)
    return grown


def _soon_free(desk: Desk) -> dict[str, int]:
    """Slots of elements that have finished their work, such as the one that asks."""
    slots: dict[str, int] = {}
    for job in desk.state.jobs.values():
        if job.kind == "work" and (live := desk.queue.live(job)):
            for index in live.keys() - desk.state.open_elements(job):
                if host := live[index].host:
                    slots[host] = slots.get(host, 0) + (live[index].slots or 0)
    return slots
