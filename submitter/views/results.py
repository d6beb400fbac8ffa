"""A node's fields and results as one table. It reads JSON only, and never a pickle."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..errors import InputError
from ..names import suggest
from ..planning.program import RESULT_JSON
from ..store import files
from ..store.driver import Warn
from ..store.records import Checker, shown
from ..store.run_state import RunState
from ..store.status import NodeStatus

METRICS_FILE = "metrics.json"
MAX_DEPTH = 4
Row = dict[str, Any]


def result_rows(state: RunState, node: NodeStatus, chunks: Sequence[int] | None, warn: Warn) -> list[Row]:
    """Make a row for each chunk. All have the same keys, and None where a chunk has no such value."""
    position, rows = state.plan.positions[node.name], []
    for task in map(node.task, range(node.total or 0) if chunks is None else chunks):
        row: Row = (
            {"chunk": task.chunk, "state": task.state}
            if task.item is None
            else {"item": task.item, "state": task.state}
        )
        row.update(
            {f"field.{name}" if name in row else name: value for name, value in task.fields.items() if name != "item"}
        )
        for value in _results(state, position, task.chunk, warn) if task.state == "succeeded" else ():
            for name, cell in _flattened(value, "", 0):
                if name in task.fields and task.fields[name] == cell:
                    continue
                row[f"result.{name}" if name in task.fields or name in ("chunk", "item", "state") else name] = cell
        rows.append(row)
    columns = dict.fromkeys(name for row in rows for name in row)
    return [{**columns, **row} for row in rows]


def _results(state: RunState, position: int, chunk: int, warn: Warn) -> Iterator[Any]:
    node, out = state.nodes[position], state.out(position)
    has_folders = "chunk.out" in node.planned.program.uses
    folders = [node.chunks.identity(chunk)] if node.chunks and has_folders else []
    names = [os.path.join(folder, METRICS_FILE) for folder in folders + [""] * (node.total == 1)]
    record = state.records[position].tasks.get(chunk)
    for name in [f"{folders[0]}/{RESULT_JSON}", *names] if node.planned.program.call else names:
        # A later run may have put its own result there.
        change = record and Checker().first_change(out, [file for file in record.own if file[0] == name])
        try:
            if change:
                raise ValueError(f"it {change.what} since this run")
            if (data := files.read_bytes(f"{out}/{name}")) is not None:
                yield json.loads(data, parse_constant=str)
        except (ValueError, RecursionError, OSError) as error:
            warn(f"{shown(f'{out}/{name}', state.plan.cwd)}, of {node.name_of(chunk)}, is left out: {error}")


def _flattened(value: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping) and depth < MAX_DEPTH:
        for key, entry in value.items():
            yield from _flattened(entry, f"{name}.{key}" if name else key, depth + 1)
    else:
        yield name or "value", value


def ranked_rows(rows: list[Row], metrics: Sequence[str]) -> list[Row]:
    """Sort by the first of these metrics that any row has, highest first."""
    column = next((name for name in metrics if any(row.get(name) is not None for row in rows)), None)
    return sorted_rows(rows, f"-{column}") if column else rows


def sorted_rows(rows: list[Row], column: str) -> list[Row]:
    """Sort by a column, falling if its name follows a minus. Numbers come first, and rows with no value last."""
    is_falling = column.startswith("-") and not (rows and column in rows[0])
    name = column[is_falling:]
    if rows and name not in rows[0]:
        raise InputError(f"there is no column {name!r}", suggest(name, rows[0]), place="--sort")

    def number(row: Row) -> float | None:
        try:
            return value if (value := float(row[name])) == value else None
        except (TypeError, ValueError):
            return None

    numbers = sorted(
        (row for row in rows if number(row) is not None), key=lambda row: number(row) or 0, reverse=is_falling
    )
    texts = [row for row in rows if number(row) is None and row[name] is not None]
    return (
        numbers
        + sorted(texts, key=lambda row: str(row[name]), reverse=is_falling)
        + [r for r in rows if r[name] is None]
    )
