"""Queues the follow-ups that `wake` asks for."""

from __future__ import annotations

from collections.abc import Iterable

from ..store.jobs import Job
from .arrange import NewJob
from .desk import Desk, Refusal
from .submitting import Submitter
from .wake import Wake

POLLS_PER_TRY, MAX_TRIES = 12, 240
"""For a queue that other runs have filled."""
POLLS_PER_FOLLOW_UP = 6
"""For a scheduler whose follow-ups can only wait on a timer."""
POLLS_PER_PATROL = 120
"""For a follow-up that only looks for parked jobs."""


def queue_successors(desk: Desk, submitter: Submitter, wake: Wake) -> list[Job]:
    """Returns those that are to stay in the queue. Raises QueueFull."""
    usable = [job for job in desk.pending("follow-up") if desk.queue.startable(job)]
    if submitter.queue_full and not wake.live and _polls_in_a_row(desk.state.jobs.values()) >= MAX_TRIES:
        raise submitter.queue_full
    successors: list[Job] = []
    for links in wake.wanted():
        job = next((job for job in reversed(usable) if wake.is_served(links, job)), None)
        while job is None and not submitter.barred:
            job = Job(desk.next_number, "follow-up", links, 0 if links else _poll_delay_s(desk, submitter, wake))
            try:
                desk.submit([NewJob(job, [])])
            except Refusal as refusal:
                job = None
                submitter.note_refused_follow_up(refusal.error)
                if submitter.barred:
                    break
                # The queue is full. One successor is enough, and for that one the older follow-ups make room.
                if successors:
                    return successors
                if not (older := desk.pending("follow-up", "guard")):
                    raise refusal.error from None
                desk.dismiss(older)
        successors += [job] if job else []
    return successors


def _poll_delay_s(desk: Desk, submitter: Submitter, wake: Wake) -> int:
    polls = POLLS_PER_TRY if submitter.queue_full else POLLS_PER_PATROL if any(wake.wanted()) else POLLS_PER_FOLLOW_UP
    return max(1, round(polls * desk.engine.options.poll_s))


def _polls_in_a_row(jobs: Iterable[Job]) -> int:
    polls = 0
    for job in jobs:
        if not job.is_void:
            polls = 0 if job.kind == "work" else polls + (job.kind == "follow-up" and not job.links)
    return polls
