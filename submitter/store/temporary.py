"""Says which of a temporary node's chunks are still needed, and deletes the files of the rest."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ..errors import StorageError
from . import files
from .ledger import has_ended
from .lookup import newest_first
from .publishing import unpublished_chunks
from .readiness import dependencies, done_chunks, is_done
from .records import Checker, TaskFiles
from .run_state import RunState

logger = logging.getLogger(__name__)


def still_needed(state: RunState, position: int, chunks: Iterable[int]) -> set[int]:
    """Those of a node's chunks that an unfinished task waits for, or whose files are still to be published."""
    chunks, needed = set(chunks), set[int]()
    edges = [(position, dependent) for dependent in state.plan.dependents[position]]
    for prerequisite, dependent in edges:
        node = state.nodes[dependent]
        if node.chunks and not node.total:
            # A node with no chunks passes its prerequisites on.
            edges += [edge for later in state.plan.dependents[dependent] if (edge := (dependent, later)) not in edges]
        elif not is_done(node):
            needs = dependencies(node)
            if prerequisite != position or position in needs.on_nodes:
                return chunks
            for link in (link for link in needs.on_chunks if link.node == position):
                needed.update(c for c in chunks if any(d not in done_chunks(node) for d in link.dependents(c)))
    return needed | unpublished_chunks(state, position, chunks - needed)


class TemporaryFiles:
    """Deletes temporary nodes' files as their dependents succeed."""

    def __init__(self, state: RunState) -> None:
        self._state = state
        self._deleted = {position: set[int]() for position, node in enumerate(state.plan.nodes) if node.deletes_files}

    def delete_unneeded(self) -> None:
        state = self._state
        for position, deleted in self._deleted.items():
            node = state.nodes[position]
            due = node.results.keys() - deleted
            if not due or not (due := due - still_needed(state, position, due)) or self._is_used_elsewhere(position):
                continue
            deleted |= due
            records = [state.records[position].tasks.get(chunk) for chunk in due]
            records += (
                [state.records.current_shared(position)] if len(deleted) + len(node.left_out) == node.total else []
            )
            logger.info("deleting the temporary files of %d chunks of %s", len(due), node.planned.name)
            linked = self._link_targets(position)
            for record in (record for record in records if record and not self._has_any(position, record, linked)):
                # A file that cannot be deleted only takes up room.
                with suppress(OSError):
                    self._delete(position, record)

    def _link_targets(self, position: int) -> set[str]:
        """What the links among the dependents' results lead to. It is part of those results."""
        state, targets = self._state, set[str]()
        for other in state.plan.dependents[position]:
            for record in filter(None, [*state.records[other].tasks.values(), state.records.current_shared(other)]):
                paths = [f"{state.out(other)}/{file[0]}" for file in record.own]
                paths += [os.path.join(state.plan.cwd, file[0]) for file in record.outputs]
                targets.update(os.path.realpath(path) for path in paths if os.path.islink(path))
        return targets

    def _has_any(self, position: int, record: TaskFiles, targets: set[str]) -> bool:
        """Whether one of the record's files is among the targets, or inside one."""
        groups = ((self._state.out(position), record.own), (self._state.plan.cwd, record.outputs)) if targets else ()
        paths = (Path(base, file[0]).resolve() for base, group in groups for file in group)
        return any(not targets.isdisjoint(map(str, (path, *path.parents))) for path in paths)

    def _delete(self, position: int, record: TaskFiles) -> None:
        state = self._state
        remove_own_files(state.out(position), record)
        # Elsewhere, only what a task has created and nobody has changed since.
        for file in record.outputs:
            if (record.written or {}).get(file[0]) and not Checker().first_change(state.plan.cwd, [file]):
                files.remove(os.path.join(state.plan.cwd, file[0]))

    def _is_used_elsewhere(self, position: int) -> bool:
        """Whether another run that has not ended has this node too. That run then deletes the files."""
        key, number = self._state.plan.nodes[position].key, self._state.header.number
        for folder, header in newest_first(self._state.folder.work):
            with suppress(StorageError):
                if header.number != number and key in header.keys and not has_ended(folder):
                    return True
        return False


def remove_own_files(out: str, record: TaskFiles) -> None:
    """Remove a record's files from a node's folder, with the folders that this leaves empty."""
    for name, *_ in record.own:
        try:
            files.remove_tree(path := f"{out}/{name}")
        except PermissionError:
            os.chmod(os.path.dirname(path), 0o700)
            files.remove_tree(path)
        remove_empty_parents(out, name)


def remove_empty_parents(out: str, name: str) -> None:
    """Remove the folders in `out` that held nothing but `name`, which is gone."""
    with suppress(OSError):
        while name := os.path.dirname(name):
            os.rmdir(f"{out}/{name}")
