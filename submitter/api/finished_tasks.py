"""Finds the task that left a folder of results, for commands that build on those results."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import InputError, storage_errors
from ..planning.program import Program, render_args
from ..planning.selection import select
from ..store.earlier_runs import EarlierRuns
from ..store.history import FileHistory
from ..store.lookup import PathLike, as_typed
from ..store.node_state import NodeState
from ..store.records import Checker
from ..store.run_state import RunState
from ..store.task_checks import input_files
from ..store.task_values import command_values

_IN_RESULTS = re.compile(r"(?P<work>.*)/results/[^/]*-(?P<key>[0-9a-f]{16})/out(?:/(?P<chunk>[^/]+))?", re.DOTALL)
NAME_A_NODE = "Name a node's folder where the run left it, such as .submit/latest/NODE."


class FinishedTask(NamedTuple):
    """A task that has succeeded, as its run stored it."""

    out: Path
    """Its node's folder, or its chunk's if it has one."""
    work: Path
    cwd: Path
    stage: str | None
    args: dict[str, Any]
    """The stage's arguments, with the placeholders filled in."""
    edited_inputs: list[str]
    """Its input files that have other content now. Those that are gone are not listed."""


def find_finished_task(folder: PathLike) -> FinishedTask:
    """Return the task whose results are in this folder, or raise InputError. `FOLDER@ITEM` names a chunk's."""

    def error(cause: str, remedy: str) -> InputError:
        return InputError(cause, remedy, file=os.fspath(folder))

    path, item = _split_item(os.fspath(folder))
    if not os.path.isdir(path):
        if os.path.islink(path):
            raise error("the folder that this link led to has been removed", "Submit its pipeline again.")
        raise error("this is a file, not a folder" if os.path.exists(path) else "there is no such folder", NAME_A_NODE)
    if not (match := _IN_RESULTS.fullmatch(os.path.realpath(path))):
        raise error("this is not the folder of a node or a chunk", NAME_A_NODE)
    with storage_errors():
        (earlier := EarlierRuns(as_typed(match["work"]))).find_owners([key := match["key"]])
        if (state := earlier.owners.get(key)) is None:
            raise error("no run has a record of results here", "Let its run finish, or submit its pipeline again.")
        position = next(position for position, node in enumerate(state.plan.nodes) if node.key == key)
        node = state.nodes[position]
        try:
            chunk, name = _chunk_of(node, match["chunk"], item)
        except InputError as problem:
            raise error(problem.cause, problem.remedy) from None
        if chunk not in node.results:
            run = state.header.id
            remedy = f"`submit resume {run}` runs it again." if state.closed else f"`submit wait {run}` waits for it."
            raise error(f"{node.planned.name!r} has not succeeded in run {run}", remedy)
        return _describe(state, position, chunk, Path(state.out(position), name))


def _chunk_of(node: NodeState, folder_name: str | None, item: str | None) -> tuple[int, str]:
    """Return the chunk that a folder or an item names, and the name of its folder. A node's only chunk needs none."""
    name, chunks = node.planned.name, node.chunks
    folders = (
        list(map(chunks.identity, range(node.total))) if chunks and "chunk.out" in node.planned.program.uses else []
    )
    if folder_name:
        if folder_name not in folders:
            raise InputError(f"this is not the folder of a chunk of {name!r}", NAME_A_NODE)
        return folders.index(folder_name), folder_name
    if node.total > 1 and not folders:
        raise InputError(f"{node.total:,} chunks of {name!r} have all written to this one folder", "Submit it again.")
    named = range(node.total) if item is None else select(name, chunks, item)
    if chunks and len(named) > 1:
        ending = f"@{chunks.items[named[0]]}" if chunks.items else f"/{folders[named[0]]}"
        raise InputError(f"{len(named):,} chunks of {name!r} are here", f"Name one, by ending the path in {ending}")
    chunk = next(iter(named), 0)
    return chunk, folders[chunk] if folders else ""


def _split_item(text: str) -> tuple[str, str | None]:
    """Split `FOLDER@ITEM`. A folder whose own name has an `@` wins."""
    for at in () if os.path.lexists(text) else re.finditer("@", text):
        if os.path.lexists(text[: at.start()]):
            return text[: at.start()], text[at.end() :]
    return text, None


def _describe(state: RunState, position: int, chunk: int, out: Path) -> FinishedTask:
    node, header, work, cwd = state.nodes[position], state.header, state.folder.work, state.plan.cwd
    if state.original:
        # Format 1 has only the pipeline file to go by.
        cwd = os.path.normpath(os.path.join(work, header.cwd or os.path.dirname(header.file or "../.")))
    programs = [Program(*role[3]) for role in node.planned.program.roles] or [node.planned.program]
    stage, args = None, {}
    if program := next((program for program in programs if program.stage_args is not None), None):
        attempt = node.results[chunk]
        values = command_values(state, position, [chunk], attempt.number)
        values |= state.node_manifest(position).result_values(chunk, attempt)
        stage, args = program.argv[-1][0], render_args(program.stage_args, values)
    history, edited = FileHistory(work, cwd), []
    for file in (*input_files(state, position, None), *input_files(state, position, chunk)):
        record = [*file[:3], file.digest or history.identify([file[:3]])[0].digest]
        if (change := Checker().first_change(cwd, [record], are_inputs=True)) and change.what == "has changed":
            edited.append(file.path)
    return FinishedTask(out, Path(work), Path(cwd, node.planned.program.folder), stage, args, edited)
