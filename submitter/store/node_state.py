"""The attempts and results of one node's chunks."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

from ..planning.chunks import task_name
from ..planning.plan import PlannedNode
from .journal import Attempt
from .ledger import Span, Verdict


class Origin(NamedTuple):
    """The run, node and chunk that made a result."""

    run: int
    node: int
    chunk: int


class NodeState:
    def __init__(self, planned: PlannedNode, linked_names: Sequence[str] = (), *, is_repeat: bool = False) -> None:
        self.planned, self._is_repeat = planned, is_repeat
        self.linked_names = linked_names
        """The names of the nodes in `planned.needs_each`."""
        self.chunks, self.input_stamps = planned.chunks, planned.input_stamps
        self.deferred: dict[str, Any] | None = None
        """While the run has yet to decide what it reuses: what `--redo` said of it. See `fan_outs`."""
        self.left_out: dict[int, Literal["skipped", "failed"]] = {}
        """The chunks that dependents go on without. The module `left_out` keeps this and the next up to date."""
        self.is_left_out = False
        self.asked_again: list[int] = []
        """The chunks that were left out last time."""
        self.error: str | None = None
        """Why its chunks could not be made."""
        self.not_reused_because: str | None = None
        self.results: dict[int, Attempt] = {}
        """The attempt that succeeded, by chunk."""
        self.reused: dict[int, Origin] = {}
        self.remade: dict[int, int] = {}
        """By chunk: the run whose result id it keeps, because only its deleted files are made again."""
        self.running_or_failed: dict[int, dict[int, Attempt]] = {}
        """By chunk and attempt number."""
        self.resumed_after: dict[int, int] = {}
        """By chunk: the last attempt before a resume. Retries count from there."""
        self.unbundled: set[int] = set()
        """The chunks that the run has taken out of bundles."""
        self._verdicts: dict[tuple[int, int], Verdict] = {}
        self._variants: dict[str, PlannedNode] = {}

    @property
    def total(self) -> int:
        return self.chunks.total if self.chunks else 0

    @property
    def reused_count(self) -> int:
        """How many chunks are reused. In a run that repeats another, this is known before their results are read."""
        return self.total if self._is_repeat else len(self.reused)

    def name_of(self, chunk: int) -> str:
        return task_name(self.planned.name, self.chunks, chunk)

    def planned_for(self, chunk: int) -> PlannedNode:
        """The planned node with the resources that this chunk's item asks for."""
        if not (self.chunks and self.chunks.resources):
            return self.planned
        if (key := repr(overrides := self.chunks.resources[chunk])) not in self._variants:
            self._variants[key] = self.planned.with_item_resources(overrides)
        return self._variants[key]

    def was_told_to_skip(self, chunk: int) -> bool:
        return any(attempt.reason == "skipped" for attempt in self.running_or_failed.get(chunk, {}).values())

    def record(self, chunk: int, attempt: Attempt) -> None:
        """Take in what a journal says of an attempt. A success always stands; otherwise a verdict gives the reason."""
        if attempt.reason is None and attempt.ended is not None:
            self.results[chunk] = attempt
            if self.left_out:
                self.left_out.pop(chunk, None)
            if (others := self.running_or_failed.get(chunk)) and others.pop(attempt.number, None) and not others:
                del self.running_or_failed[chunk]
            return
        if attempt.reason != "skipped" and (verdict := self._verdicts.get((chunk, attempt.number))):
            attempt = attempt._replace(
                reason=verdict.reason, detail=verdict.detail, time_s=attempt.time_s or verdict.time_s
            )
        self.running_or_failed.setdefault(chunk, {})[attempt.number] = attempt

    def judge(self, verdict: Verdict) -> None:
        self._verdicts[verdict.chunk, verdict.attempt] = verdict
        attempt = self.attempt(verdict.chunk, verdict.attempt) or Attempt(verdict.attempt, verdict.host)
        self.record(verdict.chunk, attempt)

    def attempt(self, chunk: int, number: int) -> Attempt | None:
        """The attempt with this number, unless it succeeded or never started."""
        return self.running_or_failed.get(chunk, {}).get(number)

    def has_concluded(self, chunk: int, number: int) -> bool:
        """Whether an attempt is known to have ended without a result. An interrupted one waits for its verdict."""
        attempt = self.attempt(chunk, number)
        return bool(attempt and (attempt.reason not in (None, "interrupted") or (chunk, number) in self._verdicts))

    def history(self, chunk: int) -> list[Attempt]:
        attempts = dict(self.running_or_failed.get(chunk, {}))
        if result := self.results.get(chunk):
            attempts[result.number] = result
        return [attempts[number] for number in sorted(attempts)]

    def latest(self, chunk: int) -> Attempt | None:
        if chunk in self.results or chunk not in self.running_or_failed:
            return self.results.get(chunk)
        return self.running_or_failed[chunk][max(self.running_or_failed[chunk])]

    def latest_attempts(self) -> dict[int, Attempt]:
        return {chunk: attempts[max(attempts)] for chunk, attempts in self.running_or_failed.items()} | self.results


def span_of(attempts: Iterable[Attempt]) -> Span | None:
    times = [(attempt.started, attempt.ended or attempt.started) for attempt in attempts if attempt.started]
    return (min(times)[0], max(end for _, end in times)) if times else None
