"""Brings a run's published files up to date. A runner publishes its own task's files as soon as it can."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from ..planning.plan import digest
from ..planning.program import is_per_chunk
from . import files
from .layout import history_file
from .placements import CannotPublish, is_in_place, match, place
from .readiness import is_done
from .recording import source_in_folder
from .records import FileRecord
from .run_state import RunState


class Placement(NamedTuple):
    """One recorded file, and where it is published."""

    destination: str
    file: FileRecord
    chunk: int | None
    """None for a file of the whole node."""
    identity: str | None
    entry: str
    """Names the pipeline, the node and the destination as it is written, with its parameters filled in."""


def _entry_names(state: RunState, position: int) -> list[str]:
    node, pipeline = state.plan.nodes[position], state.header.pipeline
    return [digest([pipeline, node.name, destination]) for destination, _ in node.program.publish]


def published_files(
    state: RunState, position: int, chunks: Iterable[int] | None = None, errors: list[str] | None = None
) -> Iterator[Placement]:
    """List what a node's finished chunks publish, or some of them. Why an entry cannot work is added to `errors`."""
    node = state.nodes[position]
    if not node.planned.program.publish or not node.results:
        return
    manifest, tasks = state.node_manifest(position), state.records[position].tasks
    record = state.records.current_shared(position) if is_done(node) else None
    shared = sorted(record.own) if record else []
    chosen = sorted(node.results if chunks is None else chunks)
    for name, entry in zip(_entry_names(state, position), manifest.program.publish, strict=True):
        is_of_node = not is_per_chunk(entry[0]) and not is_per_chunk(source_in_folder(manifest.program, entry[1]))
        if is_of_node and not record:
            continue
        for chunk in chosen[:1] if is_of_node else chosen:
            own = [file for task in tasks.values() for file in task.own] if is_of_node else tasks.get(chunk, (0, ()))[1]
            values = manifest.result_values(chunk, node.results[chunk])
            identity = None if is_of_node else manifest.chunks.identity(chunk)
            try:
                for destination, file in match(manifest.program, entry, values, state.plan.cwd, sorted(own), shared):
                    yield Placement(destination, file, None if is_of_node else chunk, identity, name)
            except CannotPublish as error:
                if errors is not None:
                    errors.append(f"{node.planned.name}[{chunk}]: {error}")


def unpublished_chunks(state: RunState, position: int, chunks: Iterable[int]) -> set[int]:
    """Those of the chunks whose published files are not all in place. A file of the whole node counts for each."""
    chunks, errors = set(chunks), list[str]()
    placements = published_files(state, position, chunks, errors)
    lacking = {entry.chunk for entry in placements if not is_in_place(entry.destination, entry.file, state.plan.cwd)}
    return chunks if errors or None in lacking else chunks & lacking


def publish(state: RunState) -> list[str]:
    """Publish every finished task's files, and withdraw those of items that are gone. Returns what went wrong."""
    errors: list[str] = []
    sources: dict[str, str] = {}
    for position, node in enumerate(state.plan.nodes):
        for destination, file, *_ in published_files(state, position, errors=errors):
            source = f"{state.out(position)}/{file[0]}"
            try:
                if sources.setdefault(destination, source) != source:
                    raise CannotPublish(f"both {sources[destination]} and {source} would be {destination}")
                place(destination, file, state.out(position), state.plan.cwd)
            except CannotPublish as error:
                errors.append(f"{node.name}: {error}")
    if not errors:
        _withdraw(state, sources.keys())
    return errors


def _withdraw(state: RunState, current: Iterable[str]) -> None:
    """Remove what the same `publish` entries put in place before, and no longer do, unless someone has changed it."""
    cwd, published, wanted = state.plan.cwd, {}, set(current)
    with suppress(ValueError, TypeError, LookupError):
        published = files.read_json(history_file(state.folder.work, cwd))["published"]
    for position, node in enumerate(state.nodes):
        if not node.planned.program.publish or node.chunks is None:
            continue
        unfinished = {node.chunks.identity(chunk) for chunk in range(node.total) if chunk not in node.results}
        for name in _entry_names(state, position):
            for destination, (identity, versions) in published.get(name, {}).items():
                is_due = identity not in unfinished if identity else not unfinished
                if (
                    is_due
                    and destination not in wanted
                    and any(is_in_place(destination, ["", *v], cwd) for v in versions)
                ):
                    _remove(os.path.join(cwd, destination), cwd)


def _remove(path: str, cwd: str) -> None:
    with suppress(OSError):
        os.unlink(path)
        # An item's folder goes with its last file.
        while (path := os.path.dirname(path)).startswith(f"{cwd}/"):
            os.rmdir(path)
