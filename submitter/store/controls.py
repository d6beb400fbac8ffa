"""Turns a user's retry, skip or update into ledger events, and says what they will do.

The events only record the wish. Whichever process carries the run on ends the tasks concerned, and confirms a skip
once nothing can be running the task. So a task that succeeds at the last moment keeps its result.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from copy import copy
from typing import Any, NamedTuple

from ..errors import InputError
from ..names import some_of
from ..planning.program import is_in_own_folder, is_per_chunk
from ..planning.selection import name_tasks
from ..ranges import format_ranges
from ..spec.units import format_memory, format_time
from .driver import SUBMIT_AGAIN
from .ledger import Event, FailuresAllowed, RequestsUpdated, SkipsConfirmed, SkipsRequested, TasksRetried
from .left_out import is_cut_off, update_left_out
from .leftovers import outputs_that_stay
from .node_state import NodeState
from .readiness import Task
from .recording import own_in_out
from .retries import has_failed_for_good
from .run_state import RunState

Selection = Mapping[int, Sequence[int] | None]
"""By node: some of its chunks, or None for the whole node."""
Chosen = dict[int, list[int]]
"""By node: chunks. A node whose chunks are not known yet has none."""

_FIELD_NAMES = {"memory_mb": "memory", "time_s": "time"}


class Decision(NamedTuple):
    """What a control would do to the run as it is now. Without events, someone has done it already."""

    events: list[Event]
    tasks: Chosen
    text: str
    """For the run's history."""
    remarks: Sequence[str] = ()
    left_out: Mapping[int, Sequence[int]] = {}
    """By node: the chunks that will not run because of it, with the dependents that it passes on to."""


def _chunks_of(state: RunState, selection: Selection, test: Callable[[NodeState, int], object]) -> Chosen:
    """The selected chunks that pass a test."""
    chosen = {}
    for position, chunks in selection.items():
        node = state.nodes[position]
        if passing := [chunk for chunk in (range(node.total) if chunks is None else chunks) if test(node, chunk)]:
            chosen[position] = passing
    return chosen


def _line(state: RunState, label: str, chosen: Chosen) -> list[str]:
    """Such as ["Skip: render@3-5."], or nothing if no task is chosen."""
    names = [
        node.planned.name if len(chunks) == node.total != 1 else _name(node, chunks)
        for node, chunks in ((state.nodes[position], chunks) for position, chunks in sorted(chosen.items()))
    ]
    return [f"{label}: {some_of(names, 10)}."] if names else []


def _name(node: NodeState, chunks: list[int]) -> str:
    is_plain = node.total == 1 and not (node.chunks and node.chunks.items)
    return node.planned.name if is_plain else name_tasks(node.planned.name, node.chunks, chunks)


def _has_succeeded(node: NodeState, chunk: int) -> bool:
    return chunk in node.results


def _is_given_up(node: NodeState, chunk: int) -> bool:
    """Whether the run goes on without the chunk, or is about to."""
    if chunk in node.results:
        return False
    is_allowed = node.allowed_in_ledger and has_failed_for_good(node, chunk)
    return is_allowed or chunk in node.left_out or chunk in node.skipped_by


def _is_unfinished(node: NodeState, chunk: int) -> bool:
    return chunk not in node.results and not _is_given_up(node, chunk)


def _is_running(node: NodeState, chunk: int) -> bool:
    return (last := node.latest(chunk)) is not None and last.reason is None and chunk not in node.results


def _has_failed(node: NodeState, chunk: int) -> bool:
    return has_failed_for_good(node, chunk) and not _is_given_up(node, chunk)


def _is_being_retried(node: NodeState, chunk: int) -> bool:
    return chunk in node.controlled_at and _is_unfinished(node, chunk)


def _can_restart(node: NodeState, chunk: int) -> bool:
    return _is_running(node, chunk) and not node.why_to_end(chunk, _last_attempt(node, chunk))


def _last_attempt(node: NodeState, chunk: int) -> int:
    return max(node.running_or_failed[chunk])


def _batch_remark(state: RunState, running: Chosen) -> list[str]:
    has_batch = any(state.plan.nodes[position].program.batch for position in running)
    return ["That ends the whole process of a batch. Its other unfinished chunks start again."] * has_batch


def decide_retry(state: RunState, selection: Selection) -> Decision:
    """Run failed tasks again, and end running ones to start them again.

    Of a whole node, the running tasks are meant only if it has none that has failed or is being retried.
    """
    failed, retrying = _chunks_of(state, selection, _has_failed), _chunks_of(state, selection, _is_being_retried)
    named = {p: chunks for p, chunks in selection.items() if chunks is not None or state.nodes[p].total == 1}
    calm = dict.fromkeys(selection.keys() - named.keys() - failed.keys() - retrying.keys())
    running = _chunks_of(state, {**named, **calm}, _can_restart)
    too_late = _line(state, "The run has gone on without", _chunks_of(state, selection, _is_given_up))
    if not failed and not running:
        if retrying:
            return Decision([], {}, _line(state, "Already being tried again", retrying)[0])
        if too_late:
            raise InputError(f"it is too late to retry. {too_late[0]}", f"Let the run end. {SUBMIT_AGAIN}")
        if errors := [node for node in map(state.nodes.__getitem__, selection) if node.error]:
            cause = f"{errors[0].planned.name} has no tasks to retry: {errors[0].error}"
            raise InputError(cause, "Put that right, and then give `submit resume`.")
        remedy = "`submit explain` says what holds the others up. To run finished ones again, submit with --redo."
        raise InputError("none of these tasks has failed or is running", remedy)

    def rows(chosen: Chosen) -> list[tuple[int, int, int]]:
        return [(p, chunk, _last_attempt(state.nodes[p], chunk)) for p, chunks in chosen.items() for chunk in chunks]

    # Once a node's failures are allowed, a running task may have just failed, and its dependents have gone on.
    counted_anew = {p: chunks for p, chunks in running.items() if not state.nodes[p].allowed_in_ledger}
    tasks = {p: sorted([*failed.get(p, ()), *running.get(p, ())]) for p in sorted({*failed, *running})}
    text = " ".join(_line(state, "Run again", failed) + _line(state, "End and run again", running))
    event = TasksRetried(rows(failed) + rows(counted_anew), rows(running))
    return Decision([event], tasks, text, _batch_remark(state, running) + too_late)


def decide_skip(state: RunState, selection: Selection) -> Decision:
    """Have the run go on without the unfinished ones of these tasks."""
    tasks, succeeded = _chunks_of(state, selection, _is_unfinished), _chunks_of(state, selection, _has_succeeded)
    unknown = [p for p in selection if state.nodes[p].chunks is None and state.nodes[p].all_skipped_by is None]
    if broken := [node for node in map(state.nodes.__getitem__, tasks) if node.error]:
        cause = f"{broken[0].planned.name} cannot be skipped: {broken[0].error}"
        raise InputError(cause, "Skip the nodes that need it, or put that right and submit the pipeline again.")
    if not tasks and not unknown:
        gone: Chosen = _chunks_of(state, selection, _is_given_up) | {
            p: [] for p in selection if not state.nodes[p].total
        }
        if not gone:
            raise InputError("these tasks have all succeeded", "A finished result is kept. Skip unfinished tasks.")
        return Decision([], {}, _line(state, "The run already goes on without", gone)[0])
    event = SkipsRequested(
        [*((p, format_ranges(chunks)) for p, chunks in tasks.items()), *((p, None) for p in unknown)]
    )
    running = _chunks_of(state, tasks, _is_running)
    chosen: Chosen = tasks | {position: [] for position in unknown}
    skipped_too = _skipped_too(state, tasks, unknown)
    left_out = {p: [*chosen.get(p, ()), *skipped_too.get(p, ())] for p in {*chosen, *skipped_too}}
    publishing = {p: sorted(chunks) for p, chunks in left_out.items() if state.plan.nodes[p].program.publish}
    remarks = [
        *_line(state, "Running, and ended for that", running),
        *_batch_remark(state, running),
        *_line(state, "Skipped too, for lack of those", skipped_too),
        *_line(state, "What earlier runs have published is withdrawn for", publishing),
        *_line(state, "Succeeded, and kept", succeeded),
        *_unknown_leftovers(state, tasks),
    ]
    return Decision([event], chosen, _line(state, "Skip", chosen)[0], remarks, left_out)


def _skipped_too(state: RunState, tasks: Chosen, unknown: Collection[int]) -> Chosen:
    """The dependents that a skip passes on to."""
    found, now, then = Chosen(), _if_skipped(state, {}, ()), _if_skipped(state, tasks, unknown)
    for position, (before, node) in enumerate(zip(now, then, strict=True)):
        new = node.left_out.keys() - before.left_out.keys() - node.skipped_by.keys()
        skipped = sorted(chunk for chunk in new if node.left_out[chunk] == "skipped")
        if skipped or (node.chunks is None and node.is_left_out > before.is_left_out and position not in unknown):
            found[position] = skipped
    return found


def _if_skipped(state: RunState, tasks: Chosen, unknown: Collection[int]) -> list[NodeState]:
    """Copies of the nodes, as they will be once these skips and the earlier ones have taken effect."""
    nodes = list(map(copy, state.nodes))
    for position, node in enumerate(nodes):
        node.skipped_by, node.unconfirmed_skips = node.skipped_by | dict.fromkeys(tasks.get(position, ()), ""), set()
        node.all_skipped_by = "" if position in unknown else node.all_skipped_by
        update_left_out(nodes, position)
        node.is_left_out = is_cut_off(nodes, position) if node.chunks is None else node.is_left_out
    return nodes


def _unknown_leftovers(state: RunState, tasks: Chosen) -> Iterator[str]:
    """Say where half-written or outdated files may stay, because they cannot be moved out of the way."""
    for position, chunks in tasks.items():
        node, program = state.nodes[position], state.plan.nodes[position].program
        places = [state.out(position)] * ("out" in program.uses and not own_in_out(program))
        if not all(is_per_chunk(output) or is_in_own_folder(output) for output in program.outputs):
            places.append("the `outputs` that its chunks share")
        if node.total > 1 and places and (node.reused or not node.running_or_failed.keys().isdisjoint(chunks)):
            yield (
                f"Half-written or older files of {node.planned.name} may stay in {' and in '.join(places)}, because "
                "it declares no `outputs` there that tell one chunk's files from another's."
            )
        if paths := outputs_that_stay(state, position, chunks):
            yield f"There before the task began, and left as it has written them: {some_of(paths)}."


def left_alone(state: RunState, decision: Decision) -> dict[int, set[int]]:
    """By node: the chunks that will not run if a run that has stopped starts again for this decision."""
    failed = _chunks_of(state, dict.fromkeys(range(len(state.nodes))), _has_failed)
    staying = {p: set(chunks).difference(decision.tasks.get(p, ())) for p, chunks in failed.items()}
    return staying | {p: staying.get(p, set()).union(chunks) for p, chunks in decision.left_out.items()}


def decide_update(state: RunState, selection: Selection, values: Mapping[str, Any]) -> Decision:
    """Give new `values` to the attempts of these tasks that have not started."""
    unfinished = _chunks_of(state, selection, _is_unfinished)
    unfinished |= {p: [] for p in selection if state.nodes[p].chunks is None and not is_cut_off(state.nodes, p)}
    if not unfinished:
        raise InputError("none of these tasks is still to run", "Edit the pipeline for later runs.")
    rows: list[tuple[int, str | None, dict[str, Any]]] = []
    unchanged = _chunks_of(state, unfinished, _is_running) if values.keys() - {"retries", "priority"} else {}
    for position, chunks in unfinished.items():
        node, is_whole = state.nodes[position], selection[position] is None
        _check_update(node, chunks, values, is_whole)
        # No task fails or comes back to life just because of a new number of retries.
        kept = [chunk for chunk in chunks if "retries" in values and _keeps_its_retries(node, chunk, values["retries"])]
        row = {**values, "kept": format_ranges(kept)} if kept else dict(values)
        rows.append((position, None if is_whole else format_ranges(chunks), row))
        if begun := [chunk for chunk in kept if not _has_failed(node, chunk)]:
            unchanged[position] = sorted({*unchanged.get(position, ()), *begun})
    changes = ", ".join(f"{_FIELD_NAMES.get(key, key)} to {_shown(key, value)}" for key, value in values.items())
    whole = {p: list(range(state.nodes[p].total)) for p in unfinished if selection[p] is None}
    remarks = [
        *_line(state, "Begun, and unchanged unless retried", unchanged),
        *_line(state, "Failed, and not run again until retried", _chunks_of(state, unfinished, _has_failed)),
    ]
    return Decision([RequestsUpdated(rows)], unfinished, _line(state, f"Set {changes}", unfinished | whole)[0], remarks)


def _keeps_its_retries(node: NodeState, chunk: int, retries: int) -> bool:
    return has_failed_for_good(node, chunk) or (chunk in node.running_or_failed and retries < node.retries_of(chunk))


def _check_update(node: NodeState, chunks: Iterable[int], values: Mapping[str, Any], is_whole: bool) -> None:
    name, program = node.planned.name, node.planned.program
    if "priority" in values and not is_whole:
        raise InputError("all of a node's tasks have one priority", f"Name {name} without items.", place="priority")
    if (program.roles or program.mpi) and (fixed := values.keys() & {"memory_mb", "slots"}):
        cause = f"the ranks of {name} have been spread over hosts by their slots and memory"
        remedy = "Cancel the run, edit the pipeline and submit it again. Finished tasks are reused."
        raise InputError(cause, remedy, place=_FIELD_NAMES.get(min(fixed), "slots"))
    if "retries" in values and node.planned.allow_failures != "0":
        # Either could change whether a failure is final, after its dependents have gone on without it.
        if node.has_allowed_failures or node.allowed_in_ledger:
            cause = f"the run has begun to go on without the failed tasks of {name}"
            raise InputError(cause, f"Let the run end. {SUBMIT_AGAIN}", place="retries")
        if values["retries"] < max(map(node.retries_of, chunks), default=node.planned.retries):
            cause = f"{name} has `allow_failures`, so its retries can only be raised"
            raise InputError(cause, "Skip the tasks that are not to be tried again.", place="retries")


def _shown(key: str, value: Any) -> str:
    if key == "slots":
        return "-".join(map(str, dict.fromkeys(value)))
    return format_memory(value) if key == "memory_mb" else format_time(value) if key == "time_s" else str(value)


def confirm_skips(state: RunState, held: Collection[Task]) -> None:
    """Let the run go on without the tasks to be skipped, except those that may still be running. Raises Conflict."""
    event = SkipsConfirmed([], [])
    for position, node in enumerate(state.nodes):
        if free := {chunk for chunk in node.unconfirmed_skips if (position, chunk) not in held}:
            for rows, chunks in zip(event, (free - node.results.keys(), free & node.results.keys()), strict=True):
                rows += [(position, format_ranges(chunks))] if chunks else []
    if any(event):
        state.commit(event)


def record_allowed_failures(state: RunState) -> None:
    """Record where the run is about to go on without failed tasks, so that no retry crosses that. Raises Conflict."""
    nodes = state.nodes if state.may_leave_out else ()
    if new := [position for position, node in enumerate(nodes) if node.has_allowed_failures > node.allowed_in_ledger]:
        state.commit(FailuresAllowed(new))


def is_ending_tasks(state: RunState) -> bool:
    """Whether a task that a user has retried or skipped has yet to be seen to end."""
    return any(
        node.unconfirmed_skips or not all(c in node.results or node.has_concluded(c, n) for c, n in node.restarted_by)
        for node in state.nodes
    )
