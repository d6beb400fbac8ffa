"""Judges the array elements that have ended without a result for every chunk, and records why their tasks failed.

This decides which chunks of a dead job lose an attempt. `store.retries` decides whether they get another.
"""

from __future__ import annotations

import logging
import time
from typing import cast

from ..planning.bundles import why_alone
from ..store import files
from ..store.journal import Attempt, Reason
from ..store.ledger import AttemptsJudged, Elements, ElementsFenced, ElementsSettled, Job, Verdict
from ..store.readiness import Readiness, is_done
from ..store.retries import has_failed_for_good
from .scheduler_client import Queue, SchedulerClient, has_finished

logger = logging.getLogger(__name__)

ElementKey = tuple[int, int]
"""A job's number and an array index."""
OUTPUT_LINES = 6
_CAUSES: dict[Reason, str] = {
    "out_of_memory": "the scheduler ended it for using more memory than it asked for",
    "timeout": "the scheduler ended it at its time limit",
    "cancelled": "its job was cancelled in the scheduler",
    "preempted": "its job was preempted",
    "lost": "its job ended without a result: the host was lost or the runner was killed",
    "parked": "the scheduler set its job aside",
}


def element_keys(elements: Elements) -> list[ElementKey]:
    return [(number, index) for number, indices in elements.items() for index in indices]


class Judge:
    """Records how array elements ended. A missing result gets a grace period, as journals can show late here."""

    def __init__(self, client: SchedulerClient) -> None:
        self._client = client
        self._never_started: set[ElementKey] = set()
        self._wait_until: dict[ElementKey, float] = {}
        self._revoked: set[str] = set()

    def note_never_started(self, elements: Elements) -> None:
        """Note elements that were cancelled while pending. They wrote nothing, so they need no grace period."""
        # One that is pending because it was requeued may still have a runner on a host that hangs.
        state = self._client.state
        self._never_started.update(k for k in element_keys(elements) if all(j.end for j in state.element_journals(*k)))

    def judge_ended(self, read_at: float) -> bool:
        """Record how elements ended. Returns False while a journal may still be on its way."""
        client, state = self._client, self._client.state
        overdue = {key for key, until in self._wait_until.items() if read_at >= until}
        certain, readiness = overdue | self._never_started, Readiness(state)
        settled: Elements = {}
        parked: Elements = {}
        verdicts: list[Verdict] = []
        uncertain: set[ElementKey] = set()
        # A result from a bundle can be late to show here at any time.
        uncertain_nodes = {p for p, node in enumerate(state.plan.nodes) if state.plan.bundles and not why_alone(node)}
        for job in state.work_jobs():
            for index in state.open_elements(job):
                seen = client.queue.seen(job, index)
                if seen and seen.phase == "parked" and index not in job.fenced:
                    # It is judged now, and fenced so that it is then removed from the queue.
                    parked.setdefault(job.number, set()).add(index)
                    verdicts += _EndedElement(client, job, index).verdicts()
                if seen and seen.phase != "ended" and not (seen.phase == "running" and self._is_exiting(job, index)):
                    continue
                element = _EndedElement(client, job, index)
                is_known = element.is_fully_known(readiness, uncertain_nodes)
                if is_known or (not self._revoke_claim(element) and (job.number, index) in certain):
                    settled.setdefault(job.number, set()).add(index)
                    verdicts += element.verdicts()
                else:
                    uncertain.add((job.number, index))
                    uncertain_nodes.add(job.node)
        for number in {number for number, _ in overdue if number in settled}:
            # A start that a hung host has held up must find that it comes too late.
            files.create(state.folder.job_fenced(number), "")
        if settled or parked:
            state.commit(ElementsSettled(settled), ElementsFenced(parked), AttemptsJudged(verdicts))
        in_grace = time.monotonic() + client.requests.grace_s
        self._wait_until = {key: self._wait_until.get(key, in_grace) for key in uncertain}
        if uncertain:
            logger.info("waiting for the journals of %d array elements that have ended", len(uncertain))
        return not uncertain

    def _is_exiting(self, job: Job, index: int) -> bool:
        """Whether a runner has recorded the end of all its tasks, so that their retries need not wait for its exit."""
        if not has_finished(self._client.state, job, index):
            return False
        element = _EndedElement(self._client, job, index)
        # Only the scheduler may know that a kill was for lack of memory.
        was_killed = any(a.reason in ("exit", "signal") and (a.exit_code or 0) > 128 for a in element.failed.values())
        is_final = any(has_failed_for_good(self._client.state.nodes[job.node], chunk) for chunk in element.failed)
        return not (element.unstarted or element.cut_short or was_killed or is_final)

    def _revoke_claim(self, element: _EndedElement) -> bool:
        """Tell a runner that may have outlived its job to stop, and start the wait for that. Returns False if done."""
        key, wait_s = (element.job.number, element.index), None
        for claim, journal in enumerate(element.journals):
            if journal.header and not journal.end and journal.path not in self._revoked:
                files.create(element.state.folder.claim_revoked(*key, claim), "")
                self._revoked.add(journal.path)
                wait_s = max(self._client.requests.grace_s, journal.header.get("stops_within_s", 0))
                self._wait_until[key] = time.monotonic() + wait_s
        return wait_s is not None


def confirm_failures(client: SchedulerClient, retry: Job) -> bool:
    """Ask the scheduler about the jobs that a retry did not wait for. Returns False if one has yet to end.

    It may say that a task which seemed only to fail ran out of memory. That retry is then fenced, to get more.
    """
    state, retried = client.state, {chunk: index for index, pack in enumerate(retry.elements) for chunk in pack}
    client.queue = Queue(state, client.read())
    earlier = [
        (job, i) for job in state.work_jobs() if job.node == retry.node and job is not retry for i in job.settled
    ]
    if any(index in client.queue.live(job) for job, index in earlier):
        return False
    verdicts = [
        verdict
        for job, index in earlier
        for verdict in _EndedElement(client, job, index).verdicts()
        if verdict.reason == "out_of_memory"
        and verdict.chunk in retried
        and verdict.attempt + 1 == retry.attempt(verdict.chunk)
        if (attempt := state.nodes[job.node].attempt(verdict.chunk, verdict.attempt))
        and attempt.reason != verdict.reason
    ]
    if verdicts:
        files.create(state.folder.job_fenced(retry.number), "")
        fenced = ElementsFenced({retry.number: {retried[verdict.chunk] for verdict in verdicts}})
        state.commit_regardless(fenced, AttemptsJudged(verdicts))
    return True


class _EndedElement:
    def __init__(self, client: SchedulerClient, job: Job, index: int) -> None:
        self.state, self.engine, self.job, self.index = client.state, client.engine, job, index
        self.seen = client.queue.seen(job, index)
        self.reason = self.seen.reason if self.seen else None
        self.journals = self.state.element_journals(job.number, index)
        node = self.state.nodes[job.node]
        self.unstarted: list[int] = []
        self.cut_short: dict[int, Attempt] = {}
        self.failed: dict[int, Attempt] = {}
        for chunk in job.elements[index]:
            if chunk in node.results or node.was_told_to_skip(chunk):
                continue
            attempt = node.attempt(chunk, job.attempt(chunk))
            if attempt is None:
                self.unstarted.append(chunk)
            else:
                (self.cut_short if attempt.reason in (None, "interrupted") else self.failed)[chunk] = attempt

    def is_fully_known(self, readiness: Readiness, uncertain_nodes: set[int]) -> bool:
        """Whether no result of this element can still turn up."""
        end = self.journals[-1].end if self.journals else None
        if end == "finished" or not (self.unstarted or self.cut_short):
            return True
        # After a stop the scheduler may have started it again, unless it says why it ended it.
        # It may also have been stopped while it was still waiting for an earlier runner to end.
        have_all_ended = end and all(journal.end for journal in self.journals)
        if have_all_ended and self.reason in ("timeout", "cancelled", "preempted", "out_of_memory"):
            return True
        if self.cut_short:
            return False
        return self.reason == "never" or all(
            self._was_never_ready(readiness, c, uncertain_nodes) for c in self.unstarted
        )

    def _was_never_ready(self, readiness: Readiness, chunk: int, uncertain_nodes: set[int]) -> bool:
        """Whether the chunk lacks a prerequisite's result that cannot merely be late."""
        position, nodes = self.job.node, self.state.nodes
        lacking = [other for other in readiness.unmet_nodes(position) if not is_done(nodes[other])]
        lacking += [other for other, _ in readiness.unmet_chunks(position, chunk)]
        return not uncertain_nodes.issuperset(lacking)

    def verdicts(self) -> list[Verdict]:
        job = self.job
        if self.index in job.fenced:
            causes = (self.state.nodes[job.node].why_to_end(chunk, job.attempt(chunk)) for chunk in self.cut_short)
            cause = next(filter(None, causes), "its job was cancelled")
            return [self._verdict(chunk, "interrupted", cause) for chunk in self.cut_short]
        if self.reason == "never":
            return []
        output = files.last_lines(self.engine.output_path(self.state.folder, job.number, self.index), OUTPUT_LINES)
        reason = cast("Reason", self.engine.diagnose(output) or self.reason or "lost")
        detail = "\n".join(filter(None, [_CAUSES.get(reason, reason), self.seen.detail if self.seen else None, output]))
        failing = list(self.cut_short)
        if reason == "out_of_memory":
            failing += [chunk for chunk, attempt in self.failed.items() if attempt.reason in ("exit", "signal")]
        # A chunk that never started uses no retry if its job waited for others, or got through some other chunk.
        # That cannot repeat for ever, because each new job has fewer jobs to wait for or fewer chunks.
        is_free = reason == "preempted" or bool(job.links) or len(self.unstarted) < len(job.elements[self.index])
        is_parked = self.seen is not None and self.seen.phase == "parked"
        if reason == "cancelled" or (is_parked and not failing) or not is_free:
            failing += self.unstarted
        return [self._verdict(chunk, reason, detail) for chunk in failing]

    def _verdict(self, chunk: int, reason: Reason, detail: str) -> Verdict:
        time_s = self.seen.time_s if self.seen and reason == "timeout" else None
        return Verdict(
            self.job.node, chunk, self.job.attempt(chunk), reason, detail, time_s, self.seen and self.seen.host
        )
