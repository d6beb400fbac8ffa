"""Refuses, before anything is queued, what a cluster could never run."""

from __future__ import annotations

from dataclasses import replace

from ..engine.scheduler import SchedulerEngine
from ..engine.site import Site
from ..errors import InputError
from ..planning.plan import Plan, PlannedNode, Resources
from ..planning.role_shares import rank_count, share_per_host
from ..store.driver import Warn
from .orders import with_default_queue


def place_roles(plan: Plan, engine: SchedulerEngine, site: Site | None, warn: Warn) -> Plan:
    """Spreads each node's roles over the fewest hosts that hold them, but no fewer than it asks for."""
    nodes = [_place(plan, node, engine, site, warn) if node.program.roles else node for node in plan.nodes]
    return replace(plan, nodes=nodes)


def _place(plan: Plan, node: PlannedNode, engine: SchedulerEngine, site: Site | None, warn: Warn) -> PlannedNode:
    most = rank_count(node) if engine.capabilities.spans_hosts else 1
    wanted = min(node.resources.hosts, most)
    if site is None or not engine.options.check_hosts:
        return share_per_host(node, wanted)
    most = min(most, len({host.name for host in site.hosts}))
    for hosts in (*range(wanted, most + 1), *range(min(wanted - 1, most), 0, -1)):
        placed = share_per_host(node, hosts)
        if len({host.name for host in site.suitable(_for_one_job(engine, placed))}) >= hosts:
            if hosts < wanted:
                warn(f"the roles of {node.name} run on {hosts} host{'s' * (hosts > 1)}, because no {wanted} suit them")
            return placed
    why = site.why_unsuitable(_for_one_job(engine, share_per_host(node, 1)))
    cause = f"its {rank_count(node)} processes fit on no {'set of hosts' if most > 1 else 'host'}. As one: {why}"
    raise InputError(
        cause, "Lower the roles' counts or levels.", file=plan.file or "", place=f"nodes.{node.name}.roles"
    )


def check_hosts(plan: Plan, engine: SchedulerEngine, site: Site) -> None:
    checked: set[Resources] = set()
    for node in plan.nodes:
        resources = _for_one_job(engine, node)
        if resources not in checked and not site.suitable(resources):
            remedy = "Change the node's levels or resources, or the site profile."
            remedy += f" A pack of {node.pack} gets {node.pack} times the time." if node.pack > 1 else ""
            raise InputError(site.why_unsuitable(resources), remedy, file=plan.file or "", place=f"nodes.{node.name}")
        checked.add(resources)


def _for_one_job(engine: SchedulerEngine, node: PlannedNode) -> Resources:
    resources = with_default_queue(engine, node.resources)
    chunks = min(node.pack, node.chunks.total) if node.chunks else node.pack
    return replace(resources, time_s=resources.time_s and resources.time_s * chunks)


def warn_of_uneven_packs(plan: Plan, warn: Warn) -> None:
    for node in plan.nodes:
        for partner in (plan.nodes[other] for other in node.needs_each):
            if partner.pack != node.pack:
                warn(
                    f"{node.name} (pack {node.pack}) waits for whole jobs of {partner.name} (pack {partner.pack}), "
                    "not chunk by chunk. Give both the same pack."
                )
