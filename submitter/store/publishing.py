"""Brings a run's published files up to date. A runner publishes its own task's files as soon as it can."""

from __future__ import annotations

import os
from collections.abc import Collection, Container, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from ..planning.plan import digest
from ..planning.program import is_per_chunk
from ..ranges import parse_ranges
from .node_state import NodeState
from .placements import CannotPublish, Publisher, is_in_place, match
from .readiness import done_chunks, is_done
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
                    errors.append(f"{node.name_of(chunk)}: {error}")


def unpublished_chunks(state: RunState, position: int, chunks: Iterable[int]) -> set[int]:
    """Those of the chunks whose published files are not all in place. A file of the whole node counts for each."""
    chunks, errors = set(chunks), list[str]()
    placements = published_files(state, position, chunks, errors)
    lacking = {entry.chunk for entry in placements if not is_in_place(entry.destination, entry.file, state.plan.cwd)}
    return chunks if errors or None in lacking else chunks & lacking


def publish_shared_files(state: RunState, position: int) -> None:
    """Publish the files that the chunks of a finished node share, before a dependent starts."""
    node = state.nodes[position]
    if node.planned.program.publish and node.total > 1 and (shared := state.records.current_shared(position)):
        own = [file for record in (shared, *state.records[position].tasks.values()) for file in record.own]
        manifest = state.node_manifest(position)
        Publisher(state.folder, state.header.id, state.plan.cwd).try_now(manifest.program, manifest.paths, own)


def publish(state: RunState, *, only_known: bool = False) -> list[str]:
    """Publish every finished task's files, and withdraw those of items that are gone. Returns what went wrong.

    `only_known` leaves out new destinations, which no later run could withdraw while this state is not on disk.
    """
    errors: list[str] = []
    publisher, sources = Publisher(state.folder, state.header.id, state.plan.cwd), dict[str, tuple[str, FileRecord]]()
    for position, node in enumerate(state.nodes):
        for destination, file, _, _, entry in published_files(state, position, _asked_for(node), errors):
            if only_known and destination not in publisher.history.get(entry, ()):
                continue
            out, first = sources.setdefault(destination, (state.out(position), file))
            if (out, first[0]) != (state.out(position), file[0]):
                errors.append(f"both {out}/{first[0]} and {state.out(position)}/{file[0]} would be {destination}")
    if not errors:
        _withdraw(state, publisher, sources)
    for destination, (out, file) in sources.items():
        try:
            publisher.place(destination, file, out)
        except CannotPublish as error:
            errors.append(str(error))
    return errors


def _asked_for(node: NodeState) -> Collection[int]:
    """The chunks with results, without those that `--to NODE@ITEMS` passes over."""
    wanted = node.planned.wanted
    return node.results if wanted is None else node.results.keys() & parse_ranges(wanted)


def _withdraw(state: RunState, publisher: Publisher, wanted: Container[str]) -> None:
    """Remove what the same `publish` entries put in place before, and no longer do, unless someone has changed it."""
    for position, node in enumerate(state.nodes):
        if not node.planned.program.publish or node.chunks is None:
            continue
        done = done_chunks(node) if node.planned.wanted is None else _asked_for(node)
        unfinished = {node.chunks.identity(chunk) for chunk in range(node.total) if chunk not in done}
        for name in _entry_names(state, position):
            for destination, (identity, _) in publisher.history.get(name, {}).items():
                is_due = identity not in unfinished if identity else not unfinished
                if is_due and destination not in wanted and publisher.is_as_published(destination):
                    _remove(os.path.join(state.plan.cwd, destination), state.plan.cwd)


def _remove(path: str, cwd: str) -> None:
    with suppress(OSError):
        os.unlink(path)
        # An item's folder goes with its last file.
        while (path := os.path.dirname(path)).startswith(f"{cwd}/"):
            os.rmdir(path)
