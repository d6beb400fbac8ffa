"""Works out the resources that a node with roles or MPI ranks needs on each host."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from .plan import PlannedNode
from .program import Mpi, Role, spread
from .resources import Resources

# GPUs are enforced if any role sets them, and memory if all do. Slots never are, as roles may share cores.
_ENFORCED = (("gpus", any), ("memory", all))


def with_role_resources(node: PlannedNode, requests: Sequence[Resources], hosts: int) -> PlannedNode:
    """Give each role its request. The roles share one allocation, so every host must meet all their constraints."""

    def union(key: str) -> tuple[str, ...]:
        return tuple(sorted({entry for request in requests for entry in getattr(request, key)}))

    roles = [
        role._replace(slots=request.slots[0], gpus=request.gpus[0], memory_mb=request.memory_mb or 0)
        for role, request in zip(node.program.roles, requests, strict=True)
    ]
    constraints = Resources(
        time_s=max(request.time_s or 0 for request in requests) or None,
        features=union("features"),
        exclude_hosts=union("exclude_hosts"),
        min_host_memory_mb=max(request.min_host_memory_mb or 0 for request in requests) or None,
        queue=next((r.queue for r in sorted(requests, key=lambda r: -r.gpus[0]) if r.queue), None),
        licenses=union("licenses"),
        outright=tuple(key for key, test in _ENFORCED if test(key in request.outright for request in requests)),
    )
    return share_per_host(replace(node, program=node.program._replace(roles=roles), resources=constraints), hosts)


def with_mpi_resources(node: PlannedNode, ranks: int, hosts: int, launcher: Sequence[str]) -> PlannedNode:
    """Give each rank the minimum of the node's request."""
    each = node.resources
    mpi = Mpi(ranks, each.slots[0], each.gpus[0], each.memory_mb or 0, launcher)
    resources = replace(each, outright=tuple(key for key in each.outright if key != "slots"))
    return share_per_host(replace(node, program=node.program._replace(mpi=mpi), resources=resources), hosts)


def rank_count(node: PlannedNode) -> int:
    """How many processes of the node run together, if it has roles or `mpi`. Otherwise 0."""
    return Mpi(*node.program.mpi).ranks if node.program.mpi else sum(Role(*row).ranks for row in node.program.roles)


def share_per_host(node: PlannedNode, hosts: int) -> PlannedNode:
    """Spread the node's ranks over `hosts` hosts, and request for each host what the busiest one needs."""
    hosts = min(hosts, rank_count(node))
    if node.program.mpi:
        ranks, *amounts, _ = node.program.mpi
        slots, gpus, memory_mb = (-(-ranks // hosts) * amount for amount in amounts)
    else:
        shares = spread([Role(*row) for row in node.program.roles], hosts)
        keys = ("slots", "gpus", "memory_mb")
        slots, gpus, memory_mb = (max(sum(getattr(role, key) for role, _ in s) for s in shares) for key in keys)
    resources = replace(
        node.resources, slots=(slots, slots), gpus=(gpus, gpus), memory_mb=memory_mb or None, hosts=hosts
    )
    return replace(node, resources=resources)
