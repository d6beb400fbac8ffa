"""Works out which files each task must find as recorded. Both drivers ask here, and pass the answer to the runner."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from zlib import crc32

from ..planning.chunks import chunk_values
from ..planning.inputs import entry_name, is_shared, list_stamps
from ..planning.plan import InputFile
from ..planning.program import Template
from .expected import Expected, TaskChecks, results_of
from .readiness import dependencies, is_done
from .records import FileRecord, TaskFiles
from .retries import has_no_restart_left
from .run_state import RunState


def input_entries(state: RunState, position: int, chunk: int | None) -> dict[str, tuple[Template, dict[str, str]]]:
    """The entries of `inputs` that one chunk alone has or, with None, that all share: by name, template and values."""
    node = state.nodes[position]
    values = chunk_values(node.chunks, chunk, node.planned.program.folder) if node.chunks and chunk is not None else {}
    templates = [path for path in node.planned.inputs if (chunk is None) == is_shared(path)]
    templates += () if chunk is None else node.planned.stage_inputs_of(chunk)
    return {name: (template, values) for template in templates if (name := entry_name(template, values))}


def input_files(state: RunState, position: int, chunk: int | None) -> list[InputFile]:
    """The input files that one chunk alone reads or, with None, that all chunks share."""
    if not state.plan.nodes[position].has_inputs:
        return []
    return [file for name in input_entries(state, position, chunk) for file in state.inputs.get(name, ())]


def expected_inputs(state: RunState, position: int, chunk: int | None) -> list[FileRecord]:
    """The records that a runner checks. A file that the run may write need not even exist, so it has no size."""
    files = input_files(state, position, chunk)
    return [[file.path, None, 0, ""] if file.is_written else list(file[:4]) for file in files]


def added_inputs(state: RunState, *, only_unfinished: bool = False) -> dict[str, list[str]]:
    """By entry of `inputs`: the files that were not there at submission. Only nodes with work to do are looked at."""
    entries: dict[str, tuple[Template, dict[str, str]]] = {}
    for position, node in enumerate(state.nodes):
        left_out = node.results if only_unfinished else node.reused
        if node.planned.has_inputs and (node.chunks is None or len(left_out) < node.total):
            for chunk in (None, *(chunk for chunk in range(node.total) if chunk not in left_out)):
                entries.update(input_entries(state, position, chunk))
    added = {}
    for name, (template, values) in entries.items():
        known = {file.path for file in state.inputs.get(name, ())}
        with suppress(OSError):
            stamps = [] if known == {name} else list_stamps(template, values, state.plan.cwd, state.folder.work)
            if new := [path for path, _, _ in stamps if path not in known]:
                added[name] = new
    return added


def checks_for(state: RunState, position: int, chunk: int, *, is_first: bool) -> TaskChecks:
    """The checks of one task. Of the tasks that a driver starts together, the first hashes the shared inputs."""
    node = state.nodes[position]
    written = state.records[position].written.get(chunk) if chunk in node.running_or_failed else None
    writer = writer_name(state, position, chunk) if node.planned.program.outputs else ""
    inputs, hashes_shared = expected_inputs(state, position, chunk), is_first and node.planned.has_inputs
    return TaskChecks(inputs, hashes_shared, written, writer, chunk in node.remade, has_no_restart_left(node, chunk))


def writer_name(state: RunState, position: int, chunk: int | None) -> str:
    """A short name for a chunk or, with None, a node, that is the same in every run of the pipeline."""
    node, identity = state.nodes[position], ""
    # A node's only task has the node's name, unless it has an item.
    if chunk is not None and node.chunks and (node.total > 1 or node.chunks.items):
        identity = node.chunks.identity(chunk)
    return f"{_short_name(state.header.pipeline, node.planned.name)}/{identity}"


@lru_cache(maxsize=64)
def _short_name(*names: str) -> str:
    return f"{crc32(ascii(names).encode()):x}"


def expected_results(state: RunState, position: int, chunks: Iterable[int], *, shared: bool) -> list[Expected]:
    """The files of some of a node's chunks, as far as they are done, and with `shared` those of the node."""
    node, tasks = state.nodes[position], state.records[position].tasks
    records: list[TaskFiles] = [tasks[chunk] for chunk in chunks if chunk in tasks and chunk in node.results]
    if shared and is_done(node) and (common := state.records.current_shared(position)):
        records.append(common)
    return results_of(node.planned.name, state.out(position), state.plan.cwd, records)


def expected_of_nodes(state: RunState, position: int) -> list[Expected]:
    """The prerequisites' files that every chunk of this node expects, as far as they have been made.

    Once a task of the node has run, only their folders must be there: it may have used files up.
    """
    needs = dependencies(state.nodes[position])
    wanted: dict[int, Sequence[int]] = {dependency.node: () for dependency in needs.on_chunks}
    wanted.update({other: range(state.nodes[other].total) for other in needs.on_nodes})
    node = state.nodes[position]
    attempts = (attempt for attempts in node.running_or_failed.values() for attempt in attempts.values())
    has_begun = len(node.results) > len(node.reused) or any(a.exit_code is not None or not a.reason for a in attempts)
    return [
        entry
        for other, chunks in wanted.items()
        if state.nodes[other].total
        for entry in expected_results(state, other, () if has_begun else chunks, shared=not has_begun)
    ]


def expected_of_chunks(state: RunState, position: int, chunk: int) -> list[Expected]:
    """The files of the single chunks that this chunk waits for, as far as they have been made."""
    return [
        entry
        for dependency in dependencies(state.nodes[position]).on_chunks
        if not state.records[dependency.node].tasks.keys().isdisjoint(awaited := dependency.prerequisites(chunk))
        for entry in expected_results(state, dependency.node, awaited, shared=False)
    ]
