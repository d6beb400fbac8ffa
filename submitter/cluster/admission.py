"""Fits a plan to a cluster before anything is queued: sizes packs, places roles, and refuses what can never run."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from glob import has_magic
from itertools import islice
from statistics import fmean

from ..engine.scheduler import SchedulerEngine
from ..engine.site import Site
from ..errors import InputError, QueueFull
from ..names import some_of
from ..planning.bundles import BundleKind, largest
from ..planning.chunks import link_to
from ..planning.plan import Plan, PlannedNode
from ..planning.queues import Route
from ..planning.resources import Resources
from ..planning.role_shares import rank_count, share_per_host
from ..spec.units import format_time
from ..store.driver import Warn
from ..store.earlier_runs import EarlierRuns
from ..store.grace import default_grace_s, stops_within_s
from .routing import Router, refusal_in_short, working_time_s

TARGET_JOB_S = 300.0
MAX_CHUNKS_PER_JOB = 1000
JOBS_WITHOUT_HISTORY = 100
RUNS_CONSULTED = 10
CHANGE_THE_NODE = "Change the node's levels or resources, or the site profile."


def admit(plan: Plan, work: str, engine: SchedulerEngine, site: Site | None, warn: Warn) -> Plan:
    """Return the plan as it will run at this site. `site` is None in a dry run that cannot reach the scheduler."""
    time_limits = [host.most_time_s for host in site.hosts if host.most_time_s] if site else []
    plan = choose_packs(plan, work, min(time_limits, default=None))
    router = Router(plan, engine, site)
    check = _HostCheck(router, engine, plan, work, warn)
    placed = (check.place_roles(node) if rank_count(node) else node for node in plan.nodes)
    plan = replace(plan, nodes=[_with_time_limit(node, router) if node.program.checkpoint else node for node in placed])
    distinct: dict[tuple[Resources, str], PlannedNode] = {}
    for node in plan.requests():
        if distinct.setdefault((node.job_resources, repr(node.options)), node) is node:
            check.refuse_if_it_cannot_run(node)
    plan = replace(plan, bundles=[_fit_bundles(plan, kind, router) for kind in range(len(plan.bundles))])
    _warn_of_uneven_packs(plan, warn)
    _warn_of_short_follow_ups(router.follow_up_placements()[0].time_s, engine.options.grace_s, work, warn)
    if site and not site.hosts and (nodes := [node.name for node in plan.nodes if _needs_host_list(node.resources)]):
        warn(f"the scheduler lists no hosts, so host patterns and min_host_memory may be ignored: {some_of(nodes)}")
    return plan


def check_update(plan: Plan, updated: Sequence[PlannedNode], work: str, engine: SchedulerEngine, warn: Warn) -> None:
    """Refuse new resources that cannot run, while the jobs that they would replace are still in the queue."""
    router = Router(plan, engine, engine.site())
    check = _HostCheck(router, engine, replace(plan, file=None), work, warn)
    for node in updated:
        check.refuse_if_it_cannot_run(node, "Ask for less, or name another queue.")
        routes = router.routes(node, node.job_resources) if engine.capabilities.verifies else []
        refusals = [router.try_job(route, work) for route in routes]
        if refusals and refusals[0] and all(refusal and type(refusal) is not QueueFull for refusal in refusals):
            raise InputError(f"the scheduler would refuse it: {refusal_in_short(refusals[0])}")


def _fit_bundles(plan: Plan, index: int, router: Router) -> BundleKind:
    """Cut a kind of bundle down to the largest that some host can run."""
    kind = plan.bundles[index]
    options = [
        kind.on_route(route, plan.queue_rules).within(host.slots, host.gpus, host.memory_mb, host.most_time_s)
        for route in router.routes(plan.bundle_node(index), kind.smallest)
        for host in router.hosts(replace(route.resources, time_s=None))
    ]
    return largest(options) if options else kind


def _with_time_limit(node: PlannedNode, router: Router) -> PlannedNode:
    """Give a node with `checkpoint` and no time its queue's limit, so that its runner knows when to signal."""
    route = router.route(node, node.resources)
    time_s = route.resources.time_s or router.limits(replace(node, resources=route.resources))[1]
    return replace(node, resources=replace(node.resources, time_s=time_s))


def _needs_host_list(resources: Resources) -> bool:
    return bool(resources.min_host_memory_mb) or any(map(has_magic, resources.exclude_hosts))


class _HostCheck:
    """Explains why a node cannot run, sooner and better than the scheduler would. The scheduler has the last word."""

    def __init__(self, router: Router, engine: SchedulerEngine, plan: Plan, work: str, warn: Warn) -> None:
        self._router, self._capabilities, self._work, self._warn = router, engine.capabilities, work, warn
        self._file, self._qos = plan.file or "", plan.queue_rules.qos
        self._site = router.site if router.site and router.site.hosts and engine.options.check_hosts else None

    def _route(self, node: PlannedNode) -> Route:
        return self._router.route(node, node.job_resources)

    def place_roles(self, node: PlannedNode) -> PlannedNode:
        """Spread a node's roles or MPI ranks over the fewest hosts that hold them, but no fewer than it asks for."""
        max_hosts = rank_count(node) if self._capabilities.spans_hosts else 1
        wanted, site = min(node.resources.hosts, max_hosts), self._site
        what, key = ("ranks", "mpi") if node.program.mpi else ("roles", "roles")
        if site is None:
            return share_per_host(node, wanted)
        max_hosts = min(max_hosts, len({host.name for host in site.hosts}))
        for hosts in (*range(wanted, max_hosts + 1), *range(min(wanted - 1, max_hosts), 0, -1)):
            placed = share_per_host(node, hosts)
            if len({host.name for host in site.suitable(self._route(placed).resources)}) >= hosts:
                if hosts < wanted:
                    plural = "s" * (hosts > 1)
                    self._warn(f"the {what} of {node.name} run on {hosts} host{plural}, because no {wanted} suit them")
                return placed
        why = site.why_unsuitable(self._route(share_per_host(node, 1)).resources)
        where = "set of hosts" if max_hosts > 1 else "host"
        cause = f"its {rank_count(node)} processes fit on no {where}. As one: {why}"
        placed = share_per_host(node, wanted)
        self._refuse_unless_accepted(placed, cause, f"Lower the {what}' counts or levels.", f"nodes.{node.name}.{key}")
        return placed

    def refuse_if_it_cannot_run(self, node: PlannedNode, remedy: str = CHANGE_THE_NODE) -> None:
        route, place = self._route(node), f"nodes.{node.name}"
        kind, count = "batch" if node.program.batch else "pack", node.chunks_per_job
        remedy += f" A {kind} of {count} gets {count} times the time." if count > 1 else ""
        remedy += " With `checkpoint`, `time` is the limit for one start." if node.program.checkpoint else ""
        if self._site and (why := self._site.why_unsuitable(route.resources)):
            self._refuse_unless_accepted(node, why, remedy, place)
        elif route.max_time_s and (route.resources.time_s or 0) > route.max_time_s:
            why = f"the profile says that its queue or QOS allows only {format_time(route.max_time_s)}"
            longer = [
                name for name, limits in self._qos.items() if limits.allow(replace(route.resources, slots=(1, 1)))
            ]
            remedy = (
                f"The QOS {some_of(longer, 3)} allows it: put `qos: {longer[0]}` in its `options`."
                if longer
                else remedy
            )
            self._warn(f"{node.name} may never start: {why}. {remedy}")

    def _refuse_unless_accepted(self, node: PlannedNode, cause: str, remedy: str, place: str) -> None:
        """A submit filter, a directive or a dropped one can make a request run that seems to fit no host."""
        if self._capabilities.verifies:
            refusal = self._router.try_job(self._route(node), self._work)
            if refusal is None or type(refusal) is QueueFull:
                return
            remedy += f"\n  The scheduler would not run it either: {refusal_in_short(refusal)}"
        raise InputError(cause, remedy, file=self._file, place=place)


def _warn_of_short_follow_ups(time_s: int | None, grace_s: float | None, work: str, warn: Warn) -> None:
    wait_s = stops_within_s(default_grace_s(work) if grace_s is None else grace_s)
    if time_s and working_time_s(time_s) < 1.5 * wait_s:
        warn(
            f"follow-up jobs get only {format_time(time_s)}, and must wait {format_time(wait_s)} for a lost task "
            "before they can retry it. Give them more with `options.follow_up`, or keep `submit wait` running."
        )


def _warn_of_uneven_packs(plan: Plan, warn: Warn) -> None:
    for node in plan.nodes:
        is_by_item = node.rule or (node.chunks and node.chunks.links)
        for partner in (
            () if is_by_item or plan.bundle_for(node) is not None else (plan.nodes[other] for other in node.needs_each)
        ):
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
        pairs = ((position, other) for other in node.needs_each if link_to(node.chunks, plan.nodes[other].name) is None)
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
