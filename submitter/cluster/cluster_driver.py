"""A cluster run, as seen from where the user is."""

from __future__ import annotations

import os
import shlex
import time

from ..engine.scheduler import SchedulerEngine
from ..errors import SchedulerError, SchedulerUnreachable
from ..planning.plan import Plan
from ..store import files
from ..store.driver import Driver, Warn
from ..store.jobs import Job
from ..store.lease import is_held
from ..store.outlook import final_state, look_ahead
from ..store.run_state import RunState
from ..store.status import Activity, Placement, Status
from . import admission, snapshot
from .advance import advance, settle
from .arrange import arrange
from .orders import Orders
from .packing import choose_packs
from .queue import Queue
from .wake import Wake

DRAIN_S = 30.0


class ClusterDriver(Driver):
    def __init__(self, engine: SchedulerEngine) -> None:
        self._engine = engine
        self._offline = False
        self._has_follow_up = True
        self._next_advance = 0.0

    def admit(self, plan: Plan, work: str, warn: Warn, *, dry_run: bool) -> Plan:
        site = None
        try:
            site = self._engine.site()
        except SchedulerError as error:
            if not dry_run:
                raise
            self._offline = True
            warn(f"hosts were not checked, and host patterns are not expanded: {str(error).splitlines()[0]}")
        limits = [host.most_time_s for host in site.hosts if host.most_time_s] if site else []
        plan = choose_packs(plan, work, min(limits, default=None))
        plan = admission.place_roles(plan, self._engine, site, warn)
        if site and self._engine.options.check_hosts:
            admission.check_hosts(plan, self._engine, site)
        admission.warn_of_uneven_packs(plan, warn)
        return plan

    def preview(self, state: RunState) -> str:
        orders = Orders(state, self._engine, offline=self._offline)
        arrangement = arrange(state, Queue(state, ()), orders.limits(None), first_number=2)
        jobs = [entry.job for entry in arrangement.new]
        if not jobs:
            return "# Nothing would be submitted."
        state.jobs.update({job.number: job for job in jobs})
        for links in Wake(state, arrangement, orders.limits(None)).wanted():
            jobs.append(Job(jobs[-1].number + 1, "follow-up", links))
        parts, submitted = [], {job.node for job in jobs}
        for submission in self._engine.preview([orders.request(job) for job in jobs]):
            parts += [f"# ---- {path}\n{text.rstrip()}" for path, text in submission.files.items()]
            parts.append(f"# ---- command\n{shlex.join(submission.command)}\n")
        later = [
            node.planned.name
            for position, node in enumerate(state.nodes)
            if position not in submitted and (node.chunks is None or len(node.results) < node.total)
        ]
        if later or arrangement.held_back:
            parts.append(f"# The follow-up submits the rest{': ' * bool(later)}{', '.join(later)}")
        return "\n".join(parts)

    def advance(self, state: RunState, *, attached: bool = False, first: bool = False) -> None:
        advance(state, self._engine, first=first)

    def settle(self, state: RunState) -> None:
        settle(state, self._engine)

    def observe(self, state: RunState, *, fresh: bool = False) -> Activity:
        try:
            queue, notes = snapshot.look(state, self._engine, fresh=fresh), []
        except SchedulerError as error:
            queue, notes = Queue(state, ()), [f"The scheduler could not be asked, so this may be out of date. {error}"]
            for job in state.jobs.values():
                if job.id:
                    queue.assume_pending(job, job.id)
        state.read_journals()
        follow_ups = [job for job in state.jobs.values() if job.kind != "work" and job.id]
        activity = Activity(any(queue.live(job) for job in follow_ups), {}, notes)
        parked = any(seen.phase == "parked" for job in state.jobs.values() for seen in queue.live(job).values())
        # A follow-up that is held behind a parked job, or that cannot submit, is no help.
        self._has_follow_up = activity.driven and not parked and not state.note
        for job in state.jobs.values():
            self._place(state, job, queue, activity)
        # The ledger is read again because whoever held the lease may have finished meanwhile.
        activity.driven = activity.driven or is_held(state.folder.lease) or (state.read_ledger() and not state.closed)
        if not activity.driven and not state.closed and not state.note and not final_state(state, look_ahead(state)):
            output = files.last_lines(state.folder.job_output(follow_ups[-1].number), 5) if follow_ups else ""
            cause = f"Its last follow-up job said:\n{output}" if output else "None of its jobs is in the queue."
            activity.notes.append(f"{cause}\n`submit resume` carries on from the finished tasks.")
        return activity

    def _place(self, state: RunState, job: Job, queue: Queue, activity: Activity) -> None:
        if job.kind != "work" or not job.id or activity.placements is None:
            return
        for index, seen in queue.live(job).items():
            activity.driven |= seen.phase != "never"
            phase = seen.phase if seen.phase in ("running", "held") else "pending"
            placement = Placement(self._engine.element_name(job.id, index), phase, seen.detail)
            activity.placements.setdefault(job.node, {}).update(dict.fromkeys(job.elements[index], placement))

    def attend(self, state: RunState, status: Status, seconds: float) -> bool:
        if state.closed:
            self.survivors(state)
            return False
        over = not status.has_work_left
        is_in_hand = self._has_follow_up and (not over or os.path.exists(state.folder.lease))
        if not is_in_hand and time.monotonic() >= self._next_advance:
            try:
                self.advance(state)
            except SchedulerUnreachable:
                time.sleep(seconds)
            self._next_advance = time.monotonic() + (1 if over else self._engine.options.poll_s)
        if not state.closed:
            time.sleep(seconds)
        return True

    def survivors(self, state: RunState) -> list[str]:
        deadline, delay_s = time.monotonic() + (DRAIN_S if state.closed else 0), 0.1
        while True:
            try:
                rows = self._engine.query(state.header.id, state.folder) if state.jobs else []
            except SchedulerError:
                if state.closed:
                    return []
                raise
            live = dict.fromkeys(row.id for row in rows if row.phase != "ended")
            if not live or time.monotonic() >= deadline:
                return [f"job {job_id}" for job_id in live]
            time.sleep(delay_s)
            delay_s = min(2 * delay_s, 2.0)
