"""The scheduler's word on a run's jobs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from ..engine.scheduler import Seen, Target
from ..errors import SchedulerUnreachable
from ..store.jobs import Job
from ..store.run_state import RunState

Elements = dict[int, set[int]]
"""Array elements, by job number."""


class Queue:
    def __init__(self, state: RunState, rows: Sequence[Seen]) -> None:
        self._by_job: dict[int, dict[int, Seen]] = {}
        self.strays: list[Target] = []
        """Live jobs with our token that must not run: given up, duplicated, or requeued after their end."""
        for row in sorted(rows, key=lambda row: row.phase != "ended"):
            job = state.jobs.get(row.job)
            if job is None or job.id is None:
                continue
            if row.id == job.id:
                if max(row.elements, default=0) >= max(1, len(job.elements)):
                    raise SchedulerUnreachable(f"The scheduler lists elements that job {job.id} does not have.")
                self._by_job.setdefault(row.job, {}).update(dict.fromkeys(row.elements, row))
            if row.phase != "ended" and row.id != job.id:
                self.strays.append(Target(row.id))
            elif row.phase != "ended" and (revived := job.settled.intersection(row.elements)):
                self.strays.append(Target(row.id, sorted(revived)))

    def seen(self, job: Job, element: int = 0) -> Seen | None:
        return self._by_job.get(job.number, {}).get(element)

    def live(self, job: Job) -> dict[int, Seen]:
        return {element: row for element, row in self._by_job.get(job.number, {}).items() if row.phase != "ended"}

    def pending(self, job: Job) -> dict[int, Seen]:
        return {element: row for element, row in self.live(job).items() if row.phase != "running"}

    def startable(self, job: Job) -> list[int]:
        """Pending, and neither held nor given up by the scheduler."""
        return [element for element, row in self.live(job).items() if row.phase in ("waiting", "queued")]

    def assume_pending(self, job: Job, job_id: str) -> None:
        """For a job that was accepted after the scheduler was asked."""
        elements = range(max(1, len(job.elements)))
        row = Seen(job.number, job_id, elements, "held" if job.held else "waiting", slots=job.slots)
        self._by_job[job.number] = dict.fromkeys(elements, row)

    def assume_gone(self, job: Job) -> None:
        self._by_job.pop(job.number, None)


def targets(state: RunState, elements: Mapping[int, Iterable[int]]) -> list[Target]:
    """Dependents first, because some schedulers release the children of a deleted job."""
    found = []
    for number in sorted(elements, reverse=True):
        job, chosen = state.jobs[number], sorted(elements[number])
        if job.id and chosen:
            found.append(Target(job.id, chosen if len(chosen) < len(job.elements) else None))
    return found
