"""Turns recorded jobs into requests for the engine, and into the manifests that their runners read."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from ..engine.scheduler import JobRequest, SchedulerEngine
from ..engine.site import MAX_ELEMENTS, Site
from ..interpreter import module_command, runner_command
from ..names import slug
from ..planning.plan import Resources
from ..runner.element import Awaited, JobManifest
from ..store import files, task_checks
from ..store.layout import FORMAT
from ..store.ledger import Job
from ..store.readiness import Readiness, dependencies, is_done
from ..store.retries import lowest
from ..store.run_state import RunState

NETWORK_GRACE_S, LOCAL_GRACE_S = 60.0, 3.0
_LOCAL_FILE_SYSTEMS = ("ext4", "ext3", "xfs", "btrfs", "zfs", "tmpfs", "overlay", "f2fs")
MAX_ELEMENTS_GROWN = 256
"""A larger array would hardly ever fit at more than its minimum slots."""
RESIZING_ELEMENTS = 16
"""This many of an array's last elements resize the jobs that they release. They are the likeliest to end last."""


class NewJob(NamedTuple):
    job: Job
    awaited: Sequence[Awaited] = ()
    hides_failures: bool = False


def hides_failures(readiness: Readiness, job: Job) -> bool:
    """Whether the job's packs exit 0 when only some chunks succeed, so that the dependents of those can start."""
    return job.pack > 1 and job.node in readiness.needed_by_chunk


def is_elastic(state: RunState, position: int) -> bool:
    """Whether a node's jobs are worth growing above their minimum slots."""
    node = state.nodes[position]
    elements = -(-(node.total - len(node.results)) // node.planned.pack)
    # Elements behind a throttle start long after they were sized.
    fits_at_once = 0 < elements <= min(MAX_ELEMENTS_GROWN, node.planned.max_parallel or elements)
    return fits_at_once and node.planned.resources.slots[0] < node.planned.resources.slots[1]


def with_default_queue(engine: SchedulerEngine, resources: Resources) -> Resources:
    return replace(resources, queue=resources.queue or engine.options.queue)


class JobRequests:
    """Builds requests within the site's limits. The scheduler is asked for those only when they are needed."""

    def __init__(self, state: RunState, engine: SchedulerEngine, *, offline: bool = False) -> None:
        self._state, self._engine, self._offline = state, engine, offline
        self.capabilities = engine.capabilities
        self.learned_cap: int | None = None

    @cached_property
    def site(self) -> Site | None:
        return None if self._offline else self._engine.site()

    @cached_property
    def grace_s(self) -> float:
        chosen: float | None = self._engine.options.grace_s
        return _default_grace_s(self._state.folder.work) if chosen is None else chosen

    @cached_property
    def _top_priority(self) -> int:
        return max(node.priority for node in self._state.plan.nodes)

    @cached_property
    def max_elements(self) -> int:
        allowed = lowest(self._engine.options.max_array, self.site.most_elements if self.site else None)
        return min(allowed or 1000, MAX_ELEMENTS)

    @property
    def cap(self) -> int | None:
        """How many jobs may be queued, counting each array element."""
        return lowest(self._engine.options.max_queued, self.learned_cap)

    def resources(self, position: int) -> Resources:
        return with_default_queue(self._engine, self._state.plan.nodes[position].resources)

    def ceilings(self, position: int) -> tuple[int | None, int | None]:
        """The most memory and time that a retry of the node may ask for."""
        hosts = self.site.suitable(self.resources(position)) if self.site else []
        max_memory_mb = max((host.memory_mb for host in hosts), default=None)
        plan = self._state.plan
        return lowest(max_memory_mb, plan.ceiling_memory_mb), lowest(self._max_time_s(position), plan.ceiling_time_s)

    def _max_time_s(self, position: int) -> int | None:
        limits = [host.most_time_s for host in self.site.suitable(self.resources(position))] if self.site else []
        return max(filter(None, limits)) if limits and all(limits) else None

    def request(self, job: Job) -> JobRequest:
        state, plan = self._state, self._state.plan
        subject = plan.nodes[job.node].name if job.kind == "work" else job.kind
        unique_name = f"{state.header.id}.{job.number}"
        request = JobRequest(
            number=job.number,
            name=f"{slug(state.header.label, 24)}.{slug(subject, 24)}.{unique_name}",
            comment=f"dag-submitter:label={slug(state.header.label)}:node={slug(subject)}:run={unique_name}",
            folder=state.folder,
            command=[*module_command(plan.python, "submitter.cluster.follow_up"), state.folder.path, str(job.number)],
            resources=self._follow_up_resources,
            links=job.links,
            delay_s=job.delay_s,
            # At a site with no default account, the follow-up has to be charged somewhere.
            options=self._engine.NodeOptions(account=self._engine.options.account or self._first_account),
            site=self.site,
        )
        return self._as_work(request, job) if job.kind == "work" else request

    @cached_property
    def _first_account(self) -> str | None:
        return next((node.options["account"] for node in self._state.plan.nodes if "account" in node.options), None)

    @cached_property
    def _follow_up_resources(self) -> Resources:
        memory_mb = 500 + sum(node.total for node in self._state.nodes) // 500
        plain = with_default_queue(self._engine, self._state.plan.follow_up)
        return replace(plain, slots=(1, 1), gpus=(0, 0), memory_mb=memory_mb, licenses=())

    def _as_work(self, request: JobRequest, job: Job) -> JobRequest:
        state, node = self._state, self._state.plan.nodes[job.node]
        time_s = job.time_s and lowest(job.time_s * max(map(len, job.elements)), self._max_time_s(job.node))
        is_range = self.capabilities.slot_ranges == "native" and self._engine.options.elastic
        slots = (job.slots, node.resources.slots[1] if is_range else job.slots)
        # The faster start needs the path of our package, which is known only for this interpreter.
        start = runner_command if state.plan.python == sys.executable else module_command
        return replace(
            request,
            command=[*start(state.plan.python, "submitter.runner.job"), state.folder.path, str(job.number)],
            resources=replace(self.resources(job.node), slots=slots, memory_mb=job.memory_mb, time_s=time_s),
            size=len(job.elements),
            held=job.held,
            max_parallel=node.max_parallel,
            niceness=self._top_priority - node.priority,
            options=self._engine.NodeOptions(**node.options),
        )

    def write_manifests(self, new: NewJob) -> None:
        state, job = self._state, new.job
        if not os.path.exists(state.folder.node_manifest(job.node)):
            files.replace(state.folder.node_manifest(job.node), files.encode(state.node_manifest(job.node)))
        can_resize = self.capabilities.slot_ranges == "resize" and self._engine.options.elastic
        resizes = can_resize and any(is_elastic(state, other) for other in state.plan.dependents[job.node])
        chunks = [chunk for element in job.elements for chunk in element]
        checks = {str(c): task_checks.checks_for(state, job.node, c, is_first=c == chunks[0]) for c in chunks}
        partners = {str(chunk): task_checks.expected_of_chunks(state, job.node, chunk) for chunk in chunks}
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
            gpus=state.plan.nodes[job.node].resources.gpus[0],
            memory_mb=job.memory_mb,
            time_s=job.time_s,
            grace_s=self.grace_s,
            hides_failures=new.hides_failures,
            resize_from=max(0, len(job.elements) - RESIZING_ELEMENTS) if resizes else None,
            inputs=task_checks.expected_inputs(state, job.node, None),
            checks={chunk: entry for chunk, entry in checks.items() if any(entry)},
            partners={chunk: expected for chunk, expected in partners.items() if expected},
            folders=self._write_needs(new),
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


def _default_grace_s(path: str) -> float:
    """How late a file written on another host may appear. NFS remembers a missing file for up to a minute."""
    try:
        with open("/proc/self/mounts") as mounts:
            kinds = {fields[1]: fields[2] for fields in map(str.split, mounts)}
    except OSError:
        return NETWORK_GRACE_S
    path = os.path.realpath(path)
    while not os.path.ismount(path):
        path = os.path.dirname(path)
    return LOCAL_GRACE_S if kinds.get(path) in _LOCAL_FILE_SYSTEMS else NETWORK_GRACE_S
