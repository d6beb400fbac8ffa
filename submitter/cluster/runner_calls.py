"""Decides when a work job's runner calls the scheduler itself, to save a follow-up job's wait in the queue."""

from __future__ import annotations

import math
from collections.abc import Mapping
from itertools import islice

from ..planning.bundles import CHUNKS_PER_MB
from ..store.ledger import Job
from ..store.run_state import RunState
from .job_requests import JobRequests, NewJob, is_elastic
from .scheduler_client import Queue

MAX_RESIZE_CHECKS = 16
ADVANCE_MEMORY_MB = 100
"""A runner with less memory than this leaves `advance` to a follow-up job."""


class RunnerCalls:
    """`jobs` includes the new ones. `needed` has, by queued node, the jobs that it waits for as a whole."""

    def __init__(
        self,
        state: RunState,
        queue: Queue,
        requests: JobRequests,
        jobs: Mapping[int, Job],
        needed: Mapping[int, dict[int, str]],
    ) -> None:
        self._state, self._requests, self._jobs, self._needed = state, requests, jobs, needed
        self._min_memory_mb = ADVANCE_MEMORY_MB + sum(node.total for node in state.nodes) // CHUNKS_PER_MB
        self._exiting_nodes = {job.node for job in state.work_jobs() if job.settled & queue.live(job).keys()}

    def add_to(self, new: NewJob, *, acts_at_end: bool) -> NewJob:
        """With `acts_at_end`, there is something to submit after the job even if it succeeds."""
        job, plan = new.job, self._state.plan
        if self._requests.capabilities.workers_submit and (job.memory_mb or math.inf) >= self._min_memory_mb:
            may_run_again = plan.nodes[job.node].may_run_again
            new = new._replace(advances="always" if acts_at_end else "on_failure" if may_run_again else "never")
        released = [other for other in plan.dependents[job.node] if self._requests.resizes and other in self._needed]
        others = {self._last_needed(other, job) for other in released if is_elastic(self._state, other)}
        return new._replace(
            resize_after=sorted(others) if len(others) <= MAX_RESIZE_CHECKS else [()],
            confirms=bool(job.attempts and job.memory_mb) and job.node in self._exiting_nodes,
        )

    def _last_needed(self, position: int, job: Job) -> tuple[tuple[int, int], ...]:
        """A few of the jobs that a node waits for, with their sizes. This job is among them, if it is needed."""
        needed = self._needed[position]
        numbers = dict.fromkeys([*islice(reversed(needed), MAX_RESIZE_CHECKS), *[job.number] * (job.number in needed)])
        return tuple((number, len(self._jobs[number].elements)) for number in numbers)
