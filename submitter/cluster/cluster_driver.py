"""Starts, watches and waits for a cluster run from the user's host."""

from __future__ import annotations

import os
import shlex
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ..bundle.demand import Demand, is_between_attempts
from ..engine.scheduler import SchedulerEngine, Seen, Target
from ..errors import JobsHidden, SchedulerError, SchedulerUnreachable
from ..names import slug, some_of
from ..planning.plan import Plan, PlannedNode
from ..ranges import format_ranges, parse_ranges
from ..store import files
from ..store.change_reports import report_change
from ..store.driver import RESUME_HINT, Activity, Driver, Placement, Warn
from ..store.lease import is_held, lease
from ..store.ledger import HiddenJobsGivenUp, Job, RunCancelled
from ..store.readiness import Readiness, is_done
from ..store.run_state import Conflict, RunState
from ..store.status import Status
from .admission import admit, check_update
from .advance import advance
from .follow_up_scheduling import FollowUpTrigger
from .job_choice import JobChooser
from .job_requests import JobRequests, is_elastic
from .routing import FOLLOW_UP_REMEDY
from .scheduler_client import Queue, fence
from .visibility import list_jobs, may_be_hidden

DRAIN_S = 30.0
"""How long to wait for a closed run's last jobs to leave the queue."""
NO_FOLLOW_UP_NOTE = (
    "The run's follow-up job is gone. Jobs in the queue go on, but nothing will submit retries or fan-outs, or end "
    "the run. `submit resume` queues a new one."
)


class ClusterDriver(Driver):
    has_queue = True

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
        return admit(plan, work, self._engine, site, warn)

    def preview(self, state: RunState) -> str:
        requests = JobRequests(state, self._engine, offline=self._offline)
        choice = JobChooser(state, Queue(state, ()), requests, first_number=2).choose()
        jobs = [entry.job for entry in choice.new]
        if not jobs:
            return "# Nothing would be submitted."
        state.jobs.update({job.number: job for job in jobs})
        for links in FollowUpTrigger(Readiness(state), choice, requests).wanted():
            jobs.append(next(requests.follow_ups(Job(jobs[-1].number + 1, "follow-up", links))))
        parts, submitted = [], {job.node for job in jobs}
        for submission in self._engine.preview([requests.request(job) for job in jobs]):
            parts += [f"# ---- {path}\n{text.rstrip()}" for path, text in submission.files.items()]
            parts.append(f"# ---- command\n{shlex.join(submission.command)}\n")
        left = [
            node.planned for position, node in enumerate(state.nodes) if position not in submitted and not is_done(node)
        ]
        if bundled := [node.name for node in left if state.plan.bundle_for(node) is not None]:
            parts.append(f"# These run in bundles: {', '.join(bundled)}")
        later = [node.name for node in left if state.plan.bundle_for(node) is None]
        if later or choice.held_back:
            parts.append(f"# The follow-up submits the rest{': ' * bool(later)}{', '.join(later)}")
        return "\n".join(parts)

    def advance(self, state: RunState, *, attached: bool = False, first: bool = False) -> None:
        advance(state, self._engine, raise_refusal=first)

    def check_update(self, plan: Plan, updated: Sequence[PlannedNode], work: str, warn: Warn) -> None:
        check_update(plan, updated, work, self._engine, warn)

    def judge(self, state: RunState) -> None:
        advance(state, self._engine, judge_only=True)

    def require_visible(self, state: RunState) -> None:
        # A scheduler that is down must not keep a cancel from being recorded.
        with suppress(SchedulerUnreachable):
            if may_be_hidden(state, self._engine):
                list_jobs(state, self._engine)

    def give_up_hidden_jobs(self, state: RunState) -> None:
        while not state.closed:
            state.refresh()
            with suppress(Conflict):
                bundles = {job.number: {0} for job in state.open_bundles()}
                fence(state, bundles | {job.number: set(state.open_elements(job)) for job in state.work_jobs()})
                state.commit(RunCancelled(), HiddenJobsGivenUp())
                return self.judge(state)
        return None

    def observe(self, state: RunState, *, fresh: bool = False) -> Activity:
        snapshot = _cached_snapshot(state, self._engine, fresh=fresh)
        state.read_journals()
        if hidden := snapshot.get("hidden"):
            self._has_follow_up = True
            return Activity(driven=True, notes=[f"{hidden} What is shown comes from the run's folder alone."])
        queue, error = _queue_in(snapshot, state)
        notes = [f"The scheduler could not be asked, so this may be out of date. {error}"] if error else []
        follow_ups = [job for job in state.jobs.values() if not job.runs_tasks and job.id]
        activity = Activity(any(queue.live(job) for job in follow_ups), {}, notes)
        parked = any(seen.phase == "parked" for job in state.jobs.values() for seen in queue.live(job).values())
        is_stuck = any(_is_stuck(state, job, seen) for job in follow_ups for seen in queue.live(job).values())
        # A follow-up that is held behind a parked job, or that cannot start or submit, is no help.
        self._has_follow_up = activity.driven and not parked and not is_stuck and not state.note
        for job in state.work_jobs():
            self._add_placements(state, job, queue, activity)
        self._add_bundles(state, queue, activity)
        activity.notes += _stuck_jobs(state, queue)
        is_unattended = activity.driven and not any(queue.live(job) for job in follow_ups) and not state.note
        # The ledger is read again because whoever held the lease may have finished meanwhile.
        activity.driven = activity.driven or is_held(state.folder.lease) or (state.read_ledger() and not state.closed)
        if is_unattended and not os.path.exists(state.folder.lease) and not state.read_ledger():
            activity.notes.append(NO_FOLLOW_UP_NOTE)
        is_stalled = not activity.driven and not state.closed and not state.note
        if is_stalled and (state.plan.final_argv or state.plan.publishes or not Readiness(state).final_state()):
            output = files.last_lines(state.folder.job_output(follow_ups[-1].number), 5) if follow_ups else ""
            cause = f"Its last follow-up job said:\n{output}" if output else "None of its jobs is in the queue."
            activity.notes.append(f"{cause}\n{RESUME_HINT}")
        return activity

    def _add_placements(self, state: RunState, job: Job, queue: Queue, activity: Activity) -> None:
        if not job.id or activity.placements is None:
            return
        for index, seen in queue.live(job).items():
            activity.driven |= seen.phase != "never"
            placement = self._placement(state, job, index, seen)
            activity.placements.setdefault(job.node, {}).update(dict.fromkeys(job.elements[index], placement))

    def _placement(self, state: RunState, job: Job, index: int, seen: Seen) -> Placement:
        phase = seen.phase if seen.phase in ("running", "held") else "pending"
        name, detail = seen.name or self._engine.element_name(str(job.id), index), seen.detail
        if job.avoid and seen.phase == "queued":
            detail = ". ".join(filter(None, [detail, f"It keeps off {some_of(job.avoid)}, where tasks have failed"]))
        return Placement(name, phase, detail, _is_stuck(state, job, seen))

    def _add_bundles(self, state: RunState, queue: Queue, activity: Activity) -> None:
        """Place each task that waits for a bundle in the one that is likeliest to start it."""
        live = [(job, seen) for job in state.open_bundles() if job.id and (seen := queue.live(job).get(0))]
        live.sort(key=lambda entry: (not entry[0].is_retiring, entry[1].phase == "running"))
        by_kind: dict[int | None, Placement] = {job.bundle: self._placement(state, job, 0, seen) for job, seen in live}
        if not live or activity.placements is None:
            return
        activity.driven = True
        for position, (node, left) in enumerate(zip(state.nodes, Demand(Readiness(state)).left, strict=True)):
            for kind in left.keys() & by_kind.keys():
                waiting = (chunk for chunk in left[kind] if is_between_attempts(node, chunk))
                activity.placements.setdefault(position, {}).update(dict.fromkeys(waiting, by_kind[kind]))

    def wait(self, state: RunState, status: Status, seconds: float) -> bool:
        if state.closed:
            self.survivors(state)
            return False
        over = not status.has_work_left
        needs_help = not self._has_follow_up or (over and not os.path.exists(state.folder.lease))
        if needs_help and time.monotonic() >= self._next_advance:
            try:
                entries = state.entries
                self.advance(state)
                if state.entries != entries:
                    report_change(state)
            except (SchedulerUnreachable, JobsHidden):
                time.sleep(seconds)
            self._next_advance = time.monotonic() + (1 if over else self._engine.options.poll_s)
        if not state.closed:
            time.sleep(seconds)
        return True

    def kill(self, state: RunState) -> None:
        rows = list_jobs(state, self._engine)
        # Follow-ups and dependents come first, because the end of other jobs would start them.
        live = dict.fromkeys(row.id for row in sorted(rows, key=lambda row: -row.job) if row.phase != "ended")
        if live:
            self._engine.cancel([Target(job_id) for job_id in live])

    def survivors(self, state: RunState) -> list[str]:
        deadline, delay_s = time.monotonic() + (DRAIN_S if state.closed else 0), 0.1
        while True:
            try:
                rows = list_jobs(state, self._engine)
            except SchedulerError:
                if state.closed:
                    return []
                raise
            live = dict.fromkeys(row.id for row in rows if row.phase != "ended")
            if not live or time.monotonic() >= deadline:
                return [f"job {job_id}" for job_id in live]
            time.sleep(delay_s)
            delay_s = min(2 * delay_s, 2.0)


def _is_stuck(state: RunState, job: Job, seen: Seen) -> bool:
    """Whether a job cannot start unless someone acts. One that we have grown is about to be shrunk again."""
    is_grown = (
        job.kind == "work"
        and state.plan.nodes[job.node].resources.slots[0] < (seen.slots or 0)
        and is_elastic(state, job.node)
    )
    return seen.phase == "parked" or (seen.phase == "queued" and seen.reason == "unfit" and not is_grown)


def _stuck_jobs(state: RunState, queue: Queue) -> list[str]:
    """Write a note for each reason why jobs cannot start."""
    nodes: dict[str, dict[str, None]] = {}
    notes: dict[str, None] = {}
    for job in state.jobs.values():
        for seen in {id(row): row for row in queue.live(job).values()}.values():
            if not _is_stuck(state, job, seen):
                continue
            detail = (seen.detail or "").removesuffix(".")
            if seen.phase == "parked":
                text = f"is set aside: {detail}. `submit resume` takes it out of the queue."
            elif job.runs_tasks:
                text = f"can never start: {detail}."
            else:
                text = f"can never start: {detail.partition('. ')[0]}. `submit wait` does its work. {FOLLOW_UP_REMEDY}"
            if job.kind == "work":
                nodes.setdefault(text, {})[state.plan.nodes[job.node].name] = None
            elif job.kind == "bundle":
                notes[f"A bundle {text}"] = None
            else:
                notes[f"The follow-up job {text}"] = None
    return [*(f"The job for {some_of(list(names))} {text}" for text, names in nodes.items()), *notes]


def _cached_snapshot(state: RunState, engine: SchedulerEngine, *, fresh: bool) -> dict[str, Any]:
    """List the run's jobs, or say why that failed. A user's viewers on one host share one query per `poll_s`."""
    # Each host has its own file, so that no two clocks are compared. So has each user, who may be shown other jobs.
    path = f"{state.folder.path}/queue.{slug(os.uname().nodename)}.{os.getuid()}.json"
    max_age_s = 0 if fresh else engine.options.poll_s
    if (snapshot := _read_snapshot(path, max_age_s)) is None:
        try:
            with lease(f"{path}.lease"):
                if (snapshot := _read_snapshot(path, max_age_s)) is None:
                    snapshot = _take_snapshot(state, engine)
                    files.replace(path, files.encode(snapshot))
        except OSError:
            # Someone else's run, or a full disk.
            snapshot = snapshot or _take_snapshot(state, engine)
    return snapshot


def _queue_in(snapshot: dict[str, Any], state: RunState) -> tuple[Queue, str | None]:
    error = snapshot["error"]
    try:
        queue = Queue(state, [Seen(row[0], row[1], parse_ranges(row[2]), *row[3:]) for row in snapshot["rows"]])
    except SchedulerError as mismatch:
        queue, error = Queue(state, ()), str(mismatch)
    known = set() if error else set(parse_ranges(snapshot["jobs"]))
    for job in state.jobs.values():
        if job.id and job.number not in known:
            queue.assume_pending(job, job.id)
    return queue, error


def _read_snapshot(path: str, max_age_s: float) -> dict[str, Any] | None:
    snapshot: dict[str, Any] | None = files.read_json(path)
    return snapshot if snapshot and 0 <= time.time() - snapshot["taken"] < max_age_s else None


def _take_snapshot(state: RunState, engine: SchedulerEngine) -> dict[str, Any]:
    jobs = format_ranges(number for number, job in state.jobs.items() if job.id)
    rows, error = [], None
    try:
        rows = [[row.job, row.id, format_ranges(row.elements), *row[3:]] for row in list_jobs(state, engine)]
    except JobsHidden as hidden:
        return {"taken": time.time(), "hidden": str(hidden)}
    except SchedulerError as failure:
        error = str(failure)
    return {"taken": time.time(), "jobs": jobs, "rows": rows, "error": error}
