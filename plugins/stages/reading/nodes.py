"""Matching the user's node ids to the rows of the feature matrix."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain, repeat
from pathlib import Path

from submitter.stage import InputError

from ..arrays import Int32s
from ..task_helpers import log
from .columns import Column, plain_cell
from .layout import SPACE, Schema, find_delimiter, refuse_long_line, sample_lines, split_line
from .lines import Lines, read_lines

UNKNOWN = -1
NODE_HEADINGS = ("nodeid", "id", "vertex", "name")
NODE_LIST = Schema({"node": NODE_HEADINGS})
LIST_THE_NODES = "list every node id in nodes.csv, one a line, in the order of the feature rows"


class NodeIndex:
    """Maps node ids to feature rows. `rule` says how they were matched, for the log and for error messages."""

    def __init__(self, ids: list[str], rule: str, remedy: str, spellings: dict[str, int] | None = None) -> None:
        self.ids = ids
        self._rule = rule
        self._remedy = remedy
        self._rows = spellings or {node: row for row, node in enumerate(ids)}
        log(f"feature rows: {rule}")

    def rows(self, column: Column) -> Int32s:
        """Return the feature row for each node id in a column, and refuse an unknown id."""
        rows = column.decode(map(self._rows.get, column.values, repeat(UNKNOWN)))
        column.refuse(rows == UNKNOWN, self._cause, self._remedy)
        return rows

    def _cause(self, node: str) -> str:
        return f"node {node!r} has no feature row ({self._rule})" if node else "a node id is missing"


def index_from_list(path: Path, row_count: int) -> NodeIndex:
    """Take the ids from `nodes.csv`: from the column that a header names, or else from the first column."""
    lines = read_lines(path)
    delimiter = _delimiter_of(lines)
    spare = len(lines) - row_count
    start, position = int(spare == 1), 0  # one spare line can only be a header
    for index, text in enumerate(sample_lines(lines[: max(1, spare)])):
        if named := NODE_LIST.match(split_line(text, delimiter)):
            start, position = index + 1, named["node"]
    if len(lines) - start != row_count:
        cause = f"{'a header and ' if start else ''}{len(lines) - start:,} lines for {row_count:,} feature rows"
        raise InputError(cause, f"To match them, {LIST_THE_NODES}.", file=path)
    seen: dict[str, int] = {}
    for text, number in zip(lines[start:].strings(), lines.numbers[start:].tolist(), strict=True):
        refuse_long_line(text, path, number)
        if not (node := plain_cell("".join(split_line(text, delimiter)[position : position + 1]))):
            raise InputError("a node id is missing", "Give every row one.", file=path, place=f"line {number}")
        if seen.setdefault(node, number) != number:
            cause = f"node {node!r} is also on line {seen[node]}"
            raise InputError(cause, "List each node once.", file=path, place=f"line {number}")
    return NodeIndex(list(seen), f"in the order of {path.name}", f"Correct the id, or add it to {path.name}.")


def _delimiter_of(lines: Lines) -> str:
    """Find the list's delimiter. It must occur in every row, since a single column of ids may contain signs too."""
    sample = sample_lines(lines)
    delimiter = find_delimiter(sample, NODE_LIST.is_header) or SPACE
    return delimiter if delimiter != SPACE and all(delimiter in line for line in sample[len(sample) // 2 :]) else ","


def infer_index(labelled: Column, endpoints: Sequence[Column], row_count: int) -> NodeIndex:
    """Match ids to rows without `nodes.csv`.

    If all ids can be row numbers, they are. Otherwise the rows follow the order of the labels file.
    """
    listed = list(dict.fromkeys(filter(None, labelled.values)))
    named = dict.fromkeys(chain(listed, *(column.values for column in endpoints)))
    numbers = {node: int(node) for node in named if node.isdecimal() and len(node) < 20}
    from_one = min(numbers.values(), default=0) >= 1 and max(numbers.values(), default=0) == row_count
    first = int(from_one)
    rows = {node: number - first for node, number in numbers.items() if number - first < row_count}

    if len(listed) == row_count and not all(node in rows for node in listed):
        name = labelled.path.name
        remedy = f"Correct the id, or give the node a feature row and a line in {name}."
        return NodeIndex(listed, f"in the order of {name}", remedy)
    ids = [str(row + first) for row in range(row_count)]
    for padded in sorted(node for node in rows if node.startswith("0")):
        ids[rows[padded]] = padded
    rule = f"the {row_count:,} rows are taken as nodes {first} to {row_count - 1 + first}"
    return NodeIndex(ids, rule, f"Correct the id. If ids are not row numbers, {LIST_THE_NODES}.", rows)
