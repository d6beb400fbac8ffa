"""What has happened to one node's chunks, and the retry policy that follows from it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from ..planning.plan import PlannedNode
from .journal import INTERRUPTED, Attempt

FREE_REASONS = (None, INTERRUPTED, "preempted")
"""These use no retry."""
FINAL_REASONS = ("refused", "cancelled")
"""These get no retry."""


class Origin(NamedTuple):
    """Where a result was made. With the chunk's identity, the run's number is the result's id."""

    run: int
    node: int
    chunk: int


class Verdict(NamedTuple):
    """Why an attempt ended, where its runner could not say."""

    node: int
    chunk: int
    attempt: int
    reason: str
    detail: str | None = None
    time_s: int | None = None


class Request(NamedTuple):
    attempt: int
    memory_mb: int | None
    time_s: int | None


class NodeState:
    def __init__(self, planned: PlannedNode) -> None:
        self.planned = planned
        self.chunks = planned.chunks
        self.error: str | None = None
        """Why its chunks could not be made."""
        self.fresh_because: str | None = None
        """Why earlier results were not reused."""
        self.results: dict[int, Attempt] = {}
        self.reused: dict[int, Origin] = {}
        self.tries: dict[int, dict[int, Attempt]] = {}
        """Attempts that are running or did not succeed, by chunk and number."""
        self.forgiven: dict[int, int] = {}
        """The last attempt before a resume. Retries count from there."""
        self._verdicts: dict[tuple[int, int], Verdict] = {}

    @property
    def total(self) -> int:
        return self.chunks.total if self.chunks else 0

    @property
    def is_done(self) -> bool:
        return self.chunks is not None and self.error is None and len(self.results) == self.chunks.total

    def record(self, chunk: int, attempt: Attempt) -> None:
        if attempt.reason is None and attempt.ended is not None:
            self.results[chunk] = attempt
            if (tries := self.tries.get(chunk)) and tries.pop(attempt.number, None) and not tries:
                del self.tries[chunk]
            return
        if verdict := self._verdicts.get((chunk, attempt.number)):
            attempt = attempt._replace(
                reason=verdict.reason, detail=verdict.detail, time_s=attempt.time_s or verdict.time_s
            )
        self.tries.setdefault(chunk, {})[attempt.number] = attempt

    def judge(self, verdict: Verdict) -> None:
        self._verdicts[verdict.chunk, verdict.attempt] = verdict
        self.record(verdict.chunk, self.attempt(verdict.chunk, verdict.attempt) or Attempt(verdict.attempt))

    def attempt(self, chunk: int, number: int) -> Attempt | None:
        return self.tries[chunk].get(number) if chunk in self.tries else None

    def history(self, chunk: int) -> list[Attempt]:
        attempts = dict(self.tries.get(chunk, {}))
        if result := self.results.get(chunk):
            attempts[result.number] = result
        return [attempts[number] for number in sorted(attempts)]

    def latest(self, chunk: int) -> Attempt | None:
        if chunk in self.results or chunk not in self.tries:
            return self.results.get(chunk)
        return self.tries[chunk][max(self.tries[chunk])]

    def latest_attempts(self) -> dict[int, Attempt]:
        return {chunk: tries[max(tries)] for chunk, tries in self.tries.items()} | self.results

    def failures(self, chunk: int) -> list[Attempt]:
        """Those that count against the retries."""
        since = self.forgiven.get(chunk, 0)
        return [a for a in self.tries.get(chunk, {}).values() if a.number > since and a.reason not in FREE_REASONS]

    def has_given_up(self, chunk: int) -> bool:
        if chunk in self.results or chunk not in self.tries:
            return False
        failures = self.failures(chunk)
        return len(failures) > self.planned.retries or any(a.reason in FINAL_REASONS for a in failures)

    def next_request(self, chunk: int, most_memory_mb: int | None, most_time_s: int | None) -> Request:
        """Twice what ran out, up to the ceilings. Read from the attempts, so a raise survives a resume."""
        memory_mb, time_s = self.planned.resources.memory_mb, self.planned.resources.time_s
        tries = self.tries.get(chunk, {})
        for number in sorted(tries):
            attempt = tries[number]
            if attempt.reason == "out_of_memory":
                memory_mb = _doubled(attempt.memory_mb or memory_mb, most_memory_mb)
            elif attempt.reason == "timeout":
                time_s = _doubled(attempt.time_s or time_s, most_time_s)
        return Request(max(tries, default=0) + 1, memory_mb, time_s)


def span_of(attempts: Iterable[Attempt]) -> tuple[float, float] | None:
    """First start and last end."""
    times = [(attempt.started, attempt.ended or attempt.started) for attempt in attempts if attempt.started]
    return (min(times)[0], max(end for _, end in times)) if times else None


def _doubled(amount: int | None, ceiling: int | None) -> int | None:
    return amount and max(amount, min(2 * amount, ceiling or 2 * amount))


def lowest(*limits: int | None) -> int | None:
    return min((limit for limit in limits if limit), default=None)
