"""Turns recorded jobs into requests for the engine, and into the manifests that their runners read."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from ..engine.scheduler import JobRequest, SchedulerEngine
from ..engine.site import MAX_ELEMENTS, Site
from ..interpreter import module_command, runner_command
from ..names import slug
from ..planning.plan import PlannedNode
from ..planning.program import Checkpoint, Mpi, NodeManifest
from ..planning.queues import Route
from ..planning.resources import Resources, lowest
from ..runner.element import Advances, Awaited, JobManifest
from ..store import files, task_checks
from ..store.grace import default_grace_s
from ..store.layout import FORMAT
from ..store.ledger import Condition, Job
from ..store.node_state import NodeState
from ..store.readiness import Readiness, dependencies, is_done
from ..store.retries import counted_failures
from ..store.run_state import RunState
from ..store.task_values import linked_values
from .bad_hosts import HostRecord, hosts_used
from .routing import FollowUpPlacement, Router

MAX_ELEMENTS_GROWN = 256
"""A larger array would hardly ever fit at more than its minimum slots."""
RESIZING_ELEMENTS = 16
"""This many of an array's last elements resize the jobs that they release. They are the likeliest to end last."""


class NewJob(NamedTuple):
    job: Job
    awaited: Sequence[Awaited] = ()
    hides_failures: bool = False
    resize_after: Sequence[Sequence[tuple[int, int]]] = ()
    advances: Advances = "never"
    confirms: bool = False
    """This and the two before are as in `JobManifest`."""


class Awaits(NamedTuple):
    """A dependency on a job or, if `elements` has any, on those of its array elements."""

    condition: Condition
    job: int
    elements: tuple[int, ...] = ()


Relinks = dict[int, dict[tuple[Awaits, ...], list[int]]]
"""By job, and by all that they are to wait for: pending array elements."""


def hides_failures(readiness: Readiness, job: Job) -> bool:
    """Whether the job's packs exit 0 when only some chunks succeed, so that the dependents of those can start."""
    return readiness.state.plan.nodes[job.node].chunks_per_job > 1 and job.node in readiness.needed_by_chunk


def is_elastic(state: RunState, position: int) -> bool:
    """Whether a node's jobs are worth growing above their minimum slots."""
    node = state.nodes[position]
    of_chunks = (entry for chunk, entry in node.updates.items() if chunk is not None)
    if node.chunks and any("slots" in entry for entry in (*(node.chunks.resources or ()), *of_chunks)):
        return False
    elements = -(-(node.total - len(node.results)) // node.planned.chunks_per_job)
    # Elements behind a throttle start long after they were sized.
    fits_at_once = 0 < elements <= min(MAX_ELEMENTS_GROWN, node.planned.max_parallel or elements)
    return fits_at_once and node.planned.resources.slots[0] < node.planned.resources.slots[1]


class JobRequests:
    """Builds requests within the site's limits. The scheduler is asked for those only when they are needed."""

    def __init__(self, state: RunState, engine: SchedulerEngine, *, offline: bool = False) -> None:
        self._state, self._engine, self._offline = state, engine, offline
        self.capabilities = engine.capabilities
        self.learned_cap: int | None = None
        self.plain_nodes: set[int] = set()
        """Nodes whose job was refused when it was grown or kept off hosts. Their next ones are neither."""
        self.not_relinked: set[int] = set()
        """Jobs whose dependencies the scheduler has refused to change."""
        self.refused_bundles: set[int] = set()
        """The kinds of bundle of which the scheduler has refused one more."""
        self._nicenesses: tuple[int, list[int]] = (-1, [])
        self._ceilings: dict[tuple[str, Resources], tuple[int | None, int | None]] = {}

    @cached_property
    def site(self) -> Site | None:
        return None if self._offline else self._engine.site()

    @cached_property
    def router(self) -> Router:
        return Router(self._state.plan, self._engine, self.site)

    @cached_property
    def grace_s(self) -> float:
        chosen: float | None = self._engine.options.grace_s
        return default_grace_s(self._state.folder.work) if chosen is None else chosen

    @cached_property
    def max_elements(self) -> int:
        allowed = lowest(self._engine.options.max_array, self.site.most_elements if self.site else None)
        return min(allowed or 1000, MAX_ELEMENTS)

    @property
    def resizes(self) -> bool:
        return self.capabilities.slot_ranges == "resize" and self._engine.options.elastic

    @property
    def cap(self) -> int | None:
        """How many jobs may be queued, counting each array element."""
        return lowest(self._engine.options.max_queued, self.learned_cap)

    def ceilings(self, node: PlannedNode) -> tuple[int | None, int | None]:
        """The most memory and time that a retry of the node may ask for."""
        plan = self._state.plan
        if (key := (node.name, node.resources)) not in self._ceilings:
            memory_mb, time_s = self.router.limits(node)
            self._ceilings[key] = lowest(memory_mb, plan.ceiling_memory_mb), lowest(time_s, plan.ceiling_time_s)
        return self._ceilings[key]

    def route(self, job: Job) -> Route:
        """Where a work job goes and what it asks for, with the whole range of its slots."""
        route = self.router.route(self._state.planned_for(job), self._asked_by(job))
        return route._replace(resources=_avoiding(route.resources, job.avoid))

    def has_other_queue(self, refused: Job) -> bool:
        return self.router.has_other_queue(self._state.planned_for(refused), self._asked_by(refused))

    def _asked_by(self, job: Job) -> Resources:
        if job.kind == "bundle":
            most = self._state.plan.bundles[job.bundle].resources
            return replace(most, slots=(job.slots, job.slots), gpus=(job.gpus, job.gpus), memory_mb=job.memory_mb)
        return self._asked(self._state.planned_for(job), job.memory_mb, job.time_s, max(map(len, job.elements)))

    def _asked(self, node: PlannedNode, memory_mb: int | None, time_s: int | None, chunks: int) -> Resources:
        if time_s and time_s != node.resources.time_s:
            # A retry's raised time is cut to what the site allows. What the user asked for never is.
            time_s = max(
                lowest(time_s * chunks, self.router.limits(node)[1]) or 0, (node.resources.time_s or 0) * chunks
            )
        elif time_s:
            time_s *= chunks
        return replace(node.resources, memory_mb=memory_mb, time_s=time_s)

    def usable_hosts(self, position: int, chunk: int, memory_mb: int | None, time_s: int | None) -> set[str] | None:
        """The hosts that are known to be able to run a job with this chunk. None if only the scheduler can tell."""
        planned = (node := self._state.nodes[position]).planned_for(chunk)
        route = self.router.route(planned, self._asked(planned, memory_mb, time_s, planned.chunks_per_job))
        return self._usable_hosts(position, route, [node])

    def usable_hosts_for(self, bundle: Job) -> set[str] | None:
        return self._usable_hosts(bundle.node, self.route(bundle), self._state.nodes)

    def _usable_hosts(self, position: int, route: Route, nodes: Sequence[NodeState]) -> set[str] | None:
        if position in self.plain_nodes or "exclude_hosts" in self.capabilities.ignores:
            return set()
        hosts, is_limited = self.router.hosts(route.resources), self._engine.presets(route.options).limits_hosts
        if not hosts and self.capabilities.verifies and not is_limited:
            return None
        usable = {host.name for host in hosts if host.is_up}
        if hosts and not is_limited:
            return usable
        return {host for node in nodes for host in hosts_used(node) if host in usable or not hosts}

    def follow_ups(self, job: Job) -> Iterator[Job]:
        """Yield a follow-up job in each form to try, starting with the one that the scheduler last accepted."""
        placements = self.router.follow_up_placements()
        if (last := self.last_follow_up_placement()) is not None:
            placements = [last, *(other for other in placements if other != last)]
        record, is_limited = HostRecord(self._state), self._engine.presets({}).limits_hosts
        for placement in placements:
            hosts = [] if is_limited else self.router.hosts(self.router.follow_up_resources(placement))
            if avoid := record.to_avoid({host.name for host in hosts if host.is_up}):
                yield replace(job, avoid=avoid, **placement._asdict())
            yield replace(job, **placement._asdict())

    def last_follow_up_placement(self) -> FollowUpPlacement | None:
        accepted = (job for job in reversed(self._state.jobs.values()) if not job.runs_tasks and job.id and job.owner)
        return next(map(_placement_of, accepted), None)

    def request(self, job: Job) -> JobRequest:
        state = self._state
        subject = state.planned_for(job).name if job.runs_tasks else job.kind
        unique_name = f"{state.header.id}.{job.number}"
        request = JobRequest(
            number=job.number,
            name=f"{slug(state.header.label, 24)}.{slug(subject, 24)}.{unique_name}",
            comment=f"dag-submitter:label={slug(state.header.label)}:node={slug(subject)}:run={unique_name}",
            folder=state.folder,
            command=[state.folder.path, str(job.number)],
            resources=Resources(),
            links=job.links,
            delay_s=job.delay_s,
            site=self.site,
        )
        build = {"work": self._as_work, "bundle": self._as_bundle}.get(job.kind, self._as_follow_up)
        return build(request, job)

    def _as_bundle(self, request: JobRequest, job: Job) -> JobRequest:
        route, command = self.route(job), [*self._state.plan.command_for("submitter.bundle.job"), *request.command]
        options = self._engine.NodeOptions(**route.options)
        niceness = self._state.niceness
        return replace(request, command=command, resources=route.resources, size=1, options=options, niceness=niceness)

    def _niceness(self, position: int) -> int:
        if self._nicenesses[0] != self._state.last_control:
            self._nicenesses = self._state.last_control, self._state.niceness_by_node()
        return self._nicenesses[1][position]

    def _as_follow_up(self, request: JobRequest, job: Job) -> JobRequest:
        placement, chunks = _placement_of(job), sum(node.total for node in self._state.nodes)
        return replace(
            request,
            command=[*self._follow_up_command, *request.command],
            resources=_avoiding(self.router.follow_up_resources(placement, chunks), job.avoid),
            options=self.router.follow_up_node_options(placement),
            overrides=job.overrides,
        )

    @property
    def _follow_up_command(self) -> list[str]:
        return self._state.plan.command_for("submitter.cluster.follow_up")

    def _as_work(self, request: JobRequest, job: Job) -> JobRequest:
        plan, node, route = self._state.plan, self._state.plan.nodes[job.node], self.route(job)
        is_range = self.capabilities.slot_ranges == "native" and self._engine.options.elastic
        slots = (job.slots, route.resources.slots[1] if is_range else job.slots)
        # The faster start needs the path of our package, which is known only for this interpreter.
        start = runner_command if plan.python == sys.executable else module_command
        return replace(
            request,
            command=[*start(plan.python, "submitter.runner.job"), *request.command],
            resources=replace(route.resources, slots=slots),
            size=len(job.elements),
            held=job.held,
            max_parallel=node.max_parallel,
            niceness=self._niceness(job.node),
            options=self._engine.NodeOptions(**route.options),
            mpi=node.program.mpi and Mpi(*node.program.mpi),
            notice_s=node.program.checkpoint and Checkpoint(*node.program.checkpoint).before_s,
            may_be_relinked=self.capabilities.relinks != "none"
            and any(plan.nodes[other].may_run_again for other in (*node.needs, *node.needs_each)),
        )

    def write_manifests(self, new: NewJob) -> None:
        state, job = self._state, new.job
        if not os.path.exists(state.folder.node_manifest(job.node)):
            files.replace(
                state.folder.node_manifest(job.node), files.encode(_for_runner(state.node_manifest(job.node)))
            )
        chunks = [chunk for element in job.elements for chunk in element]
        node = state.nodes[job.node]
        checks = {str(c): task_checks.checks_for(state, job.node, c, is_first=c == chunks[0]) for c in chunks}
        partners = {str(chunk): task_checks.expected_of_chunks(state, job.node, chunk) for chunk in chunks}
        values = {"" if c is None else str(c): linked_values(state, job.node, c) for c in (None, *chunks)}
        manifest = JobManifest(
            format=FORMAT,
            run_id=state.header.id,
            cwd=state.plan.cwd,
            node=job.node,
            chunks=job.chunks,
            pack=job.pack,
            attempts=job.attempts,
            awaited=new.awaited,
            slots=job.slots,
            gpus=state.planned_for(job).resources.gpus[0],
            memory_mb=job.memory_mb,
            time_s=job.time_s,
            grace_s=self._engine.options.grace_s,
            hides_failures=new.hides_failures,
            resize_from=max(0, len(job.elements) - RESIZING_ELEMENTS) if new.resize_after else None,
            inputs=task_checks.expected_inputs(state, job.node, None),
            checks={chunk: entry for chunk, entry in checks.items() if any(entry)},
            partners={chunk: expected for chunk, expected in partners.items() if expected},
            folders=self._write_needs(new),
            follow_up_command=self._follow_up_command,
            values={chunk: linked for chunk, linked in values.items() if linked},
            resize_after=new.resize_after,
            advances=new.advances,
            confirms=new.confirms,
            notifies="failure" in state.plan.notify.events
            and any(len(counted_failures(node, chunk)) >= node.retries_of(chunk) for chunk in chunks),
        )
        files.replace(state.folder.job_manifest(job.number), files.encode(manifest))

    def _write_needs(self, new: NewJob) -> dict[str, tuple[str, str]]:
        """Write the records that the whole job checks, and return its prerequisites' names and folders."""
        state, job = self._state, new.job
        needs = dependencies(state.nodes[job.node])
        whole = [other for other in needs.on_nodes if state.nodes[other].total]
        others = [*whole, *(dependency.node for dependency in needs.on_chunks)]
        if others:
            unfinished = [other for other in whole if not is_done(state.nodes[other])]
            known = task_checks.expected_of_nodes(state, job.node)
            files.replace(state.folder.job_needs(job.number), files.encode([known, unfinished]))
        return {str(other): (state.plan.nodes[other].name, state.out(other)) for other in others}


def _for_runner(node: NodeManifest) -> NodeManifest:
    """Leave out what no task reads, since each one loads this file."""
    fields, program = node.chunks.fields or {}, node.program
    used = {n: fields[n] for n in fields if program.call or n == "frame" or f"item.{n}" in program.uses}
    return node._replace(chunks=node.chunks._replace(fields=used, links=None, resources=None))


def _placement_of(job: Job) -> FollowUpPlacement:
    return FollowUpPlacement(job.queue, job.time_s, job.overrides)


def _avoiding(resources: Resources, hosts: Sequence[str]) -> Resources:
    return replace(resources, exclude_hosts=(*resources.exclude_hosts, *hosts)) if hosts else resources
