"""Reads what a run's Python functions have returned."""

from __future__ import annotations

import sys
from typing import Any

from ..calls import load_result
from ..errors import InputError, RunFailed
from ..planning.selection import split_selector
from ..store.records import Checker, shown
from ..store.run_state import RunState
from ..store.status import Status
from ..views.explain import describe_failure


def return_value(state: RunState, status: Status, position: int, selector: str) -> Any:
    """The value of a node or of the chunks that `NODE@ITEMS` names. Raises RunFailed if there is none."""
    node, shown_node = state.nodes[position], status.nodes[state.plan.nodes[position].name]
    chosen, items = state.select(selector)[1], split_selector(selector, state.plan.positions)[1]
    is_list = node.planned.program.call["is_mapped"] if chosen is None else len(chosen) > 1
    # A field or a range gives a list, however many items it happens to match.
    is_list = is_list or bool(items and node.chunks and items not in (node.chunks.items or ()))
    chunks = range(node.total) if chosen is None else chosen
    if shown_node.state == "blocked":
        status.check()
    if node.chunks is None or node.error:
        raise RunFailed(f"{node.planned.name} has no value: {node.error or f'it is {shown_node.state}'}")
    for chunk in (chunk for chunk in chunks if chunk not in node.results and not (is_list and chunk in node.left_out)):
        task = shown_node.task(chunk)
        if task.state == "blocked":
            status.check()
        cause = (
            describe_failure(task.reason, task.exit_code, task.detail)
            if task.state == "failed"
            else f"it is {task.state}"
        )
        raise RunFailed(f"{task.name} has no value: {cause}\n\n{shown_node.traceback(chunk)}".rstrip())
    # A value can be of a class from the function's own modules.
    added = [folder for folder in node.planned.program.call["path"] if folder not in sys.path]
    sys.path += added
    try:
        values = [_load(state, position, chunk) for chunk in chunks if chunk in node.results]
    finally:
        sys.path[:] = [folder for folder in sys.path if folder not in added]
    return values if is_list else values[0]


def _load(state: RunState, position: int, chunk: int) -> Any:
    node, out = state.nodes[position], state.out(position)
    assert node.chunks
    record = state.records[position].tasks.get(chunk)
    try:
        if not (change := record and Checker().first_change(out, record.own)):
            return load_result(f"{out}/{node.chunks.identity(chunk)}")
        cause = f"{shown(change.path, state.plan.cwd)} {change.what}"
    except FileNotFoundError as error:
        cause = f"{error.filename} is missing"
    remedy = "It is temporary, or a later run has replaced it. Use the latest run, or submit again."
    raise InputError(f"the value of {node.name_of(chunk)} is gone: {cause}", remedy)
