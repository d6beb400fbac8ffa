"""The attempts and results of one node's chunks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from ..planning.chunks import task_name
from ..planning.plan import PlannedNode
from ..planning.resources import with_overrides
from ..ranges import parse_ranges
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
        self.is_only_reused = False
        """It has waited for an earlier run, and found nothing to change in its folder. See `shared_nodes`."""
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
        self.skipped_by: dict[int, str] = {}
        """By chunk: the user who has asked to skip it."""
        self.unconfirmed_skips: set[int] = set()
        """Those of them that may still be running. The run goes on without a chunk only once it is not."""
        self.all_skipped_by: str | None = None
        """The user who skipped the node before its chunks were known."""
        self.restarted_by: dict[tuple[int, int], str] = {}
        """By chunk and attempt: the user who has asked to end it and try again."""
        self.controlled_at: dict[int, list[float]] = {}
        """By chunk: when users have retried or skipped it."""
        self.has_allowed_failures = self.allowed_in_ledger = False
        """Whether `left_out` has failed chunks, and whether the ledger says so."""
        self.updates: dict[int | None, dict[str, Any]] = {}
        """By chunk, and under None for all: the fields of `Resources` that users have changed."""
        self.jobs_before_update: dict[int | None, int] = {}
        """Likewise: how many jobs the run had then."""
        self.jobs_before_reordering = 0
        """How many jobs the run had when a user last changed the order in which this node's jobs are to start."""
        self._retries: dict[int, int] = {}
        self._has_new_retries = False
        self._retries_until_retried: dict[int, int] = {}
        """By chunk: the number that it had before an update which would have failed or revived it."""
        self._verdicts: dict[tuple[int, int], Verdict] = {}
        self._variants: dict[str, PlannedNode] = {}

    @property
    def awaited_runs(self) -> Sequence[str]:
        """While it waits for its turn: the earlier runs that were using its folder at submission."""
        return self.deferred.get("after", ()) if self.deferred else ()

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
        """The planned node with the resources that this chunk's item asks for, or that a user has given it."""
        of_items = self.chunks and self.chunks.resources
        if not (of_items or chunk in self.updates):
            return self.planned
        overrides = {**(of_items[chunk] if of_items else {}), **self.updates_of(chunk)}
        if (key := repr(overrides)) not in self._variants:
            self._variants[key] = self.planned.with_item_resources(overrides)
        return self._variants[key]

    def updates_of(self, chunk: int) -> dict[str, Any]:
        return self.updates.get(None, {}) | self.updates.get(chunk, {})

    @property
    def has_mixed_resources(self) -> bool:
        """Whether its chunks may ask for different things."""
        return bool(self.chunks and self.chunks.resources) or len(self.updates) > (None in self.updates)

    def retries_of(self, chunk: int) -> int:
        return self._retries_until_retried.get(chunk, self._retries.get(chunk, self.planned.retries))

    def retry_reasons(self, chunk: int) -> Sequence[str]:
        """The only reasons for which the chunk is retried, if any. Retries that a user gives apply to every failure."""
        is_updated = (self._has_new_retries or chunk in self._retries) and chunk not in self._retries_until_retried
        return () if is_updated else self.planned.retry_on

    def count_retries_anew(self, chunk: int, last_attempt: int) -> None:
        self.resumed_after[chunk] = last_attempt
        self._retries_until_retried.pop(chunk, None)

    def update(self, chunks: Sequence[int] | None, values: Mapping[str, Any], job_count: int) -> None:
        """Change what some chunks or, with None, all ask for. The run has `job_count` jobs so far."""
        of_node = {key: values[key] for key in ("retries", "priority") if key in values}
        resources = {key: value for key, value in values.items() if key not in (*of_node, "kept")}
        kept = {chunk: self.retries_of(chunk) for chunk in parse_ranges(values.get("kept", ""))}
        if chunks is None:
            self.planned = replace(self.planned, resources=with_overrides(self.planned.resources, resources), **of_node)
            self._variants = {}
        if "retries" in values:
            self._has_new_retries |= chunks is None
            self._retries = {} if chunks is None else self._retries | dict.fromkeys(chunks, values["retries"])
            others = () if chunks is None else self._retries_until_retried.keys() - set(chunks)
            self._retries_until_retried = {chunk: self._retries_until_retried[chunk] for chunk in others} | kept
        targets: Iterable[int | None] = [None, *self.updates] if chunks is None else chunks
        for target in targets if resources else ():
            self.updates[target] = self.updates.get(target, {}) | resources
            self.jobs_before_update[target] = job_count

    def was_updated_since(self, job: int, chunk: int) -> bool:
        """Whether a user has changed the chunk's resources since the job with this number was made."""
        return job <= max(self.jobs_before_update.get(None, 0), self.jobs_before_update.get(chunk, 0))

    def why_to_end(self, chunk: int, attempt: int) -> str | None:
        """Say who wants this attempt ended, if anyone does."""
        if chunk in self.skipped_by:
            return f"{self.skipped_by[chunk]} ended it to skip it"
        user = self.restarted_by.get((chunk, attempt))
        return user and f"{user} ended it to run it again"

    def was_told_to_skip(self, chunk: int) -> bool:
        """Whether its `when` command has said no, or a user's skip of it is confirmed."""
        if chunk in self.skipped_by and chunk not in self.unconfirmed_skips:
            return True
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
