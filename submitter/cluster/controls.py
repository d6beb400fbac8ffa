"""Finds the jobs that are in the way of what users have retried, skipped or updated. `advance` acts on them.

A pending element is fenced, and so replaced. A running one is cancelled if its task is to be ended. Otherwise it is
only fenced, which lets it finish its task and leaves the rest of its pack to another job.
"""

from __future__ import annotations

from ..bundle.claims import ClaimLog
from ..bundle.demand import is_between_attempts, kind_of
from ..store.ledger import Elements, Job
from ..store.node_state import NodeState
from ..store.readiness import Task, dependencies
from .scheduler_client import SchedulerClient


def is_retried_out_of(node: NodeState, job: Job, chunk: int) -> bool:
    """Whether a user has retried a chunk that has failed in this job. It need not wait for the rest of its pack."""
    attempt = job.attempt(chunk)
    is_retried = chunk in node.controlled_at and node.resumed_after.get(chunk, 0) >= attempt
    return is_retried and node.has_concluded(chunk, attempt)


class Controls:
    """What `look` has last found."""

    def __init__(self, client: SchedulerClient) -> None:
        self._client, self._state, self._claims = client, client.state, ClaimLog(client.state.folder)
        self.to_fence: Elements = {}
        self.to_cancel: Elements = {}
        self.claimed: set[Task] = set()
        """The tasks that a bundle may start or be running."""
        self.held: set[Task] = set()
        """Those, and the tasks to be skipped that a job may start or be running."""
        self.waits_for_bundles = False
        self._waits_for_jobs = False

    @property
    def is_unfinished(self) -> bool:
        """Whether something will be left to do when a task ends, which may be long before its job does."""
        return self._waits_for_jobs or self.waits_for_bundles

    def look(self) -> None:
        state, queue = self._state, self._client.queue
        self.to_fence, self.to_cancel, self._waits_for_jobs = {}, {}, False
        self.claimed = self._claims.open_after(state) if state.plan.bundles else set()
        self.held = set(self.claimed)
        self.waits_for_bundles = any(map(self._must_leave_bundle, self.claimed))
        for job in state.open_bundles():
            if job.number <= state.jobs_before_priority and queue.pending(job) and not job.fenced:
                self.to_fence[job.number] = {0}
        for job in state.work_jobs():
            live = queue.live(job)
            for index in state.open_elements(job):
                self._look_at(job, index, live[index].phase if index in live else "ended")

    def _must_leave_bundle(self, task: Task) -> bool:
        position, chunk = task
        node = self._state.nodes[position]
        if chunk in node.unconfirmed_skips or ((last := node.latest(chunk)) and node.why_to_end(chunk, last.number)):
            return chunk in node.unconfirmed_skips or not is_between_attempts(node, chunk)
        return bool(node.updates) and is_between_attempts(node, chunk) and kind_of(self._state, *task) is None

    def _look_at(self, job: Job, index: int, phase: str) -> None:
        node, pack = self._state.nodes[job.node], job.elements[index]
        chunks = [c for c in pack if c not in node.results and not node.has_concluded(c, job.attempt(c))]
        to_skip = node.unconfirmed_skips.intersection(chunks)
        self.held.update((job.node, chunk) for chunk in to_skip)
        started = [chunk for chunk in chunks if node.attempt(chunk, job.attempt(chunk))]
        is_updated = any(node.was_updated_since(job.number, chunk) for chunk in chunks if chunk not in started)
        must_end = any(node.why_to_end(chunk, job.attempt(chunk)) for chunk in started)
        if phase == "ended" or not chunks:
            return
        if phase != "running":
            is_in_the_way = bool(to_skip) or is_updated or self._is_outdated(job, chunks)
        else:
            is_in_the_way = must_end or bool(to_skip) or (is_updated and len(pack) > 1)
            self._waits_for_jobs |= is_in_the_way
            if must_end or len(to_skip) == len(chunks):
                self.to_cancel.setdefault(job.number, set()).add(index)
        if is_in_the_way and index not in job.fenced:
            self.to_fence.setdefault(job.number, set()).add(index)

    def _is_outdated(self, job: Job, chunks: list[int]) -> bool:
        """Whether a pending element is out of order by now, or expects a result that a skip has taken away."""
        state, node = self._state, self._state.nodes[job.node]
        if job.number <= max(state.jobs_before_priority, node.jobs_before_reordering):
            return True
        if job.number > state.jobs_before_skip or not job.links:
            return False
        needs = dependencies(node)
        # A node with no chunks passes its prerequisites on.
        return any(state.nodes[other].left_out or not state.nodes[other].total for other in needs.on_nodes) or any(
            not state.nodes[link.node].left_out.keys().isdisjoint(link.prerequisites(chunk))
            for link in needs.on_chunks
            for chunk in chunks
            if chunk not in node.left_out
        )
