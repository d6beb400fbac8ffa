"""Slot ranges on a scheduler that has none: a job is queued at its minimum, and grown once it is ready."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..engine.site import Site
from ..planning.plan import Resources
from ..store.jobs import Job
from ..store.outlook import NodeOutlook, is_ready
from ..store.run_state import RunState

MAX_ELEMENTS_GROWN = 256
"""A larger array would hardly ever fit at more than its minimum."""


class Demand(NamedTuple):
    job: int
    resources: Resources
    tasks: int


def is_elastic(state: RunState, position: int) -> bool:
    node = state.nodes[position]
    elements = -(-(node.total - len(node.results)) // node.planned.pack)
    # Elements behind a throttle start long after they were sized.
    fits_at_once = 0 < elements <= min(MAX_ELEMENTS_GROWN, node.planned.max_parallel or elements)
    return fits_at_once and node.planned.resources.slots[0] < node.planned.resources.slots[1]


def ready_elements(state: RunState, outlooks: list[NodeOutlook], job: Job, elements: Iterable[int]) -> list[int]:
    return [index for index in elements if all(is_ready(state, outlooks, job.node, c) for c in job.elements[index])]


def choose_slots(demands: Sequence[Demand], site: Site, soon_free: dict[str, int]) -> dict[int, int]:
    """For each job, the most slots at which all of its tasks start now, and no other job's minimum has to wait."""
    free = {host.name: host.free_slots + soon_free.get(host.name, 0) for host in site.hosts}
    hosts = {
        demand.job: list(dict.fromkeys(host.name for host in site.suitable(demand.resources))) for demand in demands
    }
    placed = {
        demand.job: _place(free, hosts[demand.job], demand.tasks, demand.resources.slots[0]) for demand in demands
    }
    chosen = {}
    for demand in demands:
        least, most = demand.resources.slots
        chosen[demand.job] = least
        if least == most or len(placed[demand.job]) < demand.tasks:
            continue
        for name in placed[demand.job]:
            free[name] += least
        most = min(most, max(free[name] for name in hosts[demand.job]))
        for slots in range(most, least - 1, -1):
            if sum(free[name] // slots for name in hosts[demand.job]) >= demand.tasks:
                chosen[demand.job] = slots
                _place(free, hosts[demand.job], demand.tasks, slots)
                break
    return chosen


def _place(free: dict[str, int], hosts: list[str], tasks: int, slots: int) -> list[str]:
    """Takes slots from `free`, and returns a host for each task that fits."""
    placed: list[str] = []
    for name in sorted(hosts, key=free.__getitem__):
        count = min(tasks - len(placed), free[name] // slots)
        free[name] -= count * slots
        placed += [name] * count
    return placed
