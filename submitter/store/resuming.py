"""Checks that a run can be resumed, and says what resuming it changes."""

from __future__ import annotations

import os
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from ..errors import InputError, StorageError
from ..planning.plan import InputFile
from . import environment, files
from .common_outputs import set_aside_common_outputs
from .creation import link_latest
from .driver import SUBMIT_AGAIN, Warn
from .history import FileHistory
from .later_work import LaterWork
from .ledger import Event, PauseChanged, ResumeTimeNoted, RunResumed
from .left_out import allowed_failures
from .lookup import edit_warning, newest_first
from .readiness import done_chunks, is_done
from .recording import missing_output
from .records import Checker, shown
from .repeats import forget_later_listings
from .retries import counted_failures, has_failed_for_good
from .run_state import RunState
from .shared_nodes import untouched_keys
from .task_checks import added_inputs, input_files
from .temporary import still_needed


def check_resumable(state: RunState, *, is_live: bool, left_alone: Mapping[int, Collection[int]] | None = None) -> None:
    """Refuse to carry on a run whose files have changed. `left_alone` has, by node, chunks that will not run."""
    for obstacle in _obstacles(state, is_live, left_alone or {}):
        raise InputError(f"run {state.header.id} cannot resume: {obstacle}", SUBMIT_AGAIN)


def check_retryable(state: RunState, tasks: Mapping[int, Sequence[int]]) -> None:
    """Refuse to retry tasks that would only fail, because their inputs are not as they were at submission."""
    for change in _edits(state, (file for p, chunks in tasks.items() for file in _inputs_of(state, p, chunks))):
        remedy = f"Skip them for now, or let the run end. {SUBMIT_AGAIN}"
        raise InputError(f"these tasks cannot be retried in this run: {change}", remedy)
    check_not_submitted_again(state, tasks)


def check_not_submitted_again(state: RunState, tasks: Mapping[int, Sequence[int]]) -> None:
    """Refuse to act on tasks that a host application has handed to a later run. Both runs could then start one."""
    for obstacle in _submitted_again(state, tasks) if state.plan.is_from_host else ():
        raise InputError(obstacle, f"Name that run, or the project's file, in place of run {state.header.id}.")


def _submitted_again(state: RunState, tasks: Mapping[int, Collection[int]]) -> Iterator[str]:
    """Name those of a host application's tasks that a later run has too, from whichever project file."""
    later_work = LaterWork(state)
    for position, chunks in tasks.items():
        node = state.nodes[position]
        for chunk in sorted(chunks):
            if later := later_work.run_with(node, chunk):
                name = node.name_of(chunk) if node.total > 1 else node.planned.name
                yield f"{name} has since been submitted again, in run {later}"


def _obstacles(state: RunState, is_live: bool, left_alone: Mapping[int, Collection[int]]) -> Iterator[str]:
    # Releasing a paused run gives no failed task another try.
    if state.plan.is_from_host and (state.closed or not state.paused):
        to_run = {
            position: set(range(node.total)).difference(done_chunks(node), left_alone.get(position, ()))
            for position, node in enumerate(state.nodes)
        }
        yield from _submitted_again(state, to_run)
    yield from _taken_over(state)
    yield from _changed_inputs(state, left_alone)
    for position, node in enumerate(state.nodes):
        if (node.results and not os.path.isdir(state.out(position))) or state.records[position].lost_folder:
            yield f"{state.out(position)} has been removed"
        # A live run's tasks may be at work in these folders. Each dependent checks what it needs when it starts.
        if node.results and not is_live:
            yield from _changed_results(state, position)


def _taken_over(state: RunState) -> Iterator[str]:
    """Name the nodes whose folders later runs have changed, or use while this run might change them."""
    for folder, later in newest_first(state.folder.work):
        if later.number <= state.header.number:
            break
        shared = [node for node in state.nodes if node.planned.key in later.keys]
        reused, waiting = set[str](), set[str]()
        if any(later.keys[node.planned.key] for node in shared):
            reused, waiting = untouched_keys(folder, is_asker_open=not state.closed)
        for node in (node for node in shared if node.planned.key not in waiting):
            # Deciding for a deferred node could take away files that the later run has only reused.
            if node.deferred is not None or (later.keys[node.planned.key] and node.planned.key not in reused):
                yield f"run {later.id} has since taken over {node.planned.name!r}"


def _changed_inputs(state: RunState, left_alone: Mapping[int, Collection[int]]) -> Iterator[str]:
    """Name the inputs of the tasks still to run that are not as they were at submission."""
    needed: list[InputFile] = []
    for position, node in enumerate(state.nodes):
        if node.planned.has_inputs and not is_done(node):
            chunks = set(range(node.total)).difference(done_chunks(node), node.skipped_by, left_alone.get(position, ()))
            is_to_run = chunks or not (node.total or position in left_alone or node.all_skipped_by is not None)
            needed += _inputs_of(state, position, sorted(chunks)) if is_to_run else ()
    yield from _edits(state, needed)
    # While tasks have been running, there is no telling who has added a file.
    has_begun = any(node.running_or_failed or len(node.results) > len(node.reused) for node in state.nodes)
    if needed and (state.closed or not has_begun):
        by_the_run = (files.read_json(state.folder.added_inputs) or {}) if has_begun else {}
        for entry, paths in added_inputs(state, only_unfinished=True).items():
            yield from (
                f"{path} has been added to its inputs" for path in paths if path not in by_the_run.get(entry, ())
            )


def _inputs_of(state: RunState, position: int, chunks: Iterable[int]) -> Iterator[InputFile]:
    return (file for chunk in (None, *chunks) for file in input_files(state, position, chunk))


def _edits(state: RunState, inputs: Iterable[InputFile]) -> Iterator[str]:
    cwd, history = state.plan.cwd, FileHistory(state.folder.work, state.plan.cwd)
    for file in {file.path: file for file in inputs}.values():
        record = [*file[:3], file.digest or history.identify([file[:3]])[0].digest]
        if not file.is_written and (change := Checker().first_change(cwd, [record], are_inputs=True)):
            yield change.of_input(cwd)


def _changed_results(state: RunState, position: int) -> Iterator[str]:
    node, records, cwd = state.nodes[position], state.records[position], state.plan.cwd
    chunks = still_needed(state, position, node.results) if node.planned.temporary else node.results.keys()
    checked = [records.tasks.get(chunk) for chunk in chunks]
    checked += [state.records.last_shared(position)] if chunks else []
    for record in filter(None, checked):
        if change := Checker().of_task(record, state.out(position), cwd):
            yield f"{shown(change.path, cwd)} {change.what.replace('is missing', 'has been removed')}"
    manifest = state.node_manifest(position)
    for chunk in chunks - records.tasks.keys() if manifest.program.outputs else ():
        if path := missing_output(manifest.program, manifest.result_values(chunk, node.results[chunk]), cwd):
            yield f"{path} has been removed"


def prepare_resume(state: RunState, warn: Warn) -> None:
    """Make the work folder ready for the run's tasks. The caller holds its lease."""
    for position in range(len(state.nodes)):
        os.makedirs(state.out(position), exist_ok=True)
    forget_later_listings(state)
    if edited := edit_warning(state.folder, state.header):
        warn(edited)
    if newer := _newer_success(state):
        warn(f"run {newer} of this pipeline is newer and has succeeded, so the links in `latest` stay with it")
    else:
        link_latest(state)
    if state.header.names_files:
        (history := FileHistory(state.folder.work, state.plan.cwd)).save()
        if state.closed:
            set_aside_common_outputs(state, history.written)
    has_own_results = any(len(node.results) > len(node.reused) for node in state.nodes)
    if has_own_results and (difference := environment.difference_warning(state, [state.header.number])):
        warn(difference)


def _newer_success(state: RunState) -> str | None:
    """The id of a later run of the same pipeline that has succeeded."""
    for folder, later in newest_first(state.folder.work):
        if later.number <= state.header.number:
            break
        with suppress(StorageError):
            if later.pipeline == state.header.pipeline and RunState.load(folder, journals=False).closed == "succeeded":
                return later.id
    return None


def resume_events(state: RunState) -> list[Event]:
    """Release a paused run, or else give every failed chunk its retries back."""
    state.read_journals()
    if state.paused and not state.closed and not state.cancelled:
        return [PauseChanged(False), ResumeTimeNoted(time.time())]
    last_failures = [
        (position, chunk, max(attempt.number for attempt in failures))
        for position, node in enumerate(state.nodes)
        # Dependents may have gone on without a failure that is allowed.
        for chunk in sorted(
            node.running_or_failed.keys() - node.left_out.keys() - node.skipped_by.keys() - set(allowed_failures(node))
        )
        if (failures := counted_failures(node, chunk))
        # In a live run, its last retry may have failed and been allowed where this host cannot see that yet.
        if state.closed or node.planned.allow_failures == "0" or has_failed_for_good(node, chunk)
    ]
    return [RunResumed(last_failures), ResumeTimeNoted(time.time())]
