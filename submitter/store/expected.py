"""The files that must be as recorded before a task starts: its inputs, and its prerequisites' results.

A driver works these out in `task_checks`, and passes them on. The runner imports this.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .records import ANY_SIZE, Checker, FileRecord, TaskFiles, shown


class TaskChecks(NamedTuple):
    """What a runner needs to know of one task's files."""

    inputs: Sequence[FileRecord] = ()
    """Those that only this chunk reads. A digest of None means that no task has hashed the file yet."""
    hashes_shared_inputs: bool = False
    written: Mapping[str, bool | None] | None = None
    """What the task's earlier attempts wrote, as in `TaskFiles`."""
    writer: str = ""
    """Names the pipeline, node and chunk, for a task that has outputs."""
    is_remade: bool = False
    """Its deleted files are made again for finished work, so `when` is not asked."""
    has_no_restart_left: bool = False


class Expected(NamedTuple):
    """Files that a prerequisite made, with the folder that their paths start from."""

    node: str
    base: str
    files: Sequence[FileRecord]


def results_of(node: str, out: str, cwd: str, records: Iterable[TaskFiles]) -> list[Expected]:
    own: list[FileRecord] = []
    outputs: list[FileRecord] = []
    for record in records:
        own += record.own
        outputs += record.outputs
    return [Expected(node, out, own or [[".", ANY_SIZE, 0, ""]]), *([Expected(node, cwd, outputs)] if outputs else ())]


def only_folders(expected: Iterable[Sequence[Any]]) -> list[Expected]:
    """What a node's later tasks check. The files may be gone by then, because its earlier tasks have used them up."""
    return [
        Expected(node, base, [[".", ANY_SIZE, 0, ""]]) for node, base in dict.fromkeys((e[0], e[1]) for e in expected)
    ]


def first_fault(expected: Iterable[Sequence[Any]], cwd: str) -> str | None:
    """Say which of the prerequisites' files is not as they left it."""
    checker = Checker()
    for node, base, records in expected:
        if change := checker.first_change(base, records):
            return f"{shown(change.path, cwd)}, a result of {node}, {change.what}"
    return None
