"""Which feature row belongs to which of the user's node ids."""

from __future__ import annotations

import re
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path

from submitter.stage import InputError

from ..arrays import Int32s
from ..log import log
from .columns import Column
from .layout import split_line
from .lines import read_lines

UNKNOWN = -1
FLOAT_SPELLING = re.compile(r"-?\d{1,20}\.0+|-?\d(\.\d+)?[eE]\+[01]?\d")
NODE_HEADINGS = ("nodeid", "id", "vertex", "name")
LIST_THE_NODES = "list every node id in nodes.csv, one a line, in the order of the feature rows"


def as_whole_number(text: str) -> str:
    """Undo a float's spelling: pandas saves 3 as 3.0 if its column has a gap, and R 100000 as 1e+05."""
    if ("." in text or "+" in text) and FLOAT_SPELLING.fullmatch(text):
        number = Decimal(text)
        if number == int(number):
            return str(int(number))
    return text


class NodeIndex:
    def __init__(self, ids: list[str], rule: str, remedy: str, spellings: dict[str, int] | None = None) -> None:
        self.ids = ids
        self._rule = rule
        self._remedy = remedy
        self._rows = spellings or {node: row for row, node in enumerate(ids)}
        log(f"feature rows: {rule}")

    def rows(self, column: Column) -> Int32s:
        rows = column.decode(self._rows.get(as_whole_number(node), UNKNOWN) for node in column.values)
        column.refuse(rows == UNKNOWN, self._cause, self._remedy)
        return rows

    def _cause(self, node: str) -> str:
        return f"node {node!r} has no feature row ({self._rule})" if node else "a node id is missing"


def index_from_list(path: Path, row_count: int) -> NodeIndex:
    """Ids from the first column of `nodes.csv`, whose one spare line can only be a header."""
    lines = read_lines(path)
    if len(lines) == row_count + 1:
        lines = lines[1:]
    if len(lines) != row_count:
        cause = f"{len(lines):,} lines for {row_count:,} feature rows"
        raise InputError(cause, f"To match them, {LIST_THE_NODES}.", file=path)
    texts = lines.strings()
    delimiter = next((mark for mark in "\t;|" if all(mark in text for text in texts)), ",")
    seen: dict[str, int] = {}
    for text, number in zip(texts, lines.numbers.tolist(), strict=True):
        node = as_whole_number(split_line(text, delimiter)[0])
        if not seen and node.lower() in ("node", *NODE_HEADINGS):
            cause = f"a header and {row_count - 1:,} nodes for {row_count:,} feature rows"
            raise InputError(cause, f"To match them, {LIST_THE_NODES}.", file=path, place=f"line {number}")
        if seen.setdefault(node, number) != number:
            cause = f"node {node!r} is also on line {seen[node]}"
            raise InputError(cause, "List each node once.", file=path, place=f"line {number}")
    return NodeIndex(list(seen), f"in the order of {path.name}", f"Correct the id, or add it to {path.name}.")


def infer_index(labelled: Column, endpoints: Sequence[Column], row_count: int) -> NodeIndex:
    """Ids are row numbers if they all can be. Otherwise the rows follow the labels file."""
    listed = list(dict.fromkeys(map(as_whole_number, filter(None, labelled.values))))
    linked = (as_whole_number(node) for column in endpoints for node in column.values)
    numbers = {node: int(node) for node in {*listed, *linked} if node.isdecimal() and len(node) < 20}
    from_one = min(numbers.values(), default=0) >= 1 and max(numbers.values(), default=0) == row_count
    first = int(from_one)
    rows = {node: number - first for node, number in numbers.items() if number - first < row_count}

    if len(listed) == row_count and not all(node in rows for node in listed):
        name = labelled.path.name
        remedy = f"Correct the id, or give the node a feature row and a line in {name}."
        return NodeIndex(listed, f"in the order of {name}", remedy)
    ids = [str(row + first) for row in range(row_count)]
    for node in sorted(rows):
        if node.startswith("0"):  # keep the user's padding
            ids[rows[node]] = node
    rule = f"the {row_count:,} rows are taken as nodes {first} to {row_count - 1 + first}"
    return NodeIndex(ids, rule, f"Correct the id. If ids are not row numbers, {LIST_THE_NODES}.", rows)
