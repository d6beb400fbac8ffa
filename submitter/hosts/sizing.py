"""Chooses memory, time and retries for a graph with `adapt_requests`, whose users cannot say what each node needs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from statistics import median_low
from typing import NamedTuple

from ..api.run import Run
from ..cluster.routing import Router
from ..engine import UNKNOWN_MEMORY_MB, MachineEngine
from ..errors import QueueFull, SchedulerError, StorageError
from ..planning.node_builder import resources_for
from ..planning.plan import Plan, PlannedNode
from ..planning.queues import Limits
from ..planning.resources import lowest
from ..registry import load_plugin
from ..spec.profile import Profile
from .graph import HostNode

GB = 1024
DEFAULT_RETRIES = 3
LONG_TIME_S = 12 * 3600
RUNS_CONSULTED = 10
"""Each run passes on what it knew, so more than the last is needed only for runs that were live together."""


class Share(NamedTuple):
    """A level's part of a typical host's memory, and its bounds."""

    fraction: float
    min_mb: int
    max_mb: int


SHARES = {
    "normal": Share(1 / 16, 4 * GB, 8 * GB),
    "intensive": Share(1 / 2, 16 * GB, 64 * GB),
    "extreme": Share(1, 32 * GB, 128 * GB),
}


def with_adapted_requests(plan: Plan, nodes: Sequence[HostNode], profile: Profile, work: str, *, verify: bool) -> Plan:
    """Size each node's memory and time, and retry the failures that are not the node's own.

    With `verify`, the scheduler is asked whether it would take each figure, which writes a test script.
    """
    by_name, raised = {node.name: node for node in nodes}, _raised_memory(work)
    sizer = _Sizer(plan, profile, work, verify)

    def adapt(planned: PlannedNode) -> PlannedNode:
        if (node := by_name.get(planned.name)) is None:
            # It waits for another run, perhaps for longer than the site's default time.
            return replace(planned, retries=DEFAULT_RETRIES, retry_on=("lost", "timeout"))
        if not node.has_work:
            return planned
        # A time that the profile gives the node guards against a hang. The site's default is only a guess.
        reasons = ("out_of_memory", "lost", *(() if planned.resources.time_s else ("timeout",)))
        planned = replace(planned, resources=replace(planned.resources, time_s=sizer.time_s(node, planned)))
        raised_mb = raised.get((node.name, planned.resources.memory_mb))
        planned = _with_memory(planned, sizer.memory_mb(node, planned, raised_mb))
        for_type = profile.file.node_types.get(node.type or "")
        if for_type and for_type.retries is not None:
            return planned
        return replace(planned, retries=DEFAULT_RETRIES, retry_on=reasons)

    memory = {
        "raised_memory": [[*key, memory_mb] for key, memory_mb in raised.items()],
        "profile_memory_mb": {node.name: node.resources.memory_mb for node in plan.nodes},
    }
    return replace(plan, nodes=list(map(adapt, plan.nodes)), metadata={**plan.metadata, **memory})


def _with_memory(node: PlannedNode, memory_mb: int | None) -> PlannedNode:
    return replace(node, resources=replace(node.resources, memory_mb=memory_mb))


def _raised_memory(work: str) -> dict[tuple[str, int | None], int]:
    """What nodes were given after they ran out of memory, or would have been given next.

    The key is a node's name and the profile's figure for it, so that a new figure in the profile is tried as it is.
    """
    raised: dict[tuple[str, int | None], int] = {}
    for run in islice((run for run in Run.all(work=work) if "raised_memory" in run.metadata), RUNS_CONSULTED):
        found = list(run.metadata["raised_memory"])
        with suppress(StorageError):
            for name, node in run.status().nodes.items():
                # Reading the latest attempts makes a run that has succeeded read its journals.
                for attempts in map(node.attempts, node.latest_attempts):
                    sized = [attempt for attempt in attempts if attempt.memory_mb]
                    if sized and any(attempt.reason == "out_of_memory" for attempt in attempts):
                        memory_mb = (sized[-1].memory_mb or 0) * (2 if sized[-1].reason == "out_of_memory" else 1)
                        found.append([name, run.metadata["profile_memory_mb"][name], memory_mb])
        for name, profile_mb, memory_mb in found:
            raised[name, profile_mb] = max(memory_mb, raised.get((name, profile_mb), 0))
    return raised


class _Sizer:
    """Works out a node's memory and time from this machine, or from a cluster's hosts and queues."""

    def __init__(self, plan: Plan, profile: Profile, work: str, verify: bool) -> None:
        self._plan, self._levels, self._work = plan, profile.file.levels, work
        self._machine_mb: int | None = None
        self._router: Router | None = None
        self._verifies = False
        self._refusals: dict[str, bool] = {}
        self._engine = engine = load_plugin("engine", plan.engine)(plan.options)
        if isinstance(engine, MachineEngine):
            self._machine_mb = engine.machine().memory_mb
            return
        site = None
        # A plan can be made without the scheduler. A submission reports the error later.
        with suppress(SchedulerError):
            site = engine.site() if engine.options.check_hosts else None
        self._router = Router(plan, engine, site)
        self._verifies = verify and site is not None and engine.capabilities.verifies

    def time_s(self, node: HostNode, planned: PlannedNode) -> int | None:
        """Give an intensive node that has no time enough to pass over a short queue, if there is a longer one."""
        given_s = planned.resources.time_s
        is_intensive = not {"intensive", "extreme"}.isdisjoint((node.cpu, node.ram, node.gpu, node.memory_level))
        if given_s or planned.preset_time_s or not is_intensive or self._router is None:
            return given_s
        first_limit_s = self._router.route(planned, planned.resources).max_time_s
        limits_s = (self._router.limits(planned)[1], self._plan.ceiling_time_s)
        wanted_s = lowest(self._plan.queue_rules.default_time_s or LONG_TIME_S, *limits_s)
        return wanted_s if first_limit_s and wanted_s and wanted_s > first_limit_s else None

    def memory_mb(self, node: HostNode, planned: PlannedNode, raised_mb: int | None) -> int | None:
        """Size the node's level to the hosts, unless the profile has a figure of its own. Never go below that."""
        given_mb, (sizes, limit_mb) = planned.resources.memory_mb, self._hosts_and_limit(planned)
        if UNKNOWN_MEMORY_MB in sizes:
            return given_mb  # The site does not schedule by memory.
        wanted_mb, level = given_mb, node.memory_level or node.ram
        if "memory" not in planned.resources.outright and level in SHARES:
            wanted_mb = resources_for(self._levels, node.cpu, level, node.gpu).memory_mb
            if wanted_mb in (None, resources_for(None, node.cpu, level, node.gpu).memory_mb):
                fraction, min_mb, max_mb = SHARES[level]
                wanted_mb = max(min_mb, min(max_mb, int(fraction * median_low(sizes or [0])) // GB * GB))
        wanted_mb = max(wanted_mb or 0, raised_mb or 0)
        wanted_mb = min(wanted_mb, lowest(limit_mb, self._plan.ceiling_memory_mb) or wanted_mb)
        return self._accepted(planned, wanted_mb) if wanted_mb > (given_mb or 0) else given_mb

    def _hosts_and_limit(self, planned: PlannedNode) -> tuple[list[int], int | None]:
        """The memory of each host that the node may use, and the most that it can have on any."""
        if self._router is None:
            return [self._machine_mb or 0], self._machine_mb
        rules, sizes, limits = self._plan.queue_rules, dict[str, int](), list[int | None]()
        for route in self._router.routes(planned, planned.resources):
            hosts = self._router.hosts(route.resources)
            hosts = [host for host in hosts if host.is_up] or hosts
            sizes |= {host.name: host.memory_mb for host in hosts}
            if hosts or not (self._router.site and self._router.site.hosts):
                queue = rules.queues.get(route.resources.queue or "", Limits())
                qos = rules.qos.get(_qos(route.options, self._plan.options), Limits())
                limits.append(
                    lowest(max(map(self._engine.max_memory_mb, hosts), default=None), queue.memory_mb, qos.memory_mb)
                )
        return list(sizes.values()), max(filter(None, limits)) if limits and all(limits) else None

    def _accepted(self, planned: PlannedNode, memory_mb: int) -> int | None:
        """Halve our own figure until the scheduler would take it. A site can have limits that it does not list."""
        given_mb = planned.resources.memory_mb
        if not self._is_refused(_with_memory(planned, memory_mb)) or self._is_refused(planned):
            return memory_mb
        while (memory_mb := memory_mb // 2) > (given_mb or GB):
            if not self._is_refused(_with_memory(planned, memory_mb)):
                return memory_mb
        return given_mb

    def _is_refused(self, planned: PlannedNode) -> bool:
        if self._router is None or not self._verifies:
            return False
        if (key := repr(planned.resources)) not in self._refusals:
            refusal = self._router.try_job(self._router.route(planned, planned.resources), self._work)
            self._refusals[key] = refusal is not None and type(refusal) is not QueueFull
        return self._refusals[key]


def _qos(*options: Mapping[str, object]) -> str:
    return next((str(entry["qos"]) for entry in options if entry.get("qos")), "")
