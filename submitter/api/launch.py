"""Starts a run from a plan."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from ..errors import InputError, SchedulerError, StorageError, SubmitError, storage_errors
from ..names import suggest
from ..planning.plan import Plan
from ..planning.selection import split_selector
from ..ranges import parse_spans
from ..spec.text import MAX_CHUNKS
from ..store import files, lookup
from ..store.change_reports import report_change
from ..store.common_outputs import set_aside_common_outputs
from ..store.creation import Draft, draft_repeat, draft_run, prepare_work_folder, write_run
from ..store.driver import SUBMIT_AGAIN, Driver, Warn
from ..store.history import FileHistory
from ..store.layout import RunFolder
from ..store.ledger import PauseChanged
from ..store.notices import with_addresses
from ..store.publishing import publish
from ..store.readiness import dependencies, done_chunks
from ..store.recording import has_own_files
from ..store.reuse import Redo, is_read_as_a_whole
from ..store.run_state import Conflict, RunState
from ..store.status import Status
from ..views.forecast import work_of
from .controls import queue_behind_raised_runs
from .run import Run, conflict_with, driver_for, refuse_common_outputs, work_lease


def parse_redo(plan: Plan, entries: Sequence[str], force: bool) -> Redo:
    """Parse the values of `--redo`, each of which is `NODE`, `NODE@ITEMS` or `NODE:3,7-9`."""
    redo: dict[int, list[int | str] | None] = {}
    names = {**plan.positions, **plan.includes}
    for entry in entries:
        name, items = split_selector(entry, names)
        chosen: list[int | str] | None = None if items is None else [items]
        if name not in names and ":" in entry:
            name, _, numbers = entry.rpartition(":")
            chosen = [*_chunk_numbers(name, numbers)] if name in names else None
        if name not in names:
            raise InputError(f"unknown node {name!r}", suggest(name, names), place="--redo")
        for position in (plan.positions[n] for n in plan.includes.get(name, [name]) if n in plan.positions):
            before = redo.get(position, [])
            redo[position] = None if before is None or chosen is None else before + chosen
    return dict.fromkeys(range(len(plan.nodes))) if force else redo


def _chunk_numbers(node: str, text: str) -> list[int]:
    try:
        spans = parse_spans(text)
    except ValueError:
        spans = []
    if not 0 < sum(span[-1] < MAX_CHUNKS for span in spans) == len(spans):
        raise InputError(f"{text!r} is not a list of chunks", f"Write it like {node}:3,7-9", place="--redo")
    return [number for span in spans for number in span]


def forecast(plan: Plan, work: str, redo: Redo, warn: Warn) -> dict[str, Any]:
    """Return the plan's summary, with what each node would run and why. Nothing is written."""
    with storage_errors():
        draft = draft_repeat(plan, work, "", redo) or draft_run(plan, work, "", redo, strict=False)
    for message in draft.warnings():
        warn(message)
    summary = draft.state.plan.summary()
    for entry, node in zip(summary["nodes"], draft.state.nodes, strict=True):
        entry.update(work_of(node))
    return summary


def preview(plan: Plan, work: str, label: str, redo: Redo, warn: Warn, *, paused: bool) -> str:
    driver = driver_for(plan)
    with storage_errors():
        state = draft_run(driver.admit(plan, work, warn, dry_run=True), work, label, redo).state
    state.paused = paused
    return driver.preview(state)


def start(plan: Plan, work: str, label: str, redo: Redo, warn: Warn, *, paused: bool, attach: bool) -> Run:
    driver = driver_for(plan)
    with storage_errors():
        plan = driver.admit(plan, work, warn, dry_run=False)
        prepare_work_folder(work)
        while True:
            # A conflict means that this process lost the lease while it was suspended, and another run came first.
            with suppress(Conflict), work_lease(work):
                return _begin(_create(plan, work, label, redo, warn), driver, paused, attach)


def _create(plan: Plan, work: str, label: str, redo: Redo, warn: Warn) -> RunState:
    draft = _draft_in_turn(plan, work, label, redo)
    if draft.has_work:
        refuse_common_outputs(draft.state)
    for message in draft.warnings():
        warn(message)
    history = FileHistory(work, plan.cwd)
    if plan.publishes or (draft.has_work and draft.state.header.names_files):
        history.save()
    state = write_run(draft)
    if draft.has_work:
        set_aside_common_outputs(state, history.written)
    lookup.remember(state.folder, state.header.id)
    if plan.publishes and draft.has_work:
        # Reused results are published now, for the tasks that read them there. Errors are reported at the end.
        publish(state)
    return state


def _begin(state: RunState, driver: Driver, paused: bool, attach: bool) -> Run:
    run = Run(state, driver)
    if state.closed:
        return run
    try:
        if driver.has_queue:
            queue_behind_raised_runs(state)
        if paused:
            state.commit_regardless(PauseChanged(True))
        driver.advance(state, attached=attach, first=True)
    except (SchedulerError, InputError, KeyboardInterrupt):
        # Cancel whatever the scheduler accepted. If that fails too, the guard job does it later.
        with suppress(SubmitError):
            run.cancel()
        raise
    report_change(state)
    return run


class WorkAgain(NamedTuple):
    """What `start_again` would run, as chunk numbers by node."""

    chosen: dict[str, list[int]]
    dependents: dict[str, list[int]]
    unrelated: dict[str, list[int]]
    """These have no result to reuse, so any new run would run them."""
    undecided: list[str]
    """The nodes whose chunks, or what they reuse, the new run finds out as it goes."""


def _stored_plan(folder: RunFolder) -> tuple[Plan, str]:
    """Load a run's plan with all that a new run needs, and its label."""
    with storage_errors():
        state = RunState.load(folder, journals=False)
    if state.plan.is_from_host:
        raise InputError("the application that submitted this run decides what is done", "Clear the node there.")
    if state.original:
        raise InputError(
            f"run {state.header.id} was made for {state.original}, and has been moved or copied", SUBMIT_AGAIN
        )
    with storage_errors():
        names = files.list_names(folder.pickles)
        pickles = {name: (files.read_bytes(f"{folder.pickles}/{name}") or b"").decode() for name in names}
        notify = with_addresses(folder, state.plan.notify)
    return replace(state.plan, input_files=state.inputs, pickles=pickles, notify=notify), state.header.label


def start_again(folder: RunFolder, tasks: Mapping[str, list[int] | None], warn: Warn) -> Run:
    """Start a new run of the same plan, which redoes these chunks or whole nodes, and all that depends on them."""
    plan, label = _stored_plan(folder)
    redo = {plan.positions[name]: chunks for name, chunks in tasks.items()}
    return start(plan, folder.work, label, redo, warn, paused=False, attach=False)


def plan_again(folder: RunFolder, tasks: Mapping[str, list[int] | None]) -> WorkAgain:
    """Say what `start_again` would run. Nothing is written."""
    plan, label = _stored_plan(folder)
    redo = {plan.positions[name]: chunks for name, chunks in tasks.items()}
    with storage_errors():
        nodes = draft_run(plan, folder.work, label, redo, strict=False).state.nodes
    work = WorkAgain({}, {}, {}, [node.planned.name for node in nodes if node.chunks is None])
    affected: dict[int, set[int]] = {}
    for position, node in enumerate(nodes):
        every, needs, named = set(range(node.total)), dependencies(node), redo.get(position, ())
        chosen = every if named is None else set(named)
        follows_all = any(other in affected for other in needs.on_nodes)
        linked = (link.dependents(chunk) for link in needs.on_chunks for chunk in affected.get(link.node, ()))
        reached = every if follows_all or not every else chosen.union(*linked)
        if reached or follows_all or position in redo:
            affected[position] = reached
        to_run = every.difference(done_chunks(node))
        parts = (to_run & chosen, (to_run & reached) - chosen, to_run - reached)
        for part, chunks in zip((work.chosen, work.dependents, work.unrelated), parts, strict=True):
            part.update({node.planned.name: sorted(chunks)} if chunks else {})
    return work


def _draft_in_turn(plan: Plan, work: str, label: str, redo: Redo) -> Draft:
    """Draft a run whose nodes wait for their turn where they would change a folder that a live run uses."""
    draft = draft_repeat(plan, work, label, redo) or draft_run(plan, work, label, redo)
    turns: dict[str, list[str]] = {}
    seen: set[tuple[str, str]] = set()
    # Closing a run, or waiting for one, changes what is decided for the nodes that follow.
    while True:
        nodes, before = draft.state.plan.nodes, len(seen)
        for folder, positions in draft.overlapping_runs().values():
            keys = [nodes[position].key for position in positions if (folder.path, nodes[position].key) not in seen]
            if not keys or not (other := _open_run(folder)):
                continue
            seen.update((folder.path, key) for key in keys)
            if status := _close_if_stopped(other):
                _check_may_wait(draft.state.plan, positions, redo, status)
                for key in keys:
                    turns.setdefault(key, []).append(status.run)
        if len(seen) == before:
            return draft
        draft = draft_run(plan, work, label, redo, turns=turns)


def _open_run(folder: RunFolder) -> RunState | None:
    """Load a run, unless it has ended, is damaged, or is not this work folder's to carry on."""
    with suppress(StorageError):
        state = RunState.load(folder, journals=False)
        if not (state.closed or state.is_copy or os.path.exists(folder.unprepared)):
            return state
    return None


def _close_if_stopped(state: RunState) -> Status | None:
    """Close a run that nothing carries on, or that has no work left. Returns the status of one that goes on."""
    run = Run(state)
    status = run.status()
    if status.state in ("running", "queued"):
        status = run.status(fresh=True)
    if status.is_live and status.has_work_left:
        return status
    if status.has_work_left or state.original:
        run.cancel()
    else:
        driver_for(state.plan).advance(state)
        run.wait()
    return None


def _check_may_wait(plan: Plan, shared: Sequence[int], redo: Redo, other: Status) -> None:
    """Refuse a run that only repeats a live one, or that would throw away what that one makes."""
    ours, theirs = ({node.key: files.encode(node.chunks) for node in one.nodes} for one in (plan, other.plan))
    is_repeat = ours == theirs
    for position in shared:
        node = plan.nodes[position]
        # The other chunks' files could not be set aside, and a run that has begun cannot give a node a new folder.
        mixes_files = "out" in node.program.uses and not has_own_files(node.program, is_only_chunk=False)
        may_empty = mixes_files and ours[node.key] != theirs.get(node.key) and is_read_as_a_whole(plan, position)
        if is_repeat or plan.is_from_host or position in redo or may_empty:
            raise conflict_with(other, f"uses the node {node.name!r}, which this run would change")
