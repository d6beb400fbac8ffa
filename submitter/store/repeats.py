"""A short cut for a submission that has nothing to do, which costs little more than one `stat` for each file.

A run that succeeds lists the sizes and times of all its results. If a later submission has the same work and finds all
of those, it only notes which run it repeats. In any other case, `reuse` decides chunk by chunk.
"""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from ..planning.chunks import Chunks, field_key
from ..planning.plan import Plan, digest
from . import files
from .lookup import newest_first
from .records import ANY_SIZE, FileRecord
from .run_state import RunState


def _signature(plan: Plan, work: str) -> str | None:
    """A digest of all that reuse depends on. None for a plan that has something to do or to read in every run."""
    nodes = plan.nodes
    if any(node.wanted is not None for node in nodes):
        return None
    if (
        plan.final_argv
        or plan.publishes
        or any(node.source or node.rule or node.temporary or not node.reuse for node in nodes)
    ):
        return None
    return digest(
        [
            work,
            plan.cwd,
            [
                (n.key, n.chunks and _without_pickles(n.chunks), n.input_stamps, n.program.outputs, n.program.uses)
                for n in nodes
            ],
        ]
    )


def _without_pickles(chunks: Chunks) -> Chunks:
    fields = {name: column and list(map(field_key, column)) for name, column in (chunks.fields or {}).items()}
    return chunks._replace(fields=fields, resources=None)


def write_listing(state: RunState) -> None:
    """List the results of a run that has succeeded, unless a later submission must look at them more closely."""
    folder, plan = state.folder, state.plan
    signature = _signature(plan, folder.work) if state.header.format > 1 else None
    if signature is None or os.path.exists(folder.added_inputs) or state.damage_notes():
        return
    if any(node.left_out for node in state.nodes):
        return
    # Its journals are listed too, so that damage to them is still reported.
    journals = {name: os.stat(f"{folder.journals}/{name}") for name in files.list_names(folder.journals)}
    groups = [_columns(folder.journals, [[name, s.st_size, s.st_mtime_ns] for name, s in journals.items()])]
    for position in range(len(state.nodes)):
        records = [*state.records[position].tasks.values(), state.records.current_shared(position)]
        known = [record for record in records if record]
        if state.nodes[position].total and len(known) < len(records):
            return
        if any(
            record.flaw or (record.holds_path and record.holds_path[0] not in (plan.cwd, folder.work))
            for record in known
        ):
            return
        groups.append(_columns(state.out(position), [file for record in known for file in record.own]))
        if outputs := [file for record in known for file in record.outputs]:
            groups.append(_columns(plan.cwd, outputs))
    files.replace(folder.listing, f"{signature}\n{files.encode(groups)}")


def _columns(base: str, records: Sequence[FileRecord]) -> list[Any]:
    """A folder, the paths that only have to exist, and the paths, sizes and times of the files."""
    sized = [record for record in records if record[1] != ANY_SIZE]
    return [base, [r[0] for r in records if r[1] == ANY_SIZE], *([r[column] for r in sized] for column in range(3))]


def find_repeated_run(plan: Plan, work: str) -> int | None:
    """Return the number of a run with this very work, whose results are all on disk as it left them."""
    keys, signature = {node.key for node in plan.nodes}, None
    for folder, header in newest_first(work):
        if not header.repeats and keys == header.keys.keys():
            if (signature := signature or _signature(plan, work)) is None:
                return None
            with suppress(OSError, ValueError, TypeError), open(folder.listing, "rb") as file:
                if file.readline().decode().strip() == signature:
                    return header.number if all(_is_unchanged(*group) for group in json.loads(file.read())) else None
        if any(header.keys.get(key) for key in keys):
            break
    return None


def _is_unchanged(base: str, existing: list[str], names: list[str], sizes: list[int], times: list[int]) -> bool:
    descriptor = os.open(base, os.O_PATH | os.O_DIRECTORY)
    try:
        for name in existing:
            os.stat(name, dir_fd=descriptor, follow_symlinks=False)
        found = zip(map(partial(os.stat, dir_fd=descriptor), names), sizes, times, strict=True)
        return all(status.st_mtime_ns == mtime_ns and status.st_size == size for status, size, mtime_ns in found)
    finally:
        os.close(descriptor)


def forget_later_listings(state: RunState) -> None:
    """A run that is resumed can add files to folders that later runs have listed."""
    for folder, header in newest_first(state.folder.work):
        if header.number <= state.header.number:
            break
        files.remove(folder.listing)
