"""Judges the array elements that have ended without a result for every chunk."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from ..engine.scheduler import Seen
from ..store.jobs import Job
from ..store.journal import FINISHED, INTERRUPTED, STOPPED, Attempt
from ..store.node_state import Verdict
from ..store.run_state import RunState
from .queue import Elements, Queue

ElementKey = tuple[int, int]
PostMortem = Callable[[Job, int], tuple[str | None, str]]
"""The reason, if any, that a job's output shows, and the end of that output."""

_CAUSES = {
    "out_of_memory": "the scheduler ended it for using more memory than it asked for",
    "timeout": "the scheduler ended it at its time limit",
    "cancelled": "its job was cancelled in the scheduler",
    "preempted": "its job was preempted",
    "lost": "its job ended without a result: the host was lost or the runner was killed",
    "parked": "the scheduler set its job aside",
}


@dataclass
class Review:
    settled: Elements = field(default_factory=dict)
    verdicts: list[Verdict] = field(default_factory=list)
    parked: Elements = field(default_factory=dict)
    """Judged, and still to be removed from the queue."""
    doubts: set[ElementKey] = field(default_factory=set)
    """Ended, but their journals may not have reached this host yet."""


def review(state: RunState, queue: Queue, certain: Collection[ElementKey], post_mortem: PostMortem) -> Review:
    """`certain` elements are past doubt: their grace is over, or they were cancelled before they could start."""
    result = Review()
    doubtful_nodes: set[int] = set()
    for job in state.jobs.values():
        for index in state.open_elements(job):
            seen = queue.seen(job, index)
            if seen and seen.phase == "parked" and index not in job.withdrawn:
                result.parked.setdefault(job.number, set()).add(index)
                result.verdicts += _Ending(state, job, index, seen).verdicts(post_mortem)
            if seen and seen.phase != "ended":
                continue
            ending = _Ending(state, job, index, seen)
            if (job.number, index) in certain or ending.is_whole(doubtful_nodes):
                result.settled.setdefault(job.number, set()).add(index)
                result.verdicts += ending.verdicts(post_mortem)
            else:
                result.doubts.add((job.number, index))
                doubtful_nodes.add(job.node)
    return result


class _Ending:
    def __init__(self, state: RunState, job: Job, index: int, seen: Seen | None) -> None:
        self.state, self.job, self.index, self.seen = state, job, index, seen
        self.reason = seen.reason if seen else None
        self.withdrawn = index in job.withdrawn
        node = state.nodes[job.node]
        self.unstarted: list[int] = []
        self.cut_short: dict[int, Attempt] = {}
        self.failed: dict[int, Attempt] = {}
        for chunk in job.elements[index]:
            if chunk in node.results:
                continue
            attempt = node.attempt(chunk, job.attempt(chunk))
            if attempt is None:
                self.unstarted.append(chunk)
            else:
                (self.cut_short if attempt.reason in (None, INTERRUPTED) else self.failed)[chunk] = attempt

    def is_whole(self, doubtful_nodes: set[int]) -> bool:
        """Whether no result of this element can still turn up."""
        end = self.state.element_end(self.job.number, self.index)
        if end == FINISHED or not (self.unstarted or self.cut_short):
            return True
        # After a stop the scheduler may have started it again, unless it says otherwise.
        if end == STOPPED and self.reason in ("timeout", "cancelled", "preempted", "out_of_memory"):
            return True
        if self.cut_short:
            return False
        return self.reason == "never" or all(self._cannot_have_run(chunk, doubtful_nodes) for chunk in self.unstarted)

    def _cannot_have_run(self, chunk: int, doubtful_nodes: set[int]) -> bool:
        nodes = self.state.nodes
        planned = nodes[self.job.node].planned
        lacking = [other for other in planned.needs_each if chunk not in nodes[other].results]
        lacking += [other for other in planned.needs if len(nodes[other].results) < nodes[other].total]
        return not doubtful_nodes.issuperset(lacking)

    def verdicts(self, post_mortem: PostMortem) -> list[Verdict]:
        if self.withdrawn:
            return [self._verdict(chunk, INTERRUPTED, "its job was cancelled") for chunk in self.cut_short]
        if self.reason == "never":
            return []
        diagnosis, output = post_mortem(self.job, self.index)
        reason = diagnosis or self.reason or "lost"
        evidence = [_CAUSES.get(reason, reason), self.seen.detail if self.seen else None, output]
        detail = "\n".join(filter(None, evidence))
        victims = list(self.cut_short)
        if reason == "out_of_memory":
            victims += [chunk for chunk, attempt in self.failed.items() if attempt.reason in ("exit", "signal")]
        # Chunks that never started go again for free. That cannot repeat for ever: each round has fewer
        # chunks left or fewer jobs to wait for, and with neither excuse the attempt counts.
        excused = bool(self.job.links) or len(self.unstarted) < len(self.job.elements[self.index])
        is_parked = self.seen is not None and self.seen.phase == "parked"
        if reason == "cancelled" or (is_parked and not victims) or not (excused or reason == "preempted"):
            victims += self.unstarted
        return [self._verdict(chunk, reason, detail) for chunk in victims]

    def _verdict(self, chunk: int, reason: str, detail: str) -> Verdict:
        time_s = self.seen.time_s if self.seen and reason == "timeout" else None
        return Verdict(self.job.node, chunk, self.job.attempt(chunk), reason, detail, time_s)
