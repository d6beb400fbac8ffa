"""Numbering the nodes, which matches the user's ids to the rows of the feature matrix."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from submitter.stage import InputError

from ..arrays import Array, Int32s
from ..task_helpers import log
from .header import SPACE, Layout, Schema, find_delimiter, split_line
from .ids import EMPTY, Ids, id_type
from .matrices import open_data
from .table_file import TableFile, some_of
from .tables import ArrayTable

NODE_HEADINGS = ("node", "nodeid", "id", "vertex", "name")
NODE_LIST = Schema({"node": NODE_HEADINGS})
LIST_THE_NODES = "list every node id in nodes.csv, one a line, in the order of the feature rows"
NAME_THE_COLUMNS = "If this row is a header, name it in `edges.src` and `.dst`, or `labels.node` and `.label`. "
MAX_TITLE_LINES = 10
MIN_ROWS_TO_DOUBT = 4


class NodeIndex:
    """Maps the codes of ids to node numbers. `rule` says how they were matched, for the log and for messages."""

    def __init__(self, ids: Ids, codes: Int32s, rule: str, remedy: str) -> None:
        self.codes, self.count = codes, len(codes)
        self._ids, self._rule, self._remedy = ids, rule, remedy
        self._numbers = np.zeros(ids.code_count, np.int32)  # from 1, so that pages without a node stay untouched
        self.assign(codes, np.arange(len(codes)))
        self._is_identity = ids.code_count == len(codes) + 1 and np.array_equal(codes, np.arange(len(codes)))
        log(f"nodes: {rule}")

    def assign(self, codes: Int32s, nodes: Array) -> None:
        self._numbers[codes] = nodes + 1

    def nodes(self, codes: Int32s, table: TableFile, first_row: int = 0) -> Int32s:
        """Return the node for each code, and refuse an unknown id. The last axis of `codes` runs along the rows."""
        nodes = codes if self._is_identity else self._numbers.take(codes) - 1
        if nodes.min() < 0:
            row, column = np.argwhere(np.atleast_2d(nodes).T < 0)[0]
            node = self._ids.text(np.atleast_2d(codes)[column, row])
            cause = f"node {node!r} has no feature row ({self._rule})" if node else "a node id is missing"
            may_be_header = node and first_row + row == 0 and not table.header and not isinstance(table, ArrayTable)
            remedy = NAME_THE_COLUMNS + self._remedy if may_be_header else self._remedy
            raise table.error(cause, remedy, first_row + row)
        return nodes


def read_node_list(path: Path, array: str | None, ids: Ids, count: int | None) -> Int32s:
    """Take the ids from the column that a header names, or else from the first column."""
    table = open_data(path, array, "nodes", _find_list_layout)
    if not isinstance(table, TableFile):
        table = ArrayTable(path, table.T)
    position = NODE_LIST.match(table.header or []).get("node", 0)
    cells = table.read({position: id_type(table, position)})[position]
    start = int(not table.header and len(cells) - 1 == count)  # one spare line can only be a header
    if count not in (None, len(cells) - start):
        cause = f"{'a header and ' if table.header else ''}{len(cells):,} lines for {count:,} feature rows"
        raise InputError(cause, f"To match them, {LIST_THE_NODES}.", file=path)
    codes = ids.encode(cells[start:])
    refuse_repeats(ids, codes, path, lambda row: table.place(start + row))
    return codes


def _find_list_layout(sample: list[str]) -> Layout:
    """The delimiter must occur in every row, since a single column of ids may contain signs too."""
    delimiter = find_delimiter(sample, NODE_LIST.is_header) or SPACE
    if delimiter == SPACE or not all(delimiter in line for line in sample[len(sample) // 2 :]):
        delimiter = ","
    rows = [split_line(line, delimiter) for line in sample]
    width = max(map(len, rows), default=1)
    for index, row in enumerate(rows[: min(MAX_TITLE_LINES, len(rows) - 1)]):
        if NODE_LIST.is_header(row):
            return Layout(delimiter, index + 1, width, row + [""] * (width - len(row)))
    return Layout(delimiter, 0, width)


def refuse_repeats(ids: Ids, codes: Int32s, path: Path, place: Callable[[int], str]) -> None:
    """Check a list in which each node must stand once."""
    if EMPTY in codes:
        row = int(np.argmax(codes == EMPTY))
        raise InputError("a node id is missing", "Give every row one.", file=path, place=place(row))
    _, first, inverse = np.unique(codes, return_index=True, return_inverse=True)
    if len(first) < len(codes):
        row = int(np.argmax(first[inverse] != np.arange(len(codes))))
        cause = f"node {ids.text(codes[row])!r} is also on {place(first[inverse[row]])}"
        raise InputError(cause, "List each node once.", file=path, place=place(row))


def refuse_doubtful_header(
    table: TableFile, first_ids: Int32s, blocks: Callable[[], Iterable[Int32s]], settings: str
) -> None:
    """Refuse a first row of words whose ids occur nowhere else in `blocks`."""
    first = [cells[0] for cells in table.sample]
    is_words = all(cells[0] not in cells[1:] and not re.search(r"\d", cells[0]) for cells in table.sample)
    if table.header or not is_words or len(table.sample[0]) < MIN_ROWS_TO_DOUBT:
        return
    if sum(np.count_nonzero(np.isin(codes, first_ids)) for codes in blocks()) == len(first_ids):
        remedy = f"Name the columns in {settings}: by these headings, or by number if there is no header."
        raise table.error(f"{some_of(first)} could be a header or a row", remedy)


def index_of_all(ids: Ids, blocks: Iterable[Int32s]) -> NodeIndex:
    """Make a node of every id that occurs."""
    is_seen = np.zeros(ids.code_count, bool)
    for codes in blocks:
        is_seen[codes] = True
    is_seen[EMPTY] = False
    seen = np.flatnonzero(is_seen).astype(np.int32)
    seen[seen > ids.highest] -= ids.code_count
    words = np.setdiff1d(seen[seen < 0], ids.spelled_numbers()[0])
    if 0 < len(words) < len(seen):
        log(f"warning: {len(words):,} ids, such as {ids.text(words[-1])!r}, are not whole numbers as the others are")
    return NodeIndex(ids, ids.in_order(seen), "every id that the files have, sorted", "Give every row its ids.")


def index_of_rows(ids: Ids, count: int, labelled: Int32s | None, labels_name: str) -> NodeIndex:
    """Match ids to rows that have none.

    If all ids can be row numbers, they are. Otherwise the rows follow the order of the labels file.
    """
    spelled, values = ids.spelled_numbers()
    lowest, highest = int(values.min(initial=ids.lowest)), int(values.max(initial=max(ids.highest, 0)))
    first = int(lowest >= 1 and highest == count)
    spelled, values = spelled[values < count + first], values[values < count + first].astype(np.int64)
    if labelled is not None:
        listed = labelled[labelled != EMPTY]
        if listed.max(initial=0) >= count + first or not np.isin(listed[listed < 0], spelled).all():
            listed = listed[np.sort(np.unique(listed, return_index=True)[1])]
            if len(listed) == count:
                remedy = f"Correct the id, or give the node a feature row and a line in {labels_name}."
                return NodeIndex(ids, listed, f"in the order of {labels_name}", remedy)
    rule = f"the {count:,} rows are taken as nodes {first} to {count - 1 + first}"
    codes = ids.count_from(first, count)
    index = NodeIndex(ids, codes, rule, f"Correct the id. If ids are not row numbers, {LIST_THE_NODES}.")
    # `007` is row 7 too, and is the spelling that the predictions show.
    index.assign(spelled, values - first)
    order = ids.decode(spelled).to_numpy(zero_copy_only=False).argsort()
    index.codes[values[order] - first] = spelled[order]
    return index
