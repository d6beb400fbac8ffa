"""A run's state: its plan, with the ledger and the journals folded in.

The ledger holds decisions. Each entry is a new numbered file, made by an atomic link, so of two callers that
decide from the same state only one is heard. The journals hold what the runners saw.
"""

from __future__ import annotations

import os
from typing import Any

from ..collector import collector_paused
from ..errors import InputError
from ..names import suggest
from ..planning.plan import Plan
from ..planning.program import PYTHON, Chunks, NodeOrder, nodes_named
from ..ranges import parse_ranges
from . import files
from .header import DAMAGE, Header, damaged, read_header
from .jobs import Job
from .journal import Attempt, JournalReader, Record
from .layout import VOID, RunFolder, out_folder
from .node_state import NodeState, Origin, Verdict


class Conflict(Exception):
    """Someone else added to the ledger first. Read again, and decide again."""


def has_ended(folder: RunFolder) -> bool:
    """Without reading the plan. False may also mean that an entry came after the closing one."""
    entries = len(files.list_names(folder.ledger))
    return bool((files.read_json(folder.entry(entries)) or {}).get("closed"))


class RunState:
    def __init__(self, folder: RunFolder, header: Header, plan: Plan) -> None:
        self.folder, self.header, self.plan = folder, header, plan
        self.nodes = [NodeState(planned) for planned in plan.nodes]
        self.jobs: dict[int, Job] = {}
        self.journals: dict[str, JournalReader] = {}
        self.entries = 0
        self.paused = False
        self.cancelled = False
        self.closed: str | None = None
        """The final state."""
        self.final_exit_code: int | None = None
        self.driver: dict[str, Any] | None = None
        """The local engine's processes."""
        self.learned_cap: int | None = None
        self.unfinished_follow_ups = 0
        self.note: str | None = None
        self.spans: list[tuple[float, float] | None] = []
        """Once it has succeeded: each node's first start and last end, so that its status needs no journal."""
        self._unplaced: list[Record] = []
        """Of chunks that are unknown here. A fan-out can start between the reading of the ledger and the journals."""
        self.releases: list[float] = []
        """When it was resumed. For display only."""

    @classmethod
    @collector_paused()
    def load(cls, folder: RunFolder, *, journals: bool = True) -> RunState:
        header = read_header(folder)
        try:
            state = cls(folder, header, Plan.from_json(files.read_json(folder.plan)))
            for position, inherited in (files.read_json(folder.inherited) or {}).items():
                state._inherit(int(position), inherited)
        except DAMAGE as error:
            raise damaged(folder.plan) from error
        state.read_ledger()
        if journals:
            state.read_journals()
        return state

    def _inherit(self, position: int, inherited: dict[str, Any]) -> None:
        node = self.nodes[position]
        node.fresh_because = inherited.get("fresh_because")
        if "items" in inherited:
            self.expand(position, inherited["items"])
        for row in inherited["results"]:
            node.reused[row[0]] = Origin(*row[1:4])
            node.results[row[0]] = Attempt(*row[4:])

    def refresh(self) -> None:
        self.read_ledger()
        self.read_journals()

    def read_ledger(self) -> bool:
        """Whether there was a new entry."""
        before = self.entries
        try:
            while (entry := files.read_json(self.folder.entry(self.entries + 1))) is not None:
                self._apply(entry)
        except DAMAGE as error:
            raise damaged(self.folder.entry(self.entries + 1)) from error
        for job in self.jobs.values():
            if job.id is None:
                job.id = files.read_json(self.folder.job_binding(job.number))
        return self.entries > before

    @collector_paused()
    def read_journals(self) -> None:
        unplaced, self._unplaced = self._unplaced, []
        self._record(unplaced)
        # A requeued element's later journal sorts after its earlier one.
        for name in sorted(files.list_names(self.folder.journals), key=lambda name: (len(name), name)):
            if name not in self.journals:
                self.journals[name] = JournalReader(f"{self.folder.journals}/{name}")
            if (reader := self.journals[name]).end is None:
                self._record(reader.read())

    def _record(self, records: list[Record]) -> None:
        nodes = self.nodes
        for position, chunk, attempt in records:
            if 0 <= position < len(nodes) and 0 <= chunk < nodes[position].total:
                nodes[position].record(chunk, attempt)
            else:
                self._unplaced.append((position, chunk, attempt))

    def element_end(self, job: int, element: int) -> str | None:
        """How the element's latest journal ends."""
        end, claim = None, 0
        while reader := self.journals.get(os.path.basename(self.folder.element_journal(job, element, claim))):
            end, claim = reader.end, claim + 1
        return end

    def commit(self, **entry: Any) -> None:
        """Add a decision that was made from this very state. Raises Conflict."""
        text = files.encode(entry)
        if not files.create(self.folder.entry(self.entries + 1), text):
            raise Conflict
        self._apply(entry)

    def announce(self, **entry: Any) -> None:
        """Add a fact that holds whatever others have decided meanwhile."""
        while True:
            try:
                return self.commit(**entry)
            except Conflict:
                self.read_ledger()

    def _apply(self, entry: dict[str, Any]) -> None:
        for data in entry.get("jobs", ()):
            self.jobs[data["number"]] = Job(**data)
        for number in entry.get("void", ()):
            self.jobs[number].id = VOID
        for key in ("settled", "withdrawn"):
            for number, elements in entry.get(key, {}).items():
                getattr(self.jobs[int(number)], key).update(parse_ranges(elements))
        for number, held in entry.get("held", {}).items():
            self.jobs[int(number)].held = held
        for row in entry.get("verdicts", ()):
            self.nodes[row[0]].judge(Verdict(*row))
        if "resumed" in entry:
            self._resume(entry["resumed"])
        for position, outcome in entry.get("expanded", {}).items():
            self.expand(int(position), outcome)
        self.releases += [entry["released_at"]] if "released_at" in entry else []
        for key in _SETTINGS:
            if key in entry:
                setattr(self, key, entry[key])
        self.entries += 1

    def _resume(self, forgiven: list[list[int]]) -> None:
        for position, chunk, number in forgiven:
            self.nodes[position].forgiven[chunk] = number
        for node in self.nodes:
            if node.chunks is None:
                node.error = None
        self.paused = self.cancelled = False
        self.closed = self.note = self.final_exit_code = None
        self.unfinished_follow_ups = 0

    def expand(self, position: int, outcome: list[str] | str) -> None:
        """Give a fan-out its items, or the reason why it has none, and pass them on along `needs_each`."""
        if isinstance(outcome, str):
            self.nodes[position].error = outcome
            return
        self.nodes[position].chunks = Chunks.of_items(outcome)
        for node in self.nodes[position:]:
            partners = [self.nodes[other] for other in node.planned.needs_each]
            if node.chunks is None and not node.planned.has_own_chunks:
                node.chunks = partners[0].chunks
            for partner in partners:
                if node.chunks and partner.chunks and node.total != partner.total:
                    node.error = f"it has {node.total} chunks, but {partner.planned.name!r} has {partner.total}"

    def locate(self, node: str, chunk: int | None) -> int:
        """The position of a node that the user has named."""
        positions = self.plan.positions
        if node not in positions:
            raise InputError(f"run {self.header.id} has no node {node!r}", suggest(node, positions))
        total = self.nodes[positions[node]].total
        if chunk is not None and not 0 <= chunk < total:
            raise InputError(f"{node!r} has no chunk {chunk}", f"It has {total}, numbered from 0.")
        return positions[node]

    def whole_needs(self, position: int) -> list[int]:
        """A node without chunks has none to pair, so it passes on the ordering of all its prerequisites."""
        node = self.nodes[position]
        return [*node.planned.needs, *(() if node.total else node.planned.needs_each)]

    def out(self, position: int) -> str:
        planned = self.plan.nodes[position]
        return out_folder(self.folder.work, planned.name, planned.key)

    def paths(self, positions: list[int]) -> dict[str, str]:
        return {f"nodes.{self.plan.nodes[position].name}.out": self.out(position) for position in positions}

    def node_order(self, position: int) -> NodeOrder:
        node = self.nodes[position]
        paths = self.paths([self.plan.positions[name] for name in nodes_named(node.planned.program.uses)])
        paths.update({"out": self.out(position), PYTHON: self.plan.python})
        return NodeOrder(position, node.planned.name, node.planned.program, node.chunks or Chunks(0), paths)

    def log_path(self, position: int, chunk: int, attempt: int) -> str:
        node = self.nodes[position]
        if origin := node.reused.get(chunk):
            folder = RunFolder.numbered(self.folder.work, origin.run)
            return folder.log(origin.node, node.planned.name, origin.chunk, attempt)
        return self.folder.log(position, node.planned.name, chunk, attempt)

    def open_elements(self, job: Job) -> list[int]:
        """Elements that still hold a chunk with no result."""
        if job.kind != "work" or job.is_void:
            return []
        results = self.nodes[job.node].results
        return [
            index
            for index, chunks in enumerate(job.elements)
            if index not in job.settled and not all(chunk in results for chunk in chunks)
        ]


_SETTINGS = (
    "paused",
    "cancelled",
    "closed",
    "final_exit_code",
    "spans",
    "driver",
    "learned_cap",
    "unfinished_follow_ups",
    "note",
)
