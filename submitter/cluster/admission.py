"""Fits a plan to a cluster before anything is queued: sizes packs, places roles, and refuses what can never run."""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import islice
from statistics import fmean

from ..engine.scheduler import SchedulerEngine
from ..engine.site import Site
from ..errors import InputError
from ..planning.plan import Plan, PlannedNode, Resources
from ..planning.role_shares import rank_count, share_per_host
from ..store.driver import Warn
from ..store.earlier_runs import EarlierRuns
from .job_requests import with_default_queue

TARGET_JOB_S = 300.0
MAX_CHUNKS_PER_JOB = 1000
JOBS_WITHOUT_HISTORY = 100
RUNS_CONSULTED = 10


def admit(plan: Plan, work: str, engine: SchedulerEngine, site: Site | None, warn: Warn) -> Plan:
    """Return the plan as it will run at this site. `site` is None in a dry run that cannot reach the scheduler."""
    time_limits = [host.most_time_s for host in site.hosts if host.most_time_s] if site else []
    plan = choose_packs(plan, work, min(time_limits, default=None))
    nodes = [_place_roles(plan, node, engine, site, warn) if node.program.roles else node for node in plan.nodes]
    plan = replace(plan, nodes=nodes)
    if site and engine.options.check_hosts:
        _check_hosts(plan, engine, site)
    _warn_of_uneven_packs(plan, warn)
    return plan


def _place_roles(plan: Plan, node: PlannedNode, engine: SchedulerEngine, site: Site | None, warn: Warn) -> PlannedNode:
    """Spread a node's roles over the fewest hosts that hold them, but no fewer than it asks for."""
    max_hosts = rank_count(node) if engine.capabilities.spans_hosts else 1
    wanted = min(node.resources.hosts, max_hosts)
    if site is None or not engine.options.check_hosts:
        return share_per_host(node, wanted)
    max_hosts = min(max_hosts, len({host.name for host in site.hosts}))
    for hosts in (*range(wanted, max_hosts + 1), *range(min(wanted - 1, max_hosts), 0, -1)):
        placed = share_per_host(node, hosts)
        if len({host.name for host in site.suitable(_for_one_job(engine, placed))}) >= hosts:
            if hosts < wanted:
                warn(f"the roles of {node.name} run on {hosts} host{'s' * (hosts > 1)}, because no {wanted} suit them")
            return placed
    why = site.why_unsuitable(_for_one_job(engine, share_per_host(node, 1)))
    cause = f"its {rank_count(node)} processes fit on no {'set of hosts' if max_hosts > 1 else 'host'}. As one: {why}"
    raise InputError(
        cause, "Lower the roles' counts or levels.", file=plan.file or "", place=f"nodes.{node.name}.roles"
    )


def _check_hosts(plan: Plan, engine: SchedulerEngine, site: Site) -> None:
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


def _warn_of_uneven_packs(plan: Plan, warn: Warn) -> None:
    for node in plan.nodes:
        for partner in (plan.nodes[other] for other in node.needs_each):
            if partner.pack != node.pack:
                warn(
                    f"{node.name} (pack {node.pack}) waits for whole jobs of {partner.name} (pack {partner.pack}), "
                    "not chunk by chunk. Give both the same pack."
                )


def choose_packs(plan: Plan, work: str, max_time_s: int | None) -> Plan:
    """Choose the size of each `pack: "auto"` from the run times of earlier runs."""
    automatic = [position for position, node in enumerate(plan.nodes) if not node.pack]
    if not automatic:
        return plan
    seconds = _mean_seconds(work, plan.name, {plan.nodes[position].name for position in automatic})
    packs = [node.pack or _pack_size(node, seconds.get(node.name), max_time_s) for node in plan.nodes]
    # Nodes joined by needs_each run chunk by chunk only if they share boundaries.
    for group in _linked_groups(plan, automatic):
        fixed = [packs[position] for position in group if plan.nodes[position].pack]
        for position in group.intersection(automatic):
            packs[position] = min(fixed or [packs[member] for member in group])
    return replace(plan, nodes=[replace(node, pack=pack) for node, pack in zip(plan.nodes, packs, strict=True)])


def _pack_size(node: PlannedNode, seconds: float | None, max_time_s: int | None) -> int:
    if seconds is None:
        size = math.ceil(node.chunks.total / JOBS_WITHOUT_HISTORY) if node.chunks else 1
    else:
        size = int(TARGET_JOB_S / max(seconds, 0.001))
    if max_time_s and node.resources.time_s:
        size = min(size, max_time_s // node.resources.time_s)
    return max(1, min(size, MAX_CHUNKS_PER_JOB))


def _linked_groups(plan: Plan, automatic: list[int]) -> list[set[int]]:
    import networkx as nx

    graph: nx.Graph[int] = nx.Graph()
    for position, node in enumerate(plan.nodes):
        pairs = ((position, other) for other in node.needs_each)
        graph.add_edges_from(pair for pair in pairs if all(plan.nodes[end].pack != 1 for end in pair))
    return [group for group in nx.connected_components(graph) if group.intersection(automatic)]


def _mean_seconds(work: str, pipeline: str, names: set[str]) -> dict[str, float]:
    """Find how long these nodes' chunks took. Names are matched, not keys: a new parameter seldom changes that."""
    means: dict[str, float] = {}
    earlier = EarlierRuns(work)
    for folder, _ in islice((run for run in earlier if run[1].name == pipeline), RUNS_CONSULTED):
        for node in state.nodes if (state := earlier.load(folder)) else ():
            if node.results and node.planned.name in names - means.keys():
                means[node.planned.name] = fmean((a.ended or 0) - (a.started or 0) for a in node.results.values())
        if len(means) == len(names):
            break
    return means
