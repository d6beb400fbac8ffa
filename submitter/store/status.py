"""A snapshot of a run, for people and programs."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import chain, islice
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, TypedDict, get_args

from ..errors import RunFailed, storage_errors
from ..planning.chunks import field_json
from ..planning.resources import Resources
from .driver import Activity
from .files import last_traceback, list_names
from .journal import Attempt, Reason
from .ledger import FinalState
from .node_state import NodeState, span_of
from .readiness import UNFINISHED_STATES, Readiness, TaskState, is_done, overall_node_state, task_states
from .run_state import RunState

OverallState = FinalState | Literal["queued", "running", "paused", "stalled"]
"""The state of a whole run."""
_NO_ATTEMPT = Attempt(0)
_TASKS_PER_PIECE = 500


class TaskStatus(NamedTuple):
    node: str
    chunk: int
    state: TaskState
    reused: bool
    attempts: int
    exit_code: int | None
    reason: Reason | None
    job: str | None
    host: str | None
    slots: int | None
    started: float | None
    ended: float | None
    item: str | None
    detail: str | None
    memory_mb: int | None
    peak_mb: float | None
    cpu_s: float | None
    fields: Mapping[str, Any] = MappingProxyType({})

    @property
    def name(self) -> str:
        """Such as `render@1012` or, for a chunk without an item, `render[3]`."""
        return f"{self.node}[{self.chunk}]" if self.item is None else f"{self.node}@{self.item}"


class Allocation(NamedTuple):
    """What the scheduler gave a bundle."""

    job: str
    host: str
    slots: int
    started: float
    ended: float | None


class NodeJson(TypedDict):
    state: TaskState
    out: str
    error: str | None
    tasks: list[dict[str, Any]]
    """Each has the fields of `TaskStatus`, except `node`."""


class SummaryJson(TypedDict):
    run: str
    name: str
    label: str
    engine: str
    state: OverallState
    work: str
    created: float
    notes: list[str]
    counts: dict[TaskState, int]
    bad_hosts: list[str]


class StatusJson(SummaryJson):
    nodes: dict[str, NodeJson]


class NodeStatus:
    def __init__(self, readiness: Readiness, position: int, activity: Activity) -> None:
        run, node = readiness.state, readiness.state.nodes[position]
        self._run, self._position = run, position
        self._placements = (activity.placements or {}).get(position, {})
        # A run that has succeeded no longer changes, so its attempts can be read later, if anyone asks for them.
        self._has_succeeded = run.all_succeeded
        if not self._has_succeeded:
            self.latest_attempts = node.latest_attempts()
        self.name = node.planned.name
        self.error = node.error
        self.total = node.chunks.total if node.chunks else None
        """None until a fan-out is known."""
        self.reused = node.reused_count
        self.dependencies = readiness.dependencies[position]
        self.states = task_states(readiness, position, activity)
        self.state = overall_node_state(readiness, position, self.states)

    @property
    def out(self) -> str:
        return self._run.out(self._position)

    @cached_property
    def counts(self) -> Counter[TaskState]:
        return Counter(self.states)

    @cached_property
    def _node(self) -> NodeState:
        node = self._run.nodes[self._position]
        if self._has_succeeded and not is_done(node):
            with storage_errors():
                self._run.read_journals()
                # Raises if the run has been removed meanwhile.
                os.stat(self._run.folder.journals)
        return node

    @cached_property
    def latest_attempts(self) -> dict[int, Attempt]:
        return self._node.latest_attempts()

    def task(self, chunk: int) -> TaskStatus:
        attempt, state = self.latest_attempts.get(chunk) or _NO_ATTEMPT, self.states[chunk]
        placement = self._placements.get(chunk)
        reason, detail = attempt.reason, attempt.detail
        if state == "cancelled" and reason in (None, "interrupted"):
            reason, detail = "cancelled", None
        chunks = self._node.chunks
        return TaskStatus(
            self.name,
            chunk,
            state,
            chunk in self._node.reused,
            attempt.number,
            attempt.exit_code,
            reason,
            placement.job if placement else attempt.job,
            attempt.host,
            attempt.slots,
            attempt.started,
            attempt.ended,
            chunks.items[chunk] if chunks and chunks.items else None,
            detail,
            attempt.memory_mb,
            attempt.peak_mb,
            attempt.cpu_s,
            {name: field_json(value) for name, value in chunks.fields_of(chunk).items()}
            if chunks and chunks.fields
            else {},
        )

    def name_of(self, chunk: int) -> str:
        return self._run.nodes[self._position].name_of(chunk)

    def requested(self, chunk: int) -> Resources:
        return self._run.nodes[self._position].planned_for(chunk).resources

    def traceback(self, chunk: int) -> str:
        """The traceback with which a Python function has failed, or nothing."""
        if not self._node.planned.program.call or not (attempt := self.latest_attempts.get(chunk)):
            return ""
        return last_traceback(self._run.log_path(self._position, chunk, attempt.number))

    def attempts(self, chunk: int) -> list[Attempt]:
        return self._node.history(chunk)

    @cached_property
    def tasks(self) -> list[TaskStatus]:
        return [self.task(chunk) for chunk in range(len(self.states))]

    @property
    def progress(self) -> str:
        return f"{self.counts['succeeded']:,}/{'?' if self.total is None else format(self.total, ',')}"

    @cached_property
    def own_attempts(self) -> dict[int, Attempt]:
        """The latest attempts of the chunks that are not reused."""
        return {chunk: attempt for chunk, attempt in self.latest_attempts.items() if chunk not in self._node.reused}

    @cached_property
    def span(self) -> tuple[float, float | None] | None:
        """First start and last end of the work that this run did."""
        span = self._run.spans[self._position] if self._has_succeeded else span_of(self.own_attempts.values())
        return span and (span[0], None if self.counts["running"] else span[1])

    def to_json(self) -> NodeJson:
        return self._json_with(range(len(self.states)))

    def _json_with(self, chunks: range) -> NodeJson:
        keys = TaskStatus._fields[1:]
        tasks = [dict(zip(keys, self.task(chunk)[1:], strict=True)) for chunk in chunks]
        return {"state": self.state, "out": self.out, "error": self.error, "tasks": tasks}

    def json_pieces(self, encoder: json.JSONEncoder, before: str) -> Iterator[str]:
        """`before` and the text of `to_json()`, a few tasks at a time."""
        chunks = range(len(self.states))
        text = before + encoder.encode(self._json_with(chunks[:_TASKS_PER_PIECE]))
        for first in chunks[_TASKS_PER_PIECE::_TASKS_PER_PIECE]:
            yield text.removesuffix("]}")
            tasks = self._json_with(chunks[first : first + _TASKS_PER_PIECE])["tasks"]
            text = f"{encoder.item_separator}{encoder.encode(tasks)[1:]}}}"
        yield text


class Status:
    def __init__(self, run: RunState, activity: Activity) -> None:
        readiness = Readiness(run)
        self.run, self.label, self.engine = run.header.id, run.header.label, run.header.engine
        self.work, self.created = run.folder.work, run.header.created
        self.plan, self.releases = run.plan, list(run.releases)
        self.nodes = {
            planned.name: NodeStatus(readiness, position, activity) for position, planned in enumerate(run.plan.nodes)
        }
        self.counts = Counter(chain.from_iterable(node.states for node in self.nodes.values()))
        outcome = readiness.final_state()
        self.has_work_left = outcome is None or self.counts["running"] > 0
        self.state = self._overall(run, outcome, activity.driven)
        self.notes = [*filter(None, [run.note if not self.is_final else None]), *activity.notes, *run.damage_notes()]
        self.bad_hosts = dict(run.bad_hosts)
        """By host that the run avoids: how many tasks failed there and then succeeded elsewhere."""
        self.notes += [
            f"The run avoids the host {host}: {count} tasks failed there and then succeeded elsewhere."
            for host, count in self.bad_hosts.items()
        ]
        if run.unbundled_because:
            self.notes.append(f"Tasks have been taken out of bundles, into jobs of their own. {run.unbundled_because}")
        self._run, self._publish_error = run, run.publish_error
        if run.publish_error:
            self.notes.append(f"{run.publish_error}\nFix that and submit again. The finished tasks are reused.")
        if run.header.names_files and run.closed:
            if os.path.isdir(edited := run.folder.edited(run.header.id)):
                self.notes.append(
                    f"This run replaced files that no task had left as they were. They are kept in {edited}"
                )
            if any(name[0].isdigit() for name in list_names(run.folder.replaced)):
                self.notes.append(f"Earlier outputs that were not written again are in {run.folder.replaced}")
        allowed = sum(list(node.left_out.values()).count("failed") for node in run.nodes if node.left_out)
        if allowed and self.is_final:
            self.notes.append(
                f"The run went on without {allowed:,} failed task{'s' * (allowed > 1)}, as `allow_failures` permits. "
                "The next submission tries again."
            )
        if run.final_exit_code:
            self.notes.append(f"The 'finally' command exited with {run.final_exit_code}; see {run.folder.finally_log}")

    def __repr__(self) -> str:
        counts = ", ".join(f"{count:,} {state}" for state, count in self.counts.items())
        return f"<Status of run {self.run}: {self.state}; tasks: {counts}>"

    def _overall(self, run: RunState, outcome: FinalState | None, driven: bool) -> OverallState:
        if run.closed:
            return run.closed
        if outcome and not driven:
            return "stalled" if run.plan.final_argv or run.plan.publishes else outcome
        if run.paused and not outcome:
            return "paused"
        if not driven:
            return "stalled"
        has_begun = any(node.running_or_failed or len(node.results) > len(node.reused) for node in run.nodes)
        return "running" if outcome or has_begun else "queued"

    @property
    def is_final(self) -> bool:
        return self.state in get_args(FinalState)

    @property
    def is_live(self) -> bool:
        """Whether the run has neither ended nor stalled."""
        return self.state in UNFINISHED_STATES

    def allocations(self) -> list[Allocation]:
        """The bundles that have started."""
        run = self._run
        if run.all_succeeded and not run.journals:
            with storage_errors():
                run.read_journals()
        journals = (j for job in run.jobs.values() if job.kind == "bundle" for j in run.element_journals(job.number, 0))
        return [Allocation(*j.header["allocation"], j.ended) for j in journals if "allocation" in j.header]

    def failures(self) -> list[TaskStatus]:
        return [
            node.task(chunk)
            for node in self.nodes.values()
            if node.counts["failed"]
            for chunk, state in enumerate(node.states)
            if state == "failed"
        ]

    def check(self) -> Status:
        """Return this status if the run has succeeded, and otherwise raise RunFailed."""
        if self.state != "succeeded":
            tasks = [task for task in self.failures() if self.nodes[task.node].state != "succeeded"][:5]
            failed = [f"{task.name} ({task.detail or task.reason})" for task in tasks]
            failed += [f"{node.name} ({node.error})" for node in self.nodes.values() if node.error]
            failed += filter(None, [self._publish_error])
            summary = f"run {self.run} is {self.state}" + (f": {', '.join(failed)}" if failed else "")
            tracebacks = (self.nodes[task.node].traceback(task.chunk) for task in tasks)
            raise RunFailed("\n\n".join([summary, *islice(filter(None, tracebacks), 1)]))
        return self

    def summary(self) -> SummaryJson:
        return {
            "run": self.run,
            "name": self.plan.name,
            "label": self.label,
            "engine": self.engine,
            "state": self.state,
            "work": self.work,
            "created": self.created,
            "notes": self.notes,
            "counts": dict(self.counts),
            "bad_hosts": list(self.bad_hosts),
        }

    def to_json(self) -> StatusJson:
        return {**self.summary(), "nodes": {name: node.to_json() for name, node in self.nodes.items()}}

    def json_pieces(self, *, state: OverallState | None = None, compact: bool = False) -> Iterator[str]:
        """The text of `to_json()`, in pieces that stay small however many tasks there are.

        The run folder is read before this returns, so an error in reading it never cuts the text short.
        """
        for node in self.nodes.values():
            _ = node.latest_attempts
        encoder = json.JSONEncoder(check_circular=False, separators=(",", ":") if compact else None)
        start = encoder.encode({**self.summary(), "state": state or self.state, "nodes": {}}).removesuffix("}}")
        nodes = (
            node.json_pieces(encoder, encoder.item_separator * (at > 0) + encoder.encode(name) + encoder.key_separator)
            for at, (name, node) in enumerate(self.nodes.items())
        )
        return chain([start], chain.from_iterable(nodes), ["}}"])
