"""Turns recorded jobs into requests for the engine, and into the files that their runners read."""

from __future__ import annotations

import os
import sys
from dataclasses import replace
from functools import cached_property

from ..engine.scheduler import JobRequest, SchedulerEngine
from ..engine.site import MAX_ELEMENTS, Site
from ..interpreter import module_command, runner_command
from ..names import slug
from ..planning.plan import Resources
from ..runner.element import JobOrder
from ..store import files
from ..store.jobs import Job
from ..store.layout import FORMAT
from ..store.node_state import lowest
from ..store.run_state import RunState
from .arrange import Limits, NewJob
from .grace import grace_for
from .sizing import is_elastic
from .wake import is_lenient

NUDGING_ELEMENTS = 16
"""The last elements of an array are the likeliest to finish last."""


def with_default_queue(engine: SchedulerEngine, resources: Resources) -> Resources:
    return replace(resources, queue=resources.queue or engine.options.queue)


class Orders:
    def __init__(self, state: RunState, engine: SchedulerEngine, *, offline: bool = False) -> None:
        self._state, self._engine, self._offline = state, engine, offline

    @cached_property
    def site(self) -> Site | None:
        return None if self._offline else self._engine.site()

    @cached_property
    def grace_s(self) -> float:
        chosen: float | None = self._engine.options.grace_s
        return grace_for(self._state.folder.work) if chosen is None else chosen

    @cached_property
    def _top_priority(self) -> int:
        return max(node.priority for node in self._state.plan.nodes)

    def limits(self, learned_cap: int | None) -> Limits:
        def most_elements() -> int:
            allowed = lowest(self._engine.options.max_array, self.site.most_elements if self.site else None)
            return min(allowed or 1000, MAX_ELEMENTS)

        return Limits(
            most_elements,
            self.ceilings,
            lowest(self._engine.options.max_queued, learned_cap),
            self._engine.capabilities,
        )

    def resources(self, position: int) -> Resources:
        return with_default_queue(self._engine, self._state.plan.nodes[position].resources)

    def ceilings(self, position: int) -> tuple[int | None, int | None]:
        hosts = self.site.suitable(self.resources(position)) if self.site else []
        most_memory_mb = max((host.memory_mb for host in hosts), default=None)
        plan = self._state.plan
        return lowest(most_memory_mb, plan.ceiling_memory_mb), lowest(self._most_time_s(position), plan.ceiling_time_s)

    def _most_time_s(self, position: int) -> int | None:
        limits = [host.most_time_s for host in self.site.suitable(self.resources(position))] if self.site else []
        return max(filter(None, limits)) if limits and all(limits) else None

    def request(self, job: Job) -> JobRequest:
        state, plan = self._state, self._state.plan
        subject = plan.nodes[job.node].name if job.kind == "work" else job.kind
        token = f"{state.header.id}.{job.number}"
        request = JobRequest(
            number=job.number,
            name=f"{slug(state.header.label, 24)}.{slug(subject, 24)}.{token}",
            comment=f"dag-submitter:label={slug(state.header.label)}:node={slug(subject)}:run={token}",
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
        time_s = job.time_s and lowest(job.time_s * max(map(len, job.elements)), self._most_time_s(job.node))
        is_range = self._engine.capabilities.slot_ranges == "native" and self._engine.options.elastic
        slots = (job.slots, node.resources.slots[1] if is_range else job.slots)
        # Only this interpreter's library is known here.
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

    def write(self, new: NewJob) -> None:
        state, job = self._state, new.job
        if not os.path.exists(state.folder.node_order(job.node)):
            files.replace(state.folder.node_order(job.node), files.encode(state.node_order(job.node)))
        sizes = self._engine.capabilities.slot_ranges == "resize" and self._engine.options.elastic
        nudges = sizes and any(is_elastic(state, other) for other in state.plan.dependents[job.node])
        order = JobOrder(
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
            lenient=is_lenient(state, job),
            nudge_from=max(0, len(job.elements) - NUDGING_ELEMENTS) if nudges else None,
        )
        files.replace(state.folder.job_order(job.number), files.encode(order))
