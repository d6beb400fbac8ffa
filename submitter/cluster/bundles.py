"""The part of `advance` that deals with bundles: it chooses new ones, and judges those that have ended.

A task is not blamed for its bundle's end, so it uses no retry. If it may be the cause, or is too long for a bundle, it
becomes a job of its own, where the usual rules apply.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Iterable
from dataclasses import replace

from ..bundle.claims import Claim, ClaimLog
from ..bundle.demand import MAX_FRUITLESS_BUNDLES, Demand, is_of_unknown_length
from ..ranges import format_ranges
from ..store import files
from ..store.grace import stops_within_s
from ..store.journal import Reason
from ..store.ledger import AttemptsJudged, ElementsSettled, Event, FruitlessBundlesCounted, Job, TasksUnbundled, Verdict
from ..store.readiness import Readiness, must_run
from ..store.run_state import RunState
from .bad_hosts import HostRecord
from .job_requests import JobRequests
from .outcomes import OUTPUT_LINES
from .scheduler_client import SchedulerClient

logger = logging.getLogger(__name__)

_CAUSES = {
    "out_of_memory": "the scheduler ended its bundle for using too much memory",
    "timeout": "its bundle reached its time limit",
    "cancelled": "its bundle was cancelled in the scheduler",
    "preempted": "its bundle was preempted",
    "parked": "the scheduler set its bundle aside",
    "lost": "its bundle was killed, or its host was lost",
}


class BundleChooser:
    """Makes one choice for one kind of bundle."""

    def __init__(self, demand: Demand, kind: int, requests: JobRequests, hosts: HostRecord) -> None:
        self._demand, self._state, self._kind, self._requests, self._hosts = demand, demand.state, kind, requests, hosts
        self.live = [job for job in demand.state.open_bundles() if job.bundle == kind]

    def unwanted(self) -> list[Job]:
        """The bundles that should not start. One that has started ends by itself."""
        state, has_no_work = self._state, not self._demand.has_work(self._kind)

        def is_outdated(job: Job) -> bool:
            return job.number <= state.jobs_before_bad_host and not set(self._to_avoid(job)) <= set(job.avoid)

        return [job for job in self.live if state.paused or has_no_work or job.fenced or is_outdated(job)]

    def wanted(self, first_number: int) -> list[Job]:
        is_refused, calls_advance = (
            self._kind in self._requests.refused_bundles,
            self._requests.capabilities.workers_submit,
        )
        sizes = [] if is_refused else self._demand.new_bundles(self._kind, self.live)
        jobs = [
            Job(number, "bundle", bundle=self._kind, calls_advance=calls_advance, **size._asdict())
            for number, size in enumerate(sizes, first_number)
        ]
        return [replace(job, avoid=self._to_avoid(job)) for job in jobs]

    def needs_polling(self) -> bool:
        """Whether follow-up jobs on a timer must look for what the bundles cannot submit themselves."""
        return any(not job.calls_advance for job in self.live) and self._demand.may_need_jobs(self._kind, self.live)

    def _to_avoid(self, bundle: Job) -> list[str]:
        if not (self._hosts.bad or self._hosts.suspects):
            return []
        return self._hosts.to_avoid(self._requests.usable_hosts_for(replace(bundle, avoid=[])), self._hosts.suspects)


class BundleJudge:
    """Records how bundles ended, and frees the tasks that they had claimed."""

    def __init__(self, client: SchedulerClient) -> None:
        self._client, self._state = client, client.state
        self._claims = ClaimLog(client.state.folder)
        self._wait_until: dict[int, float] = {}

    def judge_ended(self, read_at: float) -> bool:
        """Record how bundles ended. Returns False while a journal may still be on its way."""
        state = self._state
        ended = [job for job in state.jobs.values() if job.kind == "bundle" and not job.is_void and self._is_over(job)]
        if not ended:
            return True
        self._claims.read()
        for job in ended:
            # From here on its claims are all known, even if it only hangs.
            self._claims.close(job.number)
        held: dict[int, list[Claim]] = {job.number: [] for job in ended}
        for claim, number in self._claims.holders.items():
            if number in held and claim.is_open(state):
                held[number].append(claim)
        # A list, so that the wait starts for every one of them.
        judged = [self._judge(job, held[job.number], read_at) for job in ended if held[job.number] or not job.settled]
        return all(judged)

    def _is_over(self, job: Job) -> bool:
        seen, journals = self._client.queue.seen(job), self._state.element_journals(job.number, 0)
        if job.settled or seen is None or seen.phase in ("ended", "parked"):
            return True
        # One that was stopped is left to exit, so that the scheduler can say why. If it is requeued, it does no work.
        end = journals[-1].end if journals else None
        return end == "finished" or (end == "stopped" and seen.phase != "running")

    def _judge(self, job: Job, claims: list[Claim], read_at: float) -> bool:
        state = self._state
        attempts = {claim: state.nodes[claim.node].attempt(*claim[1:]) for claim in claims}
        if not all(attempt and attempt.ended for attempt in attempts.values()) and not self._has_waited(job, read_at):
            logger.info("waiting for the journals of bundle %d, which has ended", job.number)
            return False
        # A claim with no record was never used, unless there is a later one: then its journal is damaged.
        unused = {
            c for c in claims if not attempts[c] and c._replace(attempt=c.attempt + 1) not in self._claims.holders
        }
        self._claims.close(job.number, unused)
        cut_short, cause = [claim for claim in claims if claim not in unused], self._cause(job)
        reason: Reason = "interrupted" if state.cancelled else "preempted" if cause == "preempted" else "bundle_ended"
        detail = "the run was stopped" if state.cancelled else _CAUSES.get(cause, cause)
        verdicts = [Verdict(*claim, reason, detail) for claim in cut_short]
        leaving = [
            (claim.node, claim.chunk)
            for claim in cut_short
            if reason == "bundle_ended" and self._must_leave(job, claim, cause)
        ]
        if not self._has_others(job):
            # A bundle would only find that these are too long, like their siblings.
            nodes = (p for p in {position for position, _ in leaving} if is_of_unknown_length(state.nodes[p]))
            leaving += [
                (p, chunk) for p in nodes for chunk in range(state.nodes[p].total) if must_run(state.nodes[p], chunk)
            ]
        events: list[Event] = [ElementsSettled({job.number: {0}}), AttemptsJudged(verdicts)]
        events += [TasksUnbundled(_by_node(leaving))] if leaving else []
        state.commit(*events, *(() if job.settled or job.fenced or state.cancelled else self._count_if_fruitless(job)))
        return True

    def _has_others(self, job: Job) -> bool:
        """Whether another bundle of its kind is open, and so may be claiming tasks."""
        return any(other.bundle == job.bundle and other is not job for other in self._state.open_bundles())

    def _has_waited(self, job: Job, read_at: float) -> bool:
        """Tell workers that may have outlived their job to stop, and wait for that and for late journals."""
        if job.number not in self._wait_until:
            files.create(self._state.folder.claim_revoked(job.number, 0, 0), "")
            first = next(iter(self._state.element_journals(job.number, 0)), None)
            grace_s = self._client.requests.grace_s
            stop_s = (first and first.header.get("stops_within_s")) or stops_within_s(grace_s)
            wait_s = grace_s if first and first.end else max(grace_s, stop_s)
            self._wait_until[job.number] = time.monotonic() + wait_s
        return read_at >= self._wait_until[job.number]

    def _output(self, job: Job) -> str:
        return files.last_lines(self._client.engine.output_path(self._state.folder, job.number, 0), OUTPUT_LINES)

    def _cause(self, job: Job) -> str:
        seen, journals = self._client.queue.seen(job), self._state.element_journals(job.number, 0)
        if journals and journals[0].end == "finished":
            return "timeout"  # Only then does a bundle leave tasks unfinished of its own accord.
        return self._client.engine.diagnose(self._output(job)) or (seen and seen.reason) or "lost"

    def _must_leave(self, job: Job, claim: Claim, cause: str) -> bool:
        """Whether a task that was cut short is to be a job of its own."""
        node = self._state.nodes[claim.node]
        attempt = node.attempt(claim.chunk, claim.attempt)
        ran_s = attempt.ended - attempt.started if attempt and attempt.ended and attempt.started else 0
        is_too_long = cause == "timeout" and ran_s >= self._state.plan.bundles[job.bundle].time_s / 2
        was_cut_before = any(earlier.reason == "bundle_ended" for earlier in node.history(claim.chunk))
        return is_too_long or was_cut_before or cause == "out_of_memory"

    def _count_if_fruitless(self, job: Job) -> list[Event]:
        """Count a bundle that failed without starting a task. After too many, the last one's end unbundles the rest."""
        state, journals = self._state, self._state.element_journals(job.number, 0)
        if job.number in self._claims.holders.values() or (journals and journals[0].end == "finished"):
            return [FruitlessBundlesCounted((job.bundle, 0))] if state.fruitless_bundles.get(job.bundle) else []
        count = state.fruitless_bundles.get(job.bundle, 0) + 1
        if count < MAX_FRUITLESS_BUNDLES or self._has_others(job):
            return [FruitlessBundlesCounted((job.bundle, count))]
        seen = self._client.queue.seen(job)
        said = "\n".join(filter(None, [seen and seen.detail, self._output(job)]))
        because = f"{count} bundles in a row ended without starting a task." + (said and f" The last one said:\n{said}")
        return [FruitlessBundlesCounted((job.bundle, 0)), unbundle_all(state, job.bundle, because)]


def unbundle_all(state: RunState, kind: int, because: str) -> TasksUnbundled:
    """Make jobs of all tasks that are left for a kind of bundle. None of those bundles may be open."""
    left = Demand(Readiness(state)).left
    return TasksUnbundled(
        _by_node((p, chunk) for p, kinds in enumerate(left) for chunk in kinds.get(kind, ())), because
    )


def _by_node(tasks: Iterable[tuple[int, int]]) -> list[tuple[int, str]]:
    chunks: dict[int, set[int]] = {}
    for position, chunk in tasks:
        chunks.setdefault(position, set()).add(chunk)
    return [(position, format_ranges(members)) for position, members in chunks.items()]
