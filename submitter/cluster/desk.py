"""Deals with the scheduler for one run, so that a crash at any point loses no job and runs none twice."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from ..engine.scheduler import SchedulerEngine
from ..errors import QueueFull, SchedulerError, SchedulerUnreachable
from ..ranges import format_ranges
from ..runner.element import bind
from ..store import files
from ..store.jobs import Job, JobKind
from ..store.layout import VOID
from ..store.run_state import Conflict, RunState
from .arrange import NewJob
from .orders import Orders
from .queue import Elements, Queue, targets

GUARD_DELAY_S = 15
OUTPUT_LINES = 6


class Refusal(Exception):
    def __init__(self, job: Job, error: SchedulerError) -> None:
        self.job, self.error = job, error


def as_ranges(elements: Elements) -> dict[str, str]:
    return {str(number): format_ranges(indices) for number, indices in elements.items()}


class Desk:
    def __init__(self, state: RunState, engine: SchedulerEngine) -> None:
        self.state, self.engine = state, engine
        self.orders = Orders(state, engine)
        self.queue = Queue(state, ())
        self.has_submitted = False

    @property
    def next_number(self) -> int:
        return len(self.state.jobs) + 1

    def look(self) -> None:
        """In this order: a job that the scheduler calls ended has by then written all that it will."""
        state = self.state
        state.read_ledger()
        rows = self.engine.query(state.header.id, state.folder) if state.jobs else []
        state.read_journals()
        for job in state.jobs.values():
            if job.id is None:
                # Its submitter never learnt the outcome. Adopt it, or see to it that it does nothing if it starts.
                found = next((row.id for row in rows if row.job == job.number), VOID)
                job.id = bind(state.folder, job.number, found)
                if job.id != found:
                    raise Conflict
        self.queue = Queue(state, rows)
        if self.queue.strays:
            self.engine.cancel(self.queue.strays)

    def submit(self, new: Sequence[NewJob], **also: Any) -> None:
        """Raises Refusal, SchedulerUnreachable or Conflict. `max_queued` refuses as the scheduler's own cap would."""
        cap = self.engine.options.max_queued
        fitting = len(new) if cap is None else self._count_fitting(new, cap)
        if fitting:
            self._send(new[:fitting], **also)
        if fitting < len(new):
            raise Refusal(new[fitting].job, QueueFull(f"Its jobs have taken all {cap} places of `max_queued`."))

    def _count_fitting(self, new: Sequence[NewJob], cap: int) -> int:
        """Follow-ups can outgrow the room that is kept for them: one may start before the last has left."""
        room = cap - sum(len(self.queue.live(job)) for job in self.state.jobs.values())
        return sum(taken <= room for taken in accumulate(max(1, len(entry.job.elements)) for entry in new))

    def _send(self, new: Sequence[NewJob], **also: Any) -> None:
        """Records the intent first."""
        state = self.state
        unsent = {entry.job.number: entry for entry in new}
        requests = [self.orders.request(entry.job) for entry in new]
        state.commit(jobs=[entry.job.to_json() for entry in new], **also)
        for entry in new:
            if entry.job.kind == "work":
                self.orders.write(entry)
        ids = {number: job.id for number, job in state.jobs.items() if job.id}
        try:
            for number, job_id in self.engine.submit(requests, ids):
                if job_id == VOID:
                    raise SchedulerError("The engine gave no id for a job that it submitted.")
                del unsent[number]
                self.has_submitted = True
                job = state.jobs[number]
                job.id = bind(state.folder, number, job_id)
                if job.id != job_id:
                    raise Conflict
                self.queue.assume_pending(job, job_id)
        except SchedulerError as error:
            first, *untried = unsent
            if untried and self.engine.capabilities.submits_one_by_one:
                state.announce(void=untried)
            if isinstance(error, SchedulerUnreachable):
                raise
            state.jobs[first].id = bind(state.folder, first, VOID)
            if not state.jobs[first].is_void:
                raise Conflict from None
            raise Refusal(state.jobs[first], error) from None

    def bar(self, elements: Elements) -> bool:
        """From now on they do nothing if they start. Returns whether that is new, so that some may just have begun."""
        unbarred = {n: indices for n, indices in elements.items() if not indices <= self.state.jobs[n].withdrawn}
        for number in unbarred:
            files.create(self.state.folder.job_barred(number), "")
        if unbarred:
            self.state.commit(withdrawn=as_ranges(unbarred))
        return bool(unbarred)

    def withdraw(self, elements: Elements) -> None:
        self.bar(elements)
        self.engine.cancel(targets(self.state, elements))

    def pending(self, *kinds: JobKind) -> list[Job]:
        return [job for job in self.state.jobs.values() if job.kind in kinds and self.queue.pending(job)]

    def dismiss(self, follow_ups: Sequence[Job]) -> None:
        if follow_ups:
            self.engine.cancel(targets(self.state, {job.number: [0] for job in follow_ups}))
        for job in follow_ups:
            self.queue.assume_gone(job)

    def post_guard(self, *, anew: bool = False, **also: Any) -> None:
        """A follow-up on a timer, which carries on if this process dies. It also shrinks grown jobs that wait."""
        if anew or not self.pending("guard"):
            self.submit([NewJob(Job(self.next_number, "guard", delay_s=GUARD_DELAY_S), [])], **also)

    def post_mortem(self, job: Job, element: int) -> tuple[str | None, str]:
        output = files.last_lines(self.engine.output_path(self.state.folder, job.number, element), OUTPUT_LINES)
        return self.engine.diagnose(output), output
