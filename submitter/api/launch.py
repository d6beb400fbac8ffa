"""Starts a run from a plan."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from ..errors import InputError, SchedulerError, SubmitError, storage_errors
from ..names import suggest
from ..planning.plan import Plan
from ..ranges import parse_spans
from ..spec.text import MAX_CHUNKS
from ..store import lookup
from ..store.creation import Draft, draft_run, prepare_work_folder, write_run
from ..store.driver import Warn
from ..store.layout import RunFolder
from ..store.ledger import PauseChanged
from ..store.reuse import Redo
from ..store.run_state import RunState
from .run import Run, driver_for, work_lease


def parse_redo(plan: Plan, entries: Sequence[str], force: bool) -> Redo:
    """Parse the values of `--redo`, each of which is `NODE` or `NODE:3,7-9`."""
    redo: dict[int, set[int] | None] = {}
    for entry in entries:
        name, colon, numbers = (entry, "", "") if entry in plan.positions or ":" not in entry else entry.rpartition(":")
        if name not in plan.positions:
            raise InputError(f"unknown node {name!r}", suggest(name, plan.positions), place="--redo")
        try:
            spans = parse_spans(numbers)
        except ValueError:
            spans = []
        if colon and not 0 < sum(span[-1] < MAX_CHUNKS for span in spans) == len(spans):
            raise InputError(f"{numbers!r} is not a list of chunks", f"Write it like {name}:3,7-9", place="--redo")
        before = redo.get(plan.positions[name], set())
        redo[plan.positions[name]] = before.union(*spans) if colon and before is not None else None
    return dict.fromkeys(range(len(plan.nodes))) if force else redo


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
        with work_lease(work):
            draft = draft_run(plan, work, label, redo)
            if _close_overlapping_runs(draft):
                draft = draft_run(plan, work, label, redo)
            _warn_of_leftovers(draft, warn)
            state = write_run(draft)
            lookup.remember(state.folder, state.header.id)
            run = Run(state, driver)
            try:
                if paused:
                    state.commit_regardless(PauseChanged(True))
                driver.advance(state, attached=attach, first=True)
            except (SchedulerError, InputError, KeyboardInterrupt):
                # Cancel whatever the scheduler accepted. If that fails too, the guard job does it later.
                with suppress(SubmitError):
                    run.cancel()
                raise
            return run


def start_again(folder: RunFolder, node: str, chunk: int | None) -> Run:
    """Start a new run of the same plan, which redoes this node or chunk and all that depends on it."""
    with storage_errors():
        state = RunState.load(folder, journals=False)
    if state.plan.is_from_host:
        raise InputError("the application that submitted this run decides what is done", "Clear the node there.")
    redo = {state.locate(node, chunk): None if chunk is None else {chunk}}
    return start(state.plan, folder.work, state.header.label, redo, lambda _: None, paused=False, attach=False)


def _warn_of_leftovers(draft: Draft, warn: Warn) -> None:
    plan = draft.state.plan
    for node, reuse, dependents in zip(plan.nodes, draft.reuses, plan.dependents, strict=True):
        if reuse.has_leftovers and dependents:
            warn(
                f"the folder of {node.name} may still hold files of chunks that it no longer has. "
                f"`--redo {node.name}` empties it; files in {{{{ chunk.out }}}} are moved away automatically."
            )


def _close_overlapping_runs(draft: Draft) -> bool:
    """Close stopped runs that share a folder with this one, and refuse if one is live. Returns whether any closed."""
    any_closed = False
    for folder, node in draft.overlapping_runs().values():
        state = RunState.load(folder, journals=False)
        if state.closed:
            continue
        any_closed, other = True, Run(state)
        status = other.status()
        if status.state in ("running", "queued"):
            status = other.status(fresh=True)
        if status.is_live and status.has_work_left:
            verb = "resume" if status.state == "paused" else "wait"
            raise InputError(
                f"run {other.id} is {status.state}, and uses the node {node!r}, which this run would change",
                f"Let it finish (`submit {verb} {other.id}`), or stop it (`submit cancel {other.id}`).",
            )
        if status.has_work_left:
            other.cancel()
        else:
            driver_for(state.plan).advance(state)
            other.wait()
    return any_closed
