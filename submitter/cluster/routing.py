"""Decides where at a site each job goes, and asks the scheduler whether it would take such a job."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

from ..engine.scheduler import JobRequest, SchedulerEngine
from ..engine.site import Host, Site
from ..errors import SchedulerError, SchedulerUnreachable
from ..planning.plan import Plan, PlannedNode
from ..planning.queues import Limits, Route
from ..planning.resources import Resources, lowest
from ..store import files
from ..store.layout import RunFolder

FOLLOW_UP_MEMORY_MB = 500
FOLLOW_UP_TIMES_S = (600, 300)
"""The second is for a site that refuses the first."""
HANDOVER_S = 60
MAX_OTHER_QUEUES = 4
FOLLOW_UP_REMEDY = (
    "Say where small jobs may go under `options.follow_up` in the profile: it takes queue, qos, account, time, "
    "memory, gpus and directives."
)
DOCTOR_HINT = "`submit doctor` looks for the profile line that cures it."


class FollowUpPlacement(NamedTuple):
    """One way to submit a follow-up job. These are fields of `Job`."""

    queue: str | None
    time_s: int | None
    overrides: dict[str, Any]


class Router:
    """`site` is None in a dry run that cannot reach the scheduler."""

    def __init__(self, plan: Plan, engine: SchedulerEngine, site: Site | None) -> None:
        self._plan, self._engine, self.site = plan, engine, site
        self._settings: Mapping[str, Any] = engine.options.follow_up
        self._refused_queues: dict[str, set[str | None]] = {}
        self._suitable: dict[Resources, list[Host]] = {}

    def hosts(self, resources: Resources) -> list[Host]:
        # A site can have ten thousand hosts, and a run thousands of jobs that ask for the same.
        if resources not in self._suitable:
            self._suitable[resources] = self.site.suitable(resources) if self.site else []
        return self._suitable[resources]

    def routes(self, node: PlannedNode, resources: Resources) -> list[Route]:
        return self._plan.routes(node, replace(resources, queue=resources.queue or self._engine.options.queue))

    def route(self, node: PlannedNode, resources: Resources) -> Route:
        """Choose the first of the profile's queues that fits a job, has a host for it, and has not refused the node."""
        routes = self._open_routes(node, resources) or self.routes(node, resources)
        return next((route for route in routes if self.hosts(route.resources)), routes[0])

    def _open_routes(self, node: PlannedNode, resources: Resources) -> list[Route]:
        routes = self.routes(node, resources)
        if not (refused := self._refused_queues.get(node.name)):
            return routes
        if not (resources.queue or self._engine.options.queue):
            # A directive or a variable may ask for a GPU that the node itself does not.
            with_gpu = self.routes(node, replace(resources, gpus=(1, 1))) if not resources.gpus[0] else []
            routes += [route._replace(resources=replace(route.resources, gpus=resources.gpus)) for route in with_gpu]
        return [route for route in routes if route.resources.queue not in refused]

    def has_other_queue(self, node: PlannedNode, resources: Resources) -> bool:
        """Note that the queue chosen for such a job has refused it, and return whether another is left to try."""
        self._refused_queues.setdefault(node.name, set()).add(self.route(node, resources).resources.queue)
        return any(route.resources.queue for route in self._open_routes(node, resources))

    def limits(self, node: PlannedNode) -> tuple[int | None, int | None]:
        """The most memory and time that a job of this node can have, in any queue that it may go to."""
        memory_mb, times_s = 0, []
        for route in self.routes(node, node.resources):
            hosts = self.hosts(route.resources)
            memory_mb = max([memory_mb, *map(self._engine.max_memory_mb, hosts)])
            times_s.append(lowest(route.max_time_s, _max_time_s(hosts)))
        return memory_mb or None, max(filter(None, times_s)) if all(times_s) else None

    def follow_up_placements(self) -> list[FollowUpPlacement]:
        """List the ways to submit a follow-up job, best first. The first that the scheduler accepts is used."""
        rules, placements = self._plan.queue_rules, []
        times_s: tuple[int | None, ...] = FOLLOW_UP_TIMES_S
        if self._plan.final_argv:
            # The `finally` command runs in a follow-up job, so that gets the time of a node which gives none.
            times_s = (self._plan.follow_up.time_s or rules.default_time_s, *times_s)
        if "time" in self._settings:
            times_s = (self._settings["time"],)
        for time_s, options in product(times_s, self._follow_up_options()):
            for queue in self._follow_up_queues(time_s):
                overrides = self._differing({**options, **rules.queues.get(queue or "", Limits()).options})
                qos = rules.qos.get(overrides.get("qos", self._plan.options.get("qos")) or "", Limits())
                allowed_s = time_s and lowest(time_s, self._time_allowed_in(queue), qos.time_s)
                placements.append(FollowUpPlacement(queue, self._settings.get("time") or allowed_s, overrides))
        # Last, as a task would go. On a cluster that has only GPU jobs, a directive may be what gets it in.
        as_task = self._differing({**self._follow_up_options()[0], "directives": self._engine.options.directives})
        if list(self._engine.options.directives) != list(self._engine.follow_up_directives()):
            placements.append(
                placements[0]._replace(queue=self._settings.get("queue", self._own_queue), overrides=as_task)
            )
        return [entry for index, entry in enumerate(placements) if entry not in placements[:index]]

    def _differing(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Apply `options.follow_up`, and keep the values that are not the profile's anyway."""
        chosen = {
            **options,
            **{key: self._settings[key] for key in ("account", "qos", "setup") if key in self._settings},
        }
        profile = vars(self._engine.options)
        return {
            key: value for key, value in chosen.items() if key in profile and (value or None) != (profile[key] or None)
        }

    def _follow_up_options(self) -> list[dict[str, Any]]:
        """The account, QOS and reservation to try: those of the whole run, those of one node, and none."""
        profile = self._engine.options
        of_nodes = [{k: v for k, v in node.options.items() if isinstance(v, str)} for node in self._plan.nodes]
        first = next(filter(None, of_nodes), {})
        # A node's QOS is used only if the others are refused: it may allow few jobs, or short ones.
        common = {k: v for k, v in first.items() if k != "qos" and all(other.get(k) == v for other in of_nodes)}
        # At a site with no default account, the follow-up has to be charged somewhere.
        account = profile.account or next((options["account"] for options in of_nodes if "account" in options), None)
        usual = {**common, "account": account, "directives": self._engine.follow_up_directives()}
        return [usual, {**usual, **first}, {**usual, "qos": None, "reservation": None}]

    @property
    def _own_queue(self) -> str | None:
        return self._plan.follow_up.queue or self._engine.options.queue

    def _small_job_hosts(self, queue: str | None) -> list[Host]:
        return [host for host in self.hosts(self._small_job(queue)) if host.is_up]

    def _time_allowed_in(self, queue: str | None) -> int | None:
        listed = self._plan.queue_rules.queues.get(queue or "", Limits())
        return lowest(listed.time_s, _max_time_s(self._small_job_hosts(queue)))

    def _small_job(self, queue: str | None) -> Resources:
        gpus = self._settings.get("gpus", 0)
        return replace(
            self._plan.follow_up, slots=(1, 1), gpus=(gpus, gpus), memory_mb=None, time_s=None, queue=queue, licenses=()
        )

    def _follow_up_queues(self, time_s: int | None) -> list[str | None]:
        """Order the queues by how well they suit a small job of this time. None is the scheduler's default."""
        if "queue" in self._settings:
            return [self._settings["queue"]]
        listed = self._plan.queue_rules.queues
        usual: list[str | None] = list(dict.fromkeys([self._own_queue or next(iter(listed), None), None]))
        others = [queue for queue in listed or (self.site.queues if self.site else ()) if queue not in usual]

        def rank(queue: str | None) -> tuple[int, float]:
            hosts = self._small_job_hosts(queue)
            is_plain = any(not host.is_exclusive and not host.gpus for host in hosts)
            if not hosts or listed.get(queue or "", Limits()).min_gpus > self._settings.get("gpus", 0):
                return 6, 0
            allowed_s = self._time_allowed_in(queue) or math.inf
            if is_plain and allowed_s < (time_s or 0):
                return 3, -allowed_s
            if queue not in usual:
                return 2 if is_plain else 5, allowed_s
            return 0 if is_plain else 4 if all(host.is_exclusive for host in hosts) else 1, 0

        return sorted([*usual, *sorted(others, key=rank)[:MAX_OTHER_QUEUES]], key=rank)

    def follow_up_resources(self, placement: FollowUpPlacement, chunks: int = 0) -> Resources:
        memory_mb = self._settings.get("memory") or FOLLOW_UP_MEMORY_MB + chunks // 500
        return replace(self._small_job(placement.queue), memory_mb=memory_mb, time_s=placement.time_s)

    def follow_up_node_options(self, placement: FollowUpPlacement) -> Any:
        account = placement.overrides.get("account") or self._engine.options.account
        return self._engine.NodeOptions(account=account, directives=self._settings.get("directives", ()))

    def try_job(self, route: Route, work: str) -> SchedulerError | None:
        """Return the scheduler's refusal of one such job, or None if it would run it. It needs `verifies`."""
        return self._verify(work, route.resources, size=1, options=self._engine.NodeOptions(**route.options))

    def try_follow_up(self, placement: FollowUpPlacement, work: str) -> SchedulerError | None:
        options = self.follow_up_node_options(placement)
        return self._verify(work, self.follow_up_resources(placement), options=options, overrides=placement.overrides)

    def _verify(self, work: str, resources: Resources, **fields: Any) -> SchedulerError | None:
        import tempfile

        # Some sites take jobs only from certain file systems, so the script goes where the run's own will.
        while not os.path.isdir(work):
            work = os.path.dirname(work)
        with tempfile.TemporaryDirectory(prefix=".submit-test-", dir=work) as path:
            folder, name = RunFolder(path), "dag-submitter.test"
            request = JobRequest(0, name, name, folder, ["true"], resources, site=self.site, **fields)
            submission = self._engine.prepare(request, {})
            os.mkdir(folder.jobs)
            for file, text in submission.files.items():
                files.replace(file, text, mode=0o777)
            try:
                self._engine.verify(request, submission)
            except SchedulerUnreachable:
                raise
            except SchedulerError as refusal:
                return refusal
        return None


def working_time_s(limit_s: int) -> int:
    """How long a follow-up job works. It stops early, or the guard job that waits for it would time out with it."""
    return max(1, limit_s // 2, limit_s - HANDOVER_S)


def refusal_in_short(refusal: SchedulerError) -> str:
    """The scheduler's own words on one line, without the command that they answer."""
    command, *output = str(refusal).splitlines()
    return "; ".join(line.strip() for line in output) or command


def _max_time_s(hosts: list[Host]) -> int | None:
    limits = [host.most_time_s for host in hosts]
    return max(filter(None, limits)) if limits and all(limits) else None
