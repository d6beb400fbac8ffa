"""A snapshot of a run, for people and programs."""

from __future__ import annotations

import json
import os
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import chain, islice
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, TypedDict, get_args

from ..collector import collector_paused
from ..errors import RunFailed, storage_errors
from ..names import some_of
from ..planning.chunks import field_json
from ..planning.resources import Resources
from .driver import Activity
from .estimate import Estimate, estimate
from .files import last_traceback, list_names
from .journal import Attempt, Reason
from .ledger import FinalState
from .node_state import NodeState, span_of
from .notices import error_notes
from .progress import RunningTasks
from .readiness import UNFINISHED_STATES, Readiness, TaskState, is_done, overall_node_state, task_states
from .run_state import RunState
from .timings import MAX_MEASURED, duration_s, last_to_end

OverallState = FinalState | Literal["queued", "running", "paused", "stalled"]
"""The state of a whole run."""
ShownRunState = OverallState | Literal["cancelling"]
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
    progress: float | None = None
    """From 0 to 100: what a running task last reported, or 100 once it has succeeded."""
    attention: str | None = None
    """Why a running task looks stuck."""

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
    shown_state: ShownRunState
    params: dict[str, Any]
    elapsed_s: float
    remaining_s: float | None
    untimed: list[str]


class StatusJson(SummaryJson):
    nodes: dict[str, NodeJson]


class _Moment:
    """What all nodes of one snapshot share."""

    def __init__(self) -> None:
        self.time, self.running_tasks = time.time(), 0


class NodeStatus:
    def __init__(self, readiness: Readiness, position: int, activity: Activity, moment: _Moment) -> None:
        run, node = readiness.state, readiness.state.nodes[position]
        self._run, self._position, self._moment = run, position, moment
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
        elif state == "skipped" and (user := self._node.skipped_by.get(chunk) or self._node.all_skipped_by):
            reason, detail = "skipped", f"{user} skipped it"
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
            100 if state == "succeeded" else self.running.percent(chunk) if state == "running" else None,
            self.attention.get(chunk) if state == "running" else None,
        )

    @cached_property
    def running(self) -> RunningTasks:
        attempts, chunk = {}, -1
        for _ in range(self.counts["running"]):
            chunk = self.states.index("running", chunk + 1)
            attempts[chunk] = self.latest_attempts[chunk]
        return RunningTasks(self._run, self._position, attempts, self._moment.running_tasks, self._moment.time)

    @cached_property
    def measured(self) -> list[Attempt]:
        """The attempts that this run has ended last, which show the node's pace."""
        attempts = self.own_attempts if self.reused else self.latest_attempts
        return last_to_end(attempts.values(), max(MAX_MEASURED, 4 * self.counts["running"]))

    @cached_property
    def task_times_s(self) -> list[float]:
        """How long its last tasks took to succeed, sorted. Reused ones stand in until this run has its own."""
        attempts = [attempt for attempt in self.measured if attempt.succeeded]
        if not attempts and self.reused:
            attempts = last_to_end(self.latest_attempts[chunk] for chunk in islice(self._node.reused, MAX_MEASURED))
        return sorted(map(duration_s, attempts))

    @cached_property
    def attention(self) -> dict[int, str]:
        """By chunk: why a running task looks stuck."""
        return self.running.attention(lambda: self.task_times_s) if self.counts["running"] else {}

    @property
    def percent(self) -> float | None:
        """How much of the node has succeeded or been skipped, with what its running tasks report."""
        if not self.total:
            return None
        reported = self.running.mean_percent * self.counts["running"] if self.counts["running"] else 0
        return (100 * (self.counts["succeeded"] + self.counts["skipped"]) + reported) / self.total

    def name_of(self, chunk: int) -> str:
        return self._run.nodes[self._position].name_of(chunk)

    def is_stuck(self, chunk: int) -> bool:
        return chunk in self._placements and self._placements[chunk].is_stuck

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
        readiness, self._moment = Readiness(run), _Moment()
        self.run, self.label, self.engine = run.header.id, run.header.label, run.header.engine
        self.work, self.created = run.folder.work, run.header.created
        self.plan, self.releases = run.plan, list(run.releases)
        self.nodes = {
            planned.name: NodeStatus(readiness, position, activity, self._moment)
            for position, planned in enumerate(run.plan.nodes)
        }
        self.counts = Counter(chain.from_iterable(node.states for node in self.nodes.values()))
        self._moment.running_tasks = self.counts["running"]
        outcome = readiness.final_state()
        self.has_work_left = outcome is None or self.counts["running"] > 0
        self.state = self._overall(run, outcome, activity.driven)
        self.shown_state: ShownRunState = "cancelling" if run.cancelled and self.is_live else self.state
        """As `state`, which stays `running` while a cancelled run ends its tasks and runs `finally`."""
        self._closed_at = run.closed_at
        self.notes = [*filter(None, [run.note if not self.is_final else None]), *activity.notes, *run.damage_notes()]
        if not self.is_final and (waiting := [node for node in run.nodes if node.awaited_runs]):
            names = some_of([node.planned.name for node in waiting])
            runs = some_of(sorted({other for node in waiting for other in node.awaited_runs}))
            self.notes.append(
                f"This run waits for its turn at {names}, after run {runs}, and reuses what is finished there. "
                "If that run is paused or has stalled, resume or cancel it."
            )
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
        self.notes += error_notes(run) if run.plan.notify.events else ()

    def __repr__(self) -> str:
        counts = ", ".join(f"{count:,} {state}" for state, count in self.counts.items())
        return f"<Status of run {self.run}: {self.shown_state}; tasks: {counts}>"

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

    @property
    def run_state(self) -> RunState:
        """What the snapshot was taken of. It may have moved on since."""
        return self._run

    @property
    def params(self) -> dict[str, Any]:
        return self.plan.params

    @cached_property
    def elapsed_s(self) -> float:
        """The time from submission until now, or until the run ended or stalled."""
        end = self._moment.time if self.is_live else self._closed_at
        if end is None:
            end = max((node.span[1] or 0 for node in self.nodes.values() if node.span), default=self.created)
        return self._since_submission_s(end)

    def _since_submission_s(self, moment: float) -> float:
        return round(max(0.0, moment - self.created), 3)

    @cached_property
    def estimate(self) -> Estimate:
        if self.shown_state != "running" or self.counts["paused"]:
            return Estimate(0.0 if self.is_final else None)
        with collector_paused():
            return estimate(self._run, list(self.nodes.values()), self._moment.time)

    @property
    def remaining_s(self) -> float | None:
        """About how long the run has to go. None if that cannot be told."""
        return self.estimate.seconds if self.estimate.is_mostly_timed else None

    def attention(self) -> list[TaskStatus]:
        """The running tasks that have taken far longer than their siblings, or have long been silent."""
        nodes = self.nodes.values() if self.counts["running"] else ()
        return [node.task(chunk) for node in nodes for chunk in node.attention]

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
            "shown_state": self.shown_state,
            "params": self.params,
            "elapsed_s": self.elapsed_s,
            "remaining_s": self.remaining_s,
            "untimed": list(self.estimate.untimed),
        }

    def to_json(self) -> StatusJson:
        return {**self.summary(), "nodes": {name: node.to_json() for name, node in self.nodes.items()}}

    def json_pieces(
        self, *, state: OverallState | None = None, ended: float | None = None, compact: bool = False
    ) -> Iterator[str]:
        """The text of `to_json()`, in pieces that stay small however many tasks there are.

        The run folder is read before this returns, so an error in reading it never cuts the text short.
        `state` and `ended` are for a run that is about to close.
        """
        for node in self.nodes.values():
            _ = node.latest_attempts
        encoder = json.JSONEncoder(check_circular=False, separators=(",", ":") if compact else None)
        ending: dict[str, Any] = {"state": state, "shown_state": state, "remaining_s": 0.0} if state else {}
        ending |= {"elapsed_s": self._since_submission_s(ended)} if ended else {}
        start = encoder.encode({**self.summary(), **ending, "nodes": {}}).removesuffix("}}")
        nodes = (
            node.json_pieces(encoder, encoder.item_separator * (at > 0) + encoder.encode(name) + encoder.key_separator)
            for at, (name, node) in enumerate(self.nodes.items())
        )
        return chain([start], chain.from_iterable(nodes), ["}}"])
