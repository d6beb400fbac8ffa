"""Lays a run out as grids, with a row for each item and a column for each node.

Nodes that share items, or wait for each other item by item, share a grid. Items whose keys start with the same field,
such as the frames of a shot, form a group under a row of that name, which sums them up.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ..collector import collector_paused
from ..errors import InputError
from ..planning.chunks import Chunks, field_text
from ..planning.selection import select
from ..ranges import format_ranges
from ..store.readiness import TaskState
from ..store.run_state import RunState
from ..store.status import NodeStatus, Status

MAX_CELLS_PER_ROW = 20
"""A grid with more columns has fewer rows on a page."""


@dataclass(slots=True, eq=False)
class Row:
    item: str
    group: Row | None = None
    chunks: dict[str, int] = field(default_factory=dict)
    """By node: the chunk that has this very item."""
    members: list[Row] = field(default_factory=list)

    @property
    def label(self) -> str:
        return self.item[len(self.group.item) + 1 :] if self.group else self.item


class Sheet:
    """The rows of one grid, which do not change with the tasks' states."""

    def __init__(self, columns: dict[str, Chunks | None]) -> None:
        self.columns = columns
        by_item: dict[tuple[str, int], Row] = {}
        for name, chunks in columns.items():
            repeats = (chunks and chunks.repeats) or {}
            for chunk, item in enumerate((chunks and chunks.items) or ()):
                key = (item, repeats.get(str(chunk), 1) if repeats else 1)
                (by_item.get(key) or by_item.setdefault(key, Row(item))).chunks[name] = chunk
        self.top_rows = self._grouped(by_item)
        self.rows = [row for top in self.top_rows for row in (top, *top.members)]
        self._last_search: tuple[str, list[Row]] = ("", self.rows)

    def _grouped(self, by_item: dict[tuple[str, int], Row]) -> list[Row]:
        groups: dict[str, Row | None] = {}
        top: dict[Row, None] = {}
        for row in by_item.values():
            head, slash, _ = row.item.partition("/")
            if slash and head not in groups:
                # The slash of a path divides no fields.
                groups[head] = by_item.get((head, 1)) or (Row(head) if head in self.fields_of(row).values() else None)
            if slash and (group := groups[head]):
                row.group = group
                group.members.append(row)
            top[row.group or row] = None
        for group in filter(None, groups.values()):
            # `A/1/x` follows `A/1`, though all of the first node's items were seen before any of the second's.
            rank: dict[str, int] = {}
            group.members.sort(key=lambda row: rank.setdefault(row.label.partition("/")[0], len(rank)))
        return list(top)

    def fields_of(self, row: Row) -> dict[str, str]:
        own = ((self.columns[name], chunk) for name, chunk in row.chunks.items())
        return {name: field_text(value) for one, chunk in own if one for name, value in one.fields_of(chunk).items()}

    def search(self, text: str) -> list[Row]:
        """Find the rows that `NODE@text` names or, if it names none, those with each word in their item or fields."""
        if text != self._last_search[0]:
            named: dict[str, set[int]] = {}
            for name, chunks in self.columns.items() if text else ():
                with suppress(InputError):
                    named[name] = set(select(name, chunks, text))
            if named:
                rows = [row for row in self.rows if any(c in named.get(name, ()) for name, c in row.chunks.items())]
            else:
                words = text.casefold().split()
                texts = ((row, " ".join([row.item, *self.fields_of(row).values()]).casefold()) for row in self.rows)
                rows = [row for row, own in texts if all(word in own for word in words)] if words else self.rows
            self._last_search = (text, rows)
        return self._last_search[1]


@collector_paused()
def _make_sheets(status: Status) -> list[Sheet]:
    # The run's state can have moved on since the status was taken, and know more chunks.
    pairs = zip(status.nodes.values(), status.run_state.nodes, strict=True)
    chunks = [None if shown.total is None else node.chunks for shown, node in pairs]
    families: list[tuple[set[int], set[str]]] = []  # the nodes of each, and the first parts of their items
    for position, (planned, own) in enumerate(zip(status.plan.nodes, chunks, strict=True)):
        heads = {item.partition("/")[0] for item in (own and own.items) or ()}
        linked = planned.needs_each if heads or own is None else ()
        related = [one for one in families if not (one[0].isdisjoint(linked) and one[1].isdisjoint(heads))]
        if heads or related:
            families = [one for one in families if all(one is not other for other in related)]
            families.append(({position}.union(*(one[0] for one in related)), heads.union(*(one[1] for one in related))))
    columns = sorted(sorted(positions) for positions, _ in families)
    return [Sheet({status.plan.nodes[position].name: chunks[position] for position in one}) for one in columns]


_sheets: WeakKeyDictionary[RunState, tuple[list[bool], list[Sheet]]] = WeakKeyDictionary()


def sheets_of(status: Status) -> list[Sheet]:
    """A run's sheets. They are made again only when a fan-out has got its items."""
    state = status.run_state
    known = [node.total is not None for node in status.nodes.values()]
    if state not in _sheets or _sheets[state][0] != known:
        _sheets[state] = known, _make_sheets(status)
    return _sheets[state][1]


class Cell(NamedTuple):
    """A node's task for a row's item or, if `is_sum`, its tasks for the members of a group. It may have none."""

    node: NodeStatus
    chunks: Sequence[int]
    is_sum: bool

    @property
    def counts(self) -> Counter[TaskState]:
        return Counter(map(self.node.states.__getitem__, self.chunks))

    @property
    def unfinished(self) -> str:
        """The chunks that the controls can act on, as ranges."""
        return format_ranges(c for c in self.chunks if self.node.states[c] not in ("succeeded", "skipped"))

    @property
    def pictured(self) -> int | None:
        """The chunk whose image stands for the cell."""
        return next((chunk for chunk in self.chunks if self.node.states[chunk] == "succeeded"), None)


class Grid:
    """One page of a sheet, with the states of a moment.

    Groups are folded if `folded` says so, and by default if the rows would not fit on one page. A filter unfolds them.
    """

    def __init__(
        self,
        status: Status,
        sheet: Sheet,
        page_rows: int,
        *,
        text: str = "",
        state: str = "",
        folded: bool | None = None,
        page: int = 1,
    ) -> None:
        self.sheet, self.text, self.state = sheet, text, state
        self.nodes = [status.nodes[name] for name in sheet.columns]
        self._states = {node.name: node.states for node in self.nodes}
        page_rows = min(page_rows, max(10, page_rows * MAX_CELLS_PER_ROW // len(self.nodes)))
        self._matching = found = sheet.search(text)
        self.counts: Counter[TaskState] = (
            Counter(own for row in found for _, _, own in self._tasks(row))
            if text
            else sum((node.counts for node in self.nodes), Counter())
        )
        """Of the tasks that match the text."""
        if state:
            self._matching = found = [row for row in found if any(own == state for _, _, own in self._tasks(row))]
        self.can_fold = not (text or state) and len(sheet.top_rows) < len(sheet.rows)
        is_too_long = len(found) > page_rows and 1 < len(sheet.top_rows) <= len(found) / 2
        self.is_folded = self.can_fold and (is_too_long if folded is None else folded)
        found = sheet.top_rows if self.is_folded else found
        self.total, self.pages = len(found), max(1, -(-len(found) // page_rows))
        self.page = min(max(1, page), self.pages)
        self.rows = found[(self.page - 1) * page_rows : self.page * page_rows]

    def _tasks(self, row: Row) -> Iterator[tuple[str, int, TaskState]]:
        return ((name, chunk, self._states[name][chunk]) for name, chunk in row.chunks.items())

    def lines(self) -> Iterator[tuple[Row, bool, list[Cell]]]:
        """Yield each row of the page, whether its group's row stands above it, and its cells."""
        shown = set(self.rows)
        for row in self.rows:
            yield row, row.group in shown, [self._cell(row, node) for node in self.nodes]

    @staticmethod
    def _cell(row: Row, node: NodeStatus) -> Cell:
        if node.name in row.chunks:
            return Cell(node, [row.chunks[node.name]], False)
        return Cell(node, [member.chunks[node.name] for member in row.members if node.name in member.chunks], True)

    @property
    def filtered_tasks(self) -> dict[str, str]:
        """By node: the chunks that the filter by state has found, on all pages, as ranges."""
        found: dict[str, list[int]] = {}
        for name, chunk, own in (task for row in self._matching for task in self._tasks(row)):
            if own == self.state:
                found.setdefault(name, []).append(chunk)
        return {name: format_ranges(chunks) for name, chunks in found.items()}


def report_grid(status: Status, sheet: Sheet, max_rows: int) -> Grid:
    """Make the one page of a report. If not all rows fit, those with failures and those of groups are kept first."""
    grid = Grid(status, sheet, max_rows, folded=False)
    if grid.pages > 1:
        failed = Grid(status, sheet, max_rows, state="failed").rows
        groups = (row for row in sheet.top_rows if row.members)
        kept = set(list(dict.fromkeys([*failed, *groups, *grid.rows]))[: len(grid.rows)])
        grid.rows = [row for row in sheet.rows if row in kept]
    return grid
