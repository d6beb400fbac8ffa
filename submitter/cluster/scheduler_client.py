"""Talks to the scheduler for one run, in such a way that a crash at any point loses no job and runs none twice."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import accumulate

from ..engine.scheduler import JobRequest, Prerequisite, SchedulerEngine, Seen, Target
from ..errors import QueueFull, QueueFullOrRefused, SchedulerError, SchedulerUnreachable
from ..ranges import format_ranges
from ..runner.element import bind
from ..store import files
from ..store.layout import VOID
from ..store.ledger import (
    Elements,
    ElementsFenced,
    ElementsRelinked,
    Event,
    HoldsChanged,
    Job,
    JobKind,
    JobsAbandoned,
    JobsPlanned,
    Owner,
)
from ..store.run_state import Conflict, RunState
from .job_requests import JobRequests, NewJob, Relinks
from .visibility import list_jobs, user_name

logger = logging.getLogger(__name__)


class Refusal(Exception):
    """The scheduler refused this job."""

    def __init__(self, job: Job, error: SchedulerError) -> None:
        self.job, self.error = job, error


def has_finished(state: RunState, job: Job, index: int) -> bool:
    """Whether an array element's latest runner has come to the end of its work."""
    journals = state.element_journals(job.number, index)
    return bool(journals) and journals[-1].end == "finished"


class Queue:
    """The scheduler's listing of a run's jobs, by job and array element."""

    def __init__(self, state: RunState, listing: Sequence[Seen]) -> None:
        self._by_job: dict[int, dict[int, Seen]] = {}
        self.strays: list[Target] = []
        """Live jobs of this run that must not run: abandoned, duplicated, or requeued after they were judged."""
        for row in sorted(listing, key=lambda row: row.phase != "ended"):
            job = state.jobs.get(row.job)
            if job is None or job.id is None:
                continue
            if row.id == job.id:
                if max(row.elements, default=0) >= max(1, len(job.elements)):
                    raise SchedulerUnreachable(f"The scheduler lists elements that job {job.id} does not have.")
                self._by_job.setdefault(row.job, {}).update(dict.fromkeys(row.elements, row))
            if row.phase != "ended" and row.id != job.id:
                self.strays.append(Target(row.id))
            elif row.phase != "ended" and (requeued := job.settled.intersection(row.elements)):
                # A runner that calls `advance` as it exits has been judged, and is still running.
                exiting = (index for index in requeued if job.kind == "bundle" or has_finished(state, job, index))
                if requeued := requeued.difference(list(exiting) if row.phase == "running" else ()):
                    self.strays.append(Target(row.id, sorted(requeued)))

    def seen(self, job: Job, element: int = 0) -> Seen | None:
        return self._by_job.get(job.number, {}).get(element)

    def live(self, job: Job) -> dict[int, Seen]:
        """The elements that are pending or running."""
        return {element: row for element, row in self._by_job.get(job.number, {}).items() if row.phase != "ended"}

    def pending(self, job: Job) -> dict[int, Seen]:
        return {element: row for element, row in self.live(job).items() if row.phase != "running"}

    def startable(self, job: Job) -> list[int]:
        """The pending elements that the scheduler will start by itself."""
        return [element for element, row in self.live(job).items() if row.phase in ("waiting", "queued")]

    def assume_pending(self, job: Job, job_id: str) -> None:
        """Add a job that was accepted after the listing was made."""
        elements = range(max(1, len(job.elements)))
        row = Seen(job.number, job_id, elements, "held" if job.held else "waiting", slots=job.slots)
        self._by_job[job.number] = dict.fromkeys(elements, row)

    def assume_waiting(self, job: Job, elements: Iterable[int]) -> None:
        """Take in that these pending elements have new dependencies."""
        rows = self._by_job[job.number]
        rows.update({index: rows[index]._replace(phase="waiting") for index in elements if rows[index].phase != "held"})

    def assume_gone(self, job: Job) -> None:
        self._by_job.pop(job.number, None)


def fence(state: RunState, elements: Elements) -> bool:
    """Make array elements exit at once if they start. Returns whether any of them was not yet fenced."""
    unfenced = {n: indices for n, indices in elements.items() if not indices <= state.jobs[n].fenced}
    for number in unfenced:
        files.create(state.folder.job_fenced(number), "")
    if unfenced:
        state.commit(ElementsFenced(unfenced))
    return bool(unfenced)


class SchedulerClient:
    def __init__(self, state: RunState, engine: SchedulerEngine) -> None:
        self.state, self.engine = state, engine
        self.requests = JobRequests(state, engine)
        self.queue = Queue(state, ())
        self.has_submitted = False

    @cached_property
    def _owner(self) -> Owner:
        return self.engine.owner()

    @property
    def next_number(self) -> int:
        return len(self.state.jobs) + 1

    def read(self) -> list[Seen]:
        """Bring the state up to date, and return the scheduler's listing of the run's jobs."""
        state = self.state
        state.read_ledger()
        listing = list_jobs(state, self.engine)
        # The journals come last, so that a job which the listing shows as ended has written all that it will.
        state.read_journals()
        return listing

    def compare(self, listing: Sequence[Seen]) -> None:
        """Match the ledger's jobs with the listing, and cancel the jobs in it that must not run."""
        for job in self.state.jobs.values():
            if job.id is None:
                # Its submitter never saw the reply. If the job is in the queue we use it; if it turns up later,
                # it finds that it was abandoned, and exits at once.
                found = next((row.id for row in listing if row.job == job.number), VOID)
                logger.info("job %d has no id on record. Its id in the queue: %s", job.number, found or "none")
                self._bind(job, found)
        self.queue = Queue(self.state, listing)
        if self.queue.strays:
            self.engine.cancel(self.queue.strays)

    def _bind(self, job: Job, job_id: str) -> None:
        """Record the job's scheduler id. Raises Conflict if another process has recorded a different one."""
        job.id = bind(self.state.folder, job.number, job_id)
        if job.id != job_id:
            raise Conflict

    def record_and_submit(self, new: Sequence[NewJob], *also: Event) -> None:
        """Add jobs to the ledger, and only then submit them. Raises Refusal, SchedulerUnreachable or Conflict."""
        cap = self.engine.options.max_queued
        fitting = new if cap is None else new[: self._count_fitting(new, cap)]
        if fitting:
            requests = [self.requests.request(entry.job) for entry in fitting]
            for entry in fitting:
                entry.job.owner = self._owner
            self.state.commit(JobsPlanned([entry.job for entry in fitting]), *also)
            for entry in fitting:
                if entry.job.kind == "work":
                    self.requests.write_manifests(entry)
            self._submit(requests)
        if len(fitting) < len(new):
            raise Refusal(new[len(fitting)].job, QueueFull(f"Its jobs have taken all {cap} places of `max_queued`."))

    def submit_follow_up(self, job: Job, *also: Event) -> Job:
        """Submit a follow-up job in the first form that the scheduler accepts. Raises as `record_and_submit` does."""
        has_worked, refusals = self.requests.last_follow_up_placement() is not None, []
        for form in self.requests.follow_ups(job):
            form.number = self.next_number
            try:
                self.record_and_submit([NewJob(form)], *also)
            except Refusal as refusal:
                is_unclear = isinstance(refusal.error, QueueFullOrRefused) and not has_worked
                if isinstance(refusal.error, QueueFull) and not is_unclear:
                    raise
                refusals.append(refusal)
            else:
                return form
        raise refusals[0]

    def _count_fitting(self, new: Sequence[NewJob], cap: int) -> int:
        """Count the jobs that fit under `max_queued`. Follow-ups that overlap can need more than is kept for them."""
        room = cap - sum(len(self.queue.live(job)) for job in self.state.jobs.values())
        return sum(taken <= room for taken in accumulate(max(1, len(entry.job.elements)) for entry in new))

    def _submit(self, requests: Sequence[JobRequest]) -> None:
        jobs = self.state.jobs
        unsent = dict.fromkeys(request.number for request in requests)
        try:
            for number, job_id in self.engine.submit(requests, {n: job.id for n, job in jobs.items() if job.id}):
                if job_id == VOID:
                    raise SchedulerError("The engine gave no id for a job that it submitted.")
                del unsent[number]
                self.has_submitted = True
                self._bind(jobs[number], job_id)
                self.queue.assume_pending(jobs[number], job_id)
        except SchedulerError as error:
            failed, *untried = unsent
            if untried and self.engine.capabilities.submits_one_by_one:
                self.state.commit_regardless(JobsAbandoned(untried))
            if isinstance(error, SchedulerUnreachable):
                raise
            self._bind(jobs[failed], VOID)
            raise Refusal(jobs[failed], error) from None

    def relink(self, relinks: Relinks) -> None:
        """Give pending elements new dependencies, and then record them. Raises Conflict if the scheduler refuses."""
        jobs, done = self.state.jobs, []
        for job, awaits, elements in ((jobs[n], *group) for n, groups in relinks.items() for group in groups.items()):
            is_whole = self.engine.capabilities.relinks == "jobs" or len(elements) == len(self.queue.live(job))
            prerequisites = [Prerequisite(a.condition, Target(str(jobs[a.job].id), a.elements or None)) for a in awaits]
            try:
                self.engine.relink(Target(str(job.id), None if is_whole else elements), prerequisites)
            except SchedulerUnreachable:
                raise
            except SchedulerError as error:
                logger.info("job %d is to be submitted again, because it cannot be relinked: %s", job.number, error)
                self.requests.not_relinked.add(job.number)
                raise Conflict from None
            self.queue.assume_waiting(job, elements)
            done.append((job.number, format_ranges(elements), [link.job for link in awaits]))
        if done:
            self.state.commit(ElementsRelinked(done))

    def cancel(self, elements: Elements) -> None:
        fence(self.state, elements)
        try:
            self.engine.cancel(self._targets(elements))
        except SchedulerError as error:
            if users := self._other_users(self.state.jobs[number] for number in elements):
                raise type(error)(f"{error}\n  These jobs belong to {users}, who can cancel them.") from None
            raise

    def _other_users(self, jobs: Iterable[Job]) -> str:
        users = {job.owner.user for job in jobs if job.owner} - {self._owner.user}
        return " and ".join(sorted(map(user_name, users)))

    def pending(self, *kinds: JobKind) -> list[Job]:
        return [job for job in self.state.jobs.values() if job.kind in kinds and self.queue.pending(job)]

    def cancel_follow_ups(self, jobs: Sequence[Job]) -> None:
        try:
            if jobs:
                self.engine.cancel(self._targets({job.number: [0] for job in jobs}))
        except SchedulerError:
            # A colleague's follow-up does no harm: it starts, and finds nothing to do.
            if not self._other_users(jobs):
                raise
        for job in jobs:
            self.queue.assume_gone(job)

    def apply_pause(self) -> None:
        """Hold a paused run's pending jobs, or release those that we held. Other people's holds are left alone."""
        state, engine, queue = self.state, self.engine, self.queue
        if not engine.capabilities.holds:
            return
        if state.paused:
            if unheld := {job.number: indices for job in self.pending("work") if (indices := queue.startable(job))}:
                state.commit(HoldsChanged(dict.fromkeys(unheld, True)))
                engine.hold(self._targets(unheld))
        elif held := [job for job in state.work_jobs() if job.held]:
            if waiting := self._targets({job.number: queue.pending(job) for job in held}):
                engine.release(waiting)
            state.commit(HoldsChanged({job.number: False for job in held}))

    def _targets(self, elements: Mapping[int, Iterable[int]]) -> list[Target]:
        """Name elements for the engine. Dependents come first: some schedulers release a deleted job's children."""
        targets = []
        for number in sorted(elements, reverse=True):
            job, chosen = self.state.jobs[number], sorted(elements[number])
            if job.id and chosen:
                targets.append(Target(job.id, chosen if len(chosen) < len(job.elements) else None))
        return targets
