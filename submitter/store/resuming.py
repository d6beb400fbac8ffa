"""Checks that a run can be resumed, and says what resuming it changes."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator

from ..errors import InputError
from .ledger import Event, PauseChanged, ResumeTimeNoted, RunResumed
from .lookup import newest_first
from .retries import counted_failures
from .reuse import missing_output
from .run_state import RunState


def check_resumable(state: RunState) -> None:
    for obstacle in _obstacles(state):
        remedy = "Submit the pipeline again: it reuses every result that still holds."
        raise InputError(f"run {state.header.id} cannot resume: {obstacle}", remedy)


def _obstacles(state: RunState) -> Iterator[str]:
    if state.plan.file and state.header.file:
        now = os.path.normpath(f"{state.folder.work}/{state.header.file}")
        if os.path.realpath(now) != os.path.realpath(state.plan.file) and os.path.exists(now):
            yield f"it was made for {state.plan.file}, and has been moved or copied"
    for _, later in newest_first(state.folder.work):
        if later.number <= state.header.number:
            break
        if state.closed and state.plan.is_from_host and later.file == state.header.file:
            yield f"the project has since been submitted as run {later.id}"
        yield from (
            f"run {later.id} has since taken over {node.name!r}"
            for node in state.plan.nodes
            if later.keys.get(node.key)
        )
    for position, node in enumerate(state.nodes):
        if node.results and not os.path.isdir(state.out(position)):
            yield f"{state.out(position)} has been removed"
        # A live run's later tasks may have consumed the outputs of earlier ones.
        if state.closed and node.planned.program.outputs:
            manifest = state.node_manifest(position)
            paths = (missing_output(state, manifest, chunk, attempt) for chunk, attempt in node.results.items())
            yield from (f"{path} has been removed" for path in paths if path)


def resume_events(state: RunState) -> list[Event]:
    """Release a paused run, or else give every failed chunk its retries back."""
    state.read_journals()
    if state.paused and not state.closed and not state.cancelled:
        return [PauseChanged(False), ResumeTimeNoted(time.time())]
    last_failures = [
        (position, chunk, max(attempt.number for attempt in failures))
        for position, node in enumerate(state.nodes)
        for chunk in node.running_or_failed
        if (failures := counted_failures(node, chunk))
    ]
    return [RunResumed(last_failures), ResumeTimeNoted(time.time())]
