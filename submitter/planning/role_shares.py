"""What a node with roles asks of each host."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from .plan import PlannedNode, Resources
from .program import Role, spread


def combined(each: Sequence[Resources], hosts: int) -> Resources:
    """Every host meets every role's constraints, since they share one allocation. `share_per_host` adds the amounts."""

    def union(key: str) -> tuple[str, ...]:
        return tuple(sorted({entry for resources in each for entry in getattr(resources, key)}))

    return Resources(
        time_s=max(resources.time_s or 0 for resources in each) or None,
        features=union("features"),
        exclude_hosts=union("exclude_hosts"),
        min_host_memory_mb=max(resources.min_host_memory_mb or 0 for resources in each) or None,
        queue=next((r.queue for r in sorted(each, key=lambda r: -r.gpus[0]) if r.queue), None),
        licenses=union("licenses"),
        # On one machine roles may share cores, and memory is enforced only if every role's was given.
        outright=tuple(key for key, test in (("gpus", any), ("memory", all)) if test(key in r.outright for r in each)),
        hosts=hosts,
    )


def rank_count(node: PlannedNode) -> int:
    return sum(Role(*row).ranks for row in node.program.roles)


def share_per_host(node: PlannedNode, hosts: int) -> PlannedNode:
    hosts = min(hosts, rank_count(node))
    shares = spread([Role(*row) for row in node.program.roles], hosts)
    slots, gpus, memory_mb = (
        max(sum(getattr(role, key) for role, _ in share) for share in shares) for key in ("slots", "gpus", "memory_mb")
    )
    resources = replace(
        node.resources, slots=(slots, slots), gpus=(gpus, gpus), memory_mb=memory_mb or None, hosts=hosts
    )
    return replace(node, resources=resources)
