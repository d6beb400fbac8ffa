"""The records of a run's results, gathered from the places that hold them.

A task's record is in its runner's journal. The shared record of a node with several chunks is a file of its own.
`records.json` has the records of reused results, and those that a later submission has brought up to date.
If reuse was decided during the run, the ledger has them until then.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..collector import collector_paused
from ..errors import report_damage
from ..planning.program import Template
from . import files
from .journal import JournalReader
from .layout import RunFolder
from .node_state import NodeState
from .records import ANY_SIZE, FileRecord, TaskFiles


class NodeRecords:
    def __init__(self, outputs: Sequence[Template]) -> None:
        self.tasks: dict[int, TaskFiles] = {}
        """By chunk. A result of format 1 has none until a submission has checked it."""
        self.shared: TaskFiles | None = None
        self.outputs = outputs
        """The `outputs` that the records cover."""
        self.written: dict[int, dict[str, bool]] = {}
        """By chunk: the outputs that any of its attempts wrote."""
        self.lost_folder = False

    def add(self, chunk: int, record: TaskFiles) -> None:
        if record.attempt and (chunk not in self.tasks or self.tasks[chunk].attempt < record.attempt):
            self.tasks[chunk] = record
        for path, is_new in record.written.items() if record.written else ():
            written = self.written.setdefault(chunk, {})
            if is_new is None:
                written.pop(path, None)
            else:
                written[path] = is_new or written.get(path, False)
        self.lost_folder |= record.flaw == "folder_removed"


def attempts_so_far(node: NodeState) -> int:
    """A number that grows with each attempt that this run makes at the node. It dates a partial shared record."""
    return 1 + 2 * (len(node.results) - len(node.reused)) + sum(map(len, node.running_or_failed.values()))


class RunRecords:
    @collector_paused()
    def __init__(
        self,
        folder: RunFolder,
        nodes: Sequence[NodeState],
        journals: Mapping[str, JournalReader],
        decided: Mapping[int, Any],
    ) -> None:
        self._decided, self._adopted = decided, set[int]()
        self._folder, self._nodes, self._journals = folder, nodes, journals
        self._of_nodes = [NodeRecords(node.planned.program.outputs) for node in nodes]
        self._saved: set[int] = set()
        self.hashed_inputs: list[FileRecord] = []
        with report_damage(folder.records):
            for position, entry in (files.read_json(folder.records) or {}).items():
                self._load(int(position), entry)
                self._saved.add(int(position))
        self.refresh()

    def _load(self, position: int, entry: Mapping[str, Any]) -> None:
        records = self._of_nodes[position]
        records.tasks.update({row[0]: TaskFiles(*row[1:]) for row in entry["tasks"]})
        records.shared, records.outputs = entry["shared"] and TaskFiles(*entry["shared"]), entry["outputs"]

    def entry(self, position: int) -> dict[str, Any]:
        """One node's records, as they are stored."""
        records = self._of_nodes[position]
        tasks = [[chunk, *record.row()] for chunk, record in records.tasks.items()]
        return {"tasks": tasks, "shared": records.shared and records.shared.row(), "outputs": records.outputs}

    def __getitem__(self, position: int) -> NodeRecords:
        return self._of_nodes[position]

    @collector_paused()
    def refresh(self) -> None:
        """Take in the records among the journals' lines that have been read."""
        for position in self._decided.keys() - self._adopted - self._saved:
            self._adopted.add(position)
            self._load(position, self._decided[position])
        for reader in self._journals.values():
            with report_damage(reader.path):
                for position, chunk, record in reader.take_files():
                    if 0 <= position < len(self._of_nodes):
                        self._of_nodes[position].add(chunk, record)
                        self.hashed_inputs += record.inputs

    def current_shared(self, position: int) -> TaskFiles | None:
        """The node's shared record, if one has been made since its last attempt."""
        node, records = self._nodes[position], self._of_nodes[position]
        dates = (0, attempts_so_far(node))
        if records.shared is None or records.shared.attempt not in dates:
            for row in self._stored_shared(position):
                if row and (records.shared is None or row[0] in dates):
                    records.shared = TaskFiles(*row)
                    break
        return records.shared if records.shared and records.shared.attempt in dates else None

    def _stored_shared(self, position: int) -> Iterable[Sequence[Any] | None]:
        node, only = self._nodes[position], self._of_nodes[position].tasks.get(0)
        if node.total == 1 and only and 0 not in node.reused:
            yield only.shared
        for is_complete in (True, False):
            with report_damage(path := self._folder.shared_record(position, is_complete=is_complete)):
                yield files.read_json(path)

    def last_shared(self, position: int) -> TaskFiles | None:
        """The node's shared record. If tasks have run since it was made, it only says which files must exist."""
        if (current := self.current_shared(position)) or not (old := self._of_nodes[position].shared):
            return current
        own, outputs = ([[file[0], ANY_SIZE, 0, ""] for file in group] for group in (old.own, old.outputs))
        return TaskFiles(old.attempt, own, outputs)

    def save(self, positions: Iterable[int]) -> None:
        """Write these nodes' records to `records.json`. The caller holds the work folder's lease."""
        self._saved.update(positions)
        if data := {position: self.entry(position) for position in sorted(self._saved)}:
            files.replace(self._folder.records, files.encode(data))
