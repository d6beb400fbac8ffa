"""Says in plain words why tasks wait, failed or will run again."""

from __future__ import annotations

from itertools import islice

from ..bundle.demand import kind_of
from ..names import some_of
from ..planning.plan import Plan
from ..planning.selection import name_tasks
from ..spec.units import format_memory, format_time
from ..store.driver import SUBMIT_AGAIN, Activity
from ..store.journal import Attempt, Reason
from ..store.left_out import allowed_failures
from ..store.readiness import Readiness, SameChunk, TaskState, undecided_prerequisites
from ..store.retries import UNCOUNTED_REASONS, next_request
from ..store.run_state import RunState
from ..store.status import Status

MAX_GROUPS = 8
_REMEDIES: dict[Reason | None, str] = {
    "out_of_memory": "Raise `resources.memory`, or give `retries`: each retry gets twice as much.",
    "timeout": "Raise `resources.time`, or give `retries`: each retry gets twice as long.",
    "missing_output": "Check the node's `outputs` against what the command writes.",
    "changed_input": f"{SUBMIT_AGAIN} If a task changes that file, declare it in that task's `outputs`.",
    "cannot_start": "Check that the program exists, and is on the PATH, where the task runs.",
    "lost": "Give `retries` to have lost tasks run again by themselves.",
}
_HOST_REMEDIES: dict[Reason | None, str] = {
    "out_of_memory": "Give it more with `submit update NODE --memory`, or for good under `node_types` in the profile.",
    "timeout": "Give it longer with `submit update NODE --time`, or for good under `node_types` in the profile.",
    "lost": "",
}
"""An application's project has no `resources` or `retries` to edit."""


def describe_failure(reason: Reason | None, exit_code: int | None, detail: str | None) -> str:
    if reason == "exit" and not (detail or "").startswith(("the role ", "it raised ")):
        return f"it exited with code {exit_code}" + (f", and {detail}" if detail else "")
    return detail or reason or ""


def remedy_for(reason: Reason | None, plan: Plan) -> str:
    return (_REMEDIES | _HOST_REMEDIES if plan.is_from_host else _REMEDIES).get(reason, "")


class Explainer:
    def __init__(self, state: RunState, activity: Activity) -> None:
        self._state, self._activity = state, activity
        self.status, self._readiness = Status(state, activity), Readiness(state)
        self._nodes = list(self.status.nodes.values())
        self._allowed_failures: dict[int, set[int]] = {}

    def run(self) -> str:
        status = self.status
        positions = [
            p for p, node in enumerate(self._nodes) if node.state != "succeeded" or self._state.nodes[p].left_out
        ] or range(len(self._nodes))
        lines = [f"Run {status.run}: {status.state}.", *status.notes, *(self.node(p, None) for p in positions[:50])]
        return "\n".join(lines + ([f"... and {len(positions) - 50} more nodes."] if len(positions) > 50 else []))

    def node(self, position: int, chunks: list[int] | None) -> str:
        node, known = self._nodes[position], self._state.nodes[position]
        if chunks and len(chunks) == 1:
            history = [f"  {self._attempt(attempt)}" for attempt in known.history(chunks[0])]
            return "\n".join([f"{node.name_of(chunks[0])} {self.task(position, chunks[0], is_alone=True)}", *history])
        if node.error or not node.states:
            return f"{node.name} {self._without_chunks(position)}"
        groups: dict[str, list[int]] = {}
        for index in chunks or range(len(node.states)):
            groups.setdefault(self.task(position, index), []).append(index)
        shown = islice(groups.items(), MAX_GROUPS + 1)
        lines = [f"{name_tasks(node.name, known.chunks, members)} {text}" for text, members in shown]
        more = [f"... and more: name a chunk of {node.name} to see it."] if len(lines) > MAX_GROUPS else []
        return "\n".join(lines[:MAX_GROUPS] + more)

    def _without_chunks(self, position: int) -> str:
        node = self._nodes[position]
        if node.error:
            return f"failed: {node.error}."
        if node.state == "succeeded":
            return "succeeded: it has no chunks, so there was nothing to do."
        if node.state == "blocked":
            return f"is blocked: {self._blocking_failure(position, None)}."
        if node.state == "skipped":
            return f"is skipped: {self._why_skipped(position, None)}."
        if runs := self._state.nodes[position].awaited_runs:
            return f"waits for run {some_of(runs)}, which has this node too. What that run leaves undone runs here."
        source = self._state.plan.nodes[position].source
        if not source and self._state.plan.nodes[position].chunks:
            names = some_of([self._nodes[o].name for o in undecided_prerequisites(self._state.nodes, position)])
            return f"waits for {names or 'the next follow-up job'}. It runs again only if what it is made from changes."
        then = f" Its items are then read from {self._state.item_list_path(position)}." if source else ""
        return f"waits for {self._awaited(position, None) or 'its item list'}.{then}"

    def task(self, position: int, chunk: int, *, is_alone: bool = False) -> str:
        """Return the words that follow the task's name."""
        state, node = self._nodes[position].states[chunk], self._state.nodes[position]
        latest = node.latest(chunk)
        if state == "succeeded":
            if chunk in node.reused:
                return (
                    f"succeeded in run {node.reused[chunk].run} and is reused: nothing that it depends on has changed."
                )
            return f"succeeded.{self._why_not_reused(position)}"
        if state == "skipped":
            return f"is skipped: {self._why_skipped(position, chunk)}."
        if state == "blocked":
            return f"is blocked: {self._blocking_failure(position, chunk)}."
        if state == "failed" and latest:
            cause = describe_failure(latest.reason, latest.exit_code, latest.detail)
            used = " Its retries are used up." if node.retries_of(chunk) and not node.retry_reasons(chunk) else ""
            remedy = remedy_for(latest.reason, self._state.plan)
            if latest.reason == "changed_input":
                return f"failed ({latest.reason}): {cause}. {remedy}"
            is_allowed = chunk in node.left_out or chunk in self._allowed(position)
            again = "`allow_failures` permits that, and the next submission tries it again." if is_allowed else ""
            again = again or f"`submit {'resume' if self.status.is_final else 'retry'}` runs it again."
            advice = f"{remedy} {again}".lstrip()
            kind = "" if latest.reason == "exit" else f" ({latest.reason})"
            return f"failed{kind}: {cause}.{used if latest.reason != 'refused' else ''} {advice}"
        if state == "cancelled":
            return "was cancelled. `submit resume` runs it."
        if state == "running" and latest:
            return f"is running on {latest.host} (attempt {latest.number})."
        return f"{self._retry(position, chunk)}{self._wait(position, chunk, state, is_alone)}"

    def _allowed(self, position: int) -> set[int]:
        if position not in self._allowed_failures:
            self._allowed_failures[position] = set(allowed_failures(self._state.nodes[position]))
        return self._allowed_failures[position]

    def _why_skipped(self, position: int, chunk: int | None) -> str:
        nodes = self._state.nodes
        node, planned = nodes[position], nodes[position].planned
        if user := node.skipped_by.get(-1 if chunk is None else chunk, node.all_skipped_by):
            return f"{user} skipped it, and the next submission runs it"
        if planned.is_skipped or (chunk is not None and node.was_told_to_skip(chunk)):
            return "its `when` is false" if planned.is_skipped else "its `when` command said no"
        for other in (nodes[other] for other in (*planned.needs, *planned.needs_each)):
            is_linked = chunk is not None and other.planned.name in node.linked_names
            awaited = node.chunks.partners(other.planned.name, chunk or 0) if node.chunks and is_linked else ()
            if other.is_left_out or (awaited and all(c in other.left_out for c in awaited)):
                return f"all that it waits for from {other.planned.name} was skipped, or failed and was allowed to"
        return "`--to` does not need it"

    def _retry(self, position: int, chunk: int) -> str:
        node, plan = self._state.nodes[position], self._state.plan
        if not (latest := node.latest(chunk)):
            return ""
        if latest.reason == "checkpointed":
            return "will go on from its checkpoint, which uses no retry. It "
        if user := node.restarted_by.get((chunk, latest.number)):
            return f"will run again, as {user} has asked. It "
        if latest.reason in UNCOUNTED_REASONS:
            return "will run again: it was interrupted, which uses no retry. It "
        request = next_request(node, chunk, plan.ceiling_memory_mb, plan.ceiling_time_s)
        more = ""
        if latest.reason == "out_of_memory" and request.memory_mb:
            more = f", with up to {format_memory(request.memory_mb)} of memory"
        elif latest.reason == "timeout" and request.time_s:
            more = f", with up to {format_time(request.time_s)}"
        cause = describe_failure(latest.reason, latest.exit_code, latest.detail).partition("\n")[0]
        return f"will run again{more}: attempt {latest.number} failed because {cause}. It "

    def _wait(self, position: int, chunk: int, state: TaskState, is_alone: bool) -> str:
        planned = self._state.nodes[position].planned_for(chunk)
        placement = (self._activity.placements or {}).get(position, {}).get(chunk)
        if state == "paused":
            by_us = self._state.paused
            return "is paused. `submit resume` releases it." if by_us else "is held in the scheduler, not by this run."
        if placement and placement.is_stuck:
            return f"cannot start as it is: {(placement.detail or '').removesuffix('.')}."
        if awaited := self._awaited(position, chunk, is_alone):
            return f"waits for {awaited}."
        if not self._activity.driven:
            return "is ready, but nothing is carrying the run on. `submit resume` starts it."
        if planned.max_parallel and self._nodes[position].counts["running"] >= planned.max_parallel:
            return f"waits for its turn: max_parallel lets {planned.max_parallel} run at once."
        if placement and placement.phase == "running":
            is_bundled = kind_of(self._state, position, chunk) is not None
            return f"waits for its turn in a {'bundle' if is_bundled else 'job'} that has started."
        asked = planned.resources
        needs = [f"{asked.slots[0]} slot{'s' * (asked.slots[0] > 1)}"]
        needs += [format_memory(asked.memory_mb)] if asked.memory_mb else []
        needs += [f"{asked.gpus[0]} GPU"] if asked.gpus[0] else []
        if placement or self._activity.placements is None:
            evidence = f" {placement.detail}." if placement and placement.detail else ""
            return f"is ready, and waits for room: {', '.join(needs)}.{evidence}"
        return "is ready, and waits for the next follow-up job to submit it."

    def _awaited(self, position: int, chunk: int | None, is_alone: bool = False) -> str:
        parts = [
            f"{node.name} ({node.counts['succeeded']} of {'?' if node.total is None else node.total} done)"
            for node in (self._nodes[other] for other in self._readiness.unmet_nodes(position))
        ]
        unmet = [] if chunk is None else self._readiness.unmet_chunks(position, chunk)
        for link in self._readiness.dependencies[position].on_chunks:
            other, awaited = self._state.nodes[link.node], [c for node, c in unmet if node == link.node]
            # One text for all chunks lets them share a line.
            if awaited and isinstance(link, SameChunk) and not (is_alone and other.chunks and other.chunks.items):
                parts.append(f"the same chunk of {other.planned.name}")
            elif awaited:
                parts.append(name_tasks(other.planned.name, other.chunks, awaited))
        return some_of(parts)

    def _blocking_failure(self, position: int, chunk: int | None) -> str:
        """Follow a blocked task's prerequisites back to one that has failed."""
        readiness, failures = self._readiness, self._readiness.failures
        while True:
            node, (failed, blocked, _) = self._nodes[position], failures[position]
            if node.error:
                return f"{node.name} failed, because {node.error}"
            if chunk is None and failed:
                chunk = min(failed)
            if chunk is not None and chunk in failed:
                return f"{node.name_of(chunk)} failed"
            if whole := [other for other in readiness.unmet_nodes(position) if failures[other].cannot_complete]:
                position, chunk = whole[0], None
                continue
            unmet = readiness.unmet_chunks(position, min(blocked) if chunk is None else chunk)
            if direct := [(p, c) for p, c in unmet if c in failures[p].failed or c in failures[p].blocked]:
                position, chunk = direct[0]
            else:
                linked = readiness.dependencies[position].on_chunks
                position, chunk = next(each.node for each in linked if failures[each.node].cannot_complete), None

    def _why_not_reused(self, position: int) -> str:
        cause = self._state.nodes[position].not_reused_because
        return f" It was not reused because {cause}." if cause else ""

    def _attempt(self, attempt: Attempt) -> str:
        facts = [f"on {attempt.host}" if attempt.host else "", f"job {attempt.job}" if attempt.job else ""]
        if attempt.started and attempt.ended:
            facts.append(format_time(attempt.ended - attempt.started))
        if attempt.peak_mb:
            facts.append(f"peak {format_memory(attempt.peak_mb)}")
        outcome: str = attempt.reason or ("succeeded" if attempt.ended else "started")
        outcome = f"exit code {attempt.exit_code}" if outcome == "exit" else outcome
        return ", ".join(filter(None, [f"attempt {attempt.number}: {outcome}", *facts]))
