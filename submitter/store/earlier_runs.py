"""Finds the earlier runs that hold a node's results, and lists those results with all that they depend on.

A result's id is the number of the run that makes it, with its chunk's identity (its number or its item). So the ids
of work that is still to do are known too, and all reuse is decided before a run starts.
"""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from ..errors import StorageError
from ..planning.chunks import field_key, field_text
from ..planning.plan import digest
from . import files
from .journal import Attempt
from .layout import RunFolder
from .lookup import Header, newest_first
from .node_state import NodeState, Origin
from .readiness import dependencies
from .records import TaskFiles
from .run_state import RunState

logger = logging.getLogger(__name__)

POSITION_PLACEHOLDERS = {"chunk.index", "chunk.start", "chunk.stop"}
MAX_RUNS_COMPARED = 20


class EarlierResult(NamedTuple):
    fingerprint: str
    origin: Origin
    attempt: Attempt
    record: TaskFiles | None = None
    id_run: int | None = None
    """The run in its id, if that is not the one that made its present files."""
    is_deleted: bool = False
    """Its temporary files were deleted, and a run set out to make them again."""

    @classmethod
    def from_json(cls, row: Sequence[Any]) -> EarlierResult:
        record = row[3] if len(row) > 3 else None
        return cls(row[0], Origin(*row[1]), Attempt(*row[2]), record and TaskFiles(*record), *row[4:])


class EarlierRuns:
    """A work folder's runs, newest first. Each is read at most once, and one that is damaged is passed over."""

    def __init__(self, work: str, before: float = math.inf) -> None:
        self._unread = (run for run in newest_first(work) if run[1].number < before)
        self._headers: list[tuple[RunFolder, Header]] = []
        self._states: dict[str, RunState | None] = {}
        self._with_results: set[str] = set()
        self.owners: dict[str, RunState] = {}
        """By key: the last run that changed its results."""
        self.holders: dict[str, list[RunFolder]] = {}
        """By key: the owner, and the later runs that only read its results."""
        self.undecided: dict[str, list[RunFolder]] = {}
        """By key: those of the holders in which the node is still deferred. If one goes on, it changes the results."""

    def __iter__(self) -> Iterator[tuple[RunFolder, Header]]:
        index = 0
        while index < len(self._headers) or self._read_next():
            yield self._headers[index]
            index += 1

    def _read_next(self) -> bool:
        self._headers += (following := list(islice(self._unread, 1)))
        return bool(following)

    def load(self, folder: RunFolder, *, results: bool = True) -> RunState | None:
        """Read a run, or return None if it is damaged or its submission was cut short."""
        try:
            if folder.path not in self._states:
                is_whole = not os.path.exists(folder.unprepared)
                self._states[folder.path] = RunState.load(folder, journals=False) if is_whole else None
            if (state := self._states[folder.path]) and results and folder.path not in self._with_results:
                self._with_results.add(folder.path)
                state.read_journals()
                state.records.refresh()
        except StorageError:
            logger.info("passing over the damaged run %s", folder.path)
            self._states[folder.path] = None
        return self._states[folder.path]

    def find_owners(self, keys: Iterable[str]) -> None:
        sought = set(keys) - self.holders.keys()
        for folder, header in self if sought else ():
            nodes: dict[str, NodeState] = {}
            for key in sought & header.keys.keys():
                if not header.keys[key]:
                    self.holders.setdefault(key, []).append(folder)
                elif state := self.load(folder):
                    self.holders.setdefault(key, []).append(folder)
                    nodes = nodes or {node.planned.key: node for node in state.nodes}
                    if nodes[key].deferred is not None:
                        self.undecided.setdefault(key, []).append(folder)
                    elif not nodes[key].is_only_reused:
                        self.owners[key] = state
                        sought.remove(key)
            if not sought:
                break

    def last_with_node(self, pipeline: str, name: str) -> RunState | None:
        """The pipeline's latest run that has a node of this name."""
        folders = islice((folder for folder, header in self if header.pipeline == pipeline), MAX_RUNS_COMPARED)
        states = (self.load(folder, results=False) for folder in folders)
        return next((state for state in states if state and name in state.plan.positions), None)


class ResultIds:
    """The ids of a run's results, finished or to come."""

    def __init__(self, state: RunState) -> None:
        self.state = state
        self.positions = {node.key: position for position, node in enumerate(state.plan.nodes)}
        self._of_nodes: dict[int, str] = {}

    def of_chunk(self, node: NodeState, chunk: int) -> str:
        run = node.remade.get(chunk) or (node.reused[chunk].run if chunk in node.reused else self.state.header.number)
        return f"{run}:{node.chunks.identity(chunk) if node.chunks else ''}"

    def _of_chunks(self, node: NodeState, chunks: Iterable[int]) -> list[str]:
        return [self.of_chunk(node, chunk) for chunk in chunks if chunk not in node.left_out]

    def of_node(self, position: int) -> str:
        # An empty node stands for its prerequisites. A long chain of them would overflow a recursion.
        todo = [position]
        while todo:
            node = self.state.nodes[todo[-1]]
            if todo[-1] in self._of_nodes:
                todo.pop()
            elif node.total:
                self._of_nodes[todo.pop()] = digest(self._of_chunks(node, range(node.total)))
            elif unknown := [other for other in dependencies(node).on_nodes if other not in self._of_nodes]:
                todo += unknown
            else:
                ids = sorted(self._of_nodes[other] for other in dependencies(node).on_nodes)
                self._of_nodes[todo.pop()] = digest(ids if node.chunks else [*ids, str(self.state.header.number)])
        return self._of_nodes[position]

    def of_needs(self, position: int) -> dict[str, str]:
        nodes = self.state.plan.nodes
        needs = (other for other in nodes[position].needs if other not in nodes[position].table_needs)
        return {nodes[other].key: self.of_node(other) for other in needs}

    def fingerprints(self, position: int) -> list[str]:
        """For each chunk, all that its result depends on besides the node's key and `needs`."""
        node = self.state.nodes[position]
        if (chunks := node.chunks) is None:
            return []
        uses, indices = set(node.planned.program.uses), range(chunks.total)
        columns: list[Any] = []
        if chunks.size is not None:
            columns.append(map(chunks.span, indices))
        if chunks.items is not None and uses & POSITION_PLACEHOLDERS:
            columns.append(indices)
        if "chunk.count" in uses:
            columns.append([chunks.total] * chunks.total)
        if node.input_stamps:
            columns.append([stamp or None for stamp in node.input_stamps])
        for name in sorted(chunks.fields or ()) if node.planned.program.call else node.planned.program.fields:
            value_of = field_key if node.planned.program.call else field_text
            columns.append([(name, value_of(value)) for value in chunks.column(name)])
        for dependency in sorted(dependencies(node).on_chunks, key=lambda d: self.state.plan.nodes[d.node].key):
            other = self.state.nodes[dependency.node]
            if other.chunks is None or node.error is not None:
                # What the chunks will be made from is not known, so they must match nothing.
                columns.append([os.urandom(8).hex()] * chunks.total)
            else:
                columns.append([" ".join(self._of_chunks(other, dependency.prerequisites(i))) for i in indices])
        if "" in node.input_stamps:
            # A chunk that has no inputs stays the same when another one gets some.
            rows = ([cell for cell in row if cell is not None] for row in zip(*columns, strict=True))
            return [files.encode(row) if row else "" for row in rows]
        return [files.encode(row) for row in zip(*columns, strict=True)] if columns else [""] * chunks.total

    def results(self, position: int) -> dict[str, EarlierResult]:
        """The node's results, including its spare ones, by chunk identity."""
        state, node = self.state, self.state.nodes[position]
        kept = {identity: EarlierResult.from_json(row) for identity, row in state.spare.get(position, {}).items()}
        if node.chunks is None:
            return kept
        fingerprints, records, identity = (
            self.fingerprints(position),
            state.records[position].tasks,
            node.chunks.identity,
        )
        number, reused, remade = state.header.number, node.reused, node.remade
        new = tuple.__new__  # Twice as fast as a named tuple's own constructor.
        for chunk, attempt in node.results.items():
            origin = reused.get(chunk) or new(Origin, (number, position, chunk))
            fields = (fingerprints[chunk], origin, attempt, records.get(chunk), remade.get(chunk), False)
            kept[identity(chunk)] = new(EarlierResult, fields)
        return kept
