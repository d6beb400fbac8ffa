"""Working out a table's delimiter, title, header and columns from its first lines."""

# Libraries do the parsing: pyarrow.csv for the rows, the csv module for single lines, and NumPy and SciPy for
# matrices. Finding the layout, here and in ctr/reader.py, is our own code because no library does it. pyarrow.csv and
# numpy.loadtxt must be told the delimiter and the rows to skip. csv.Sniffer fails on titles, aligned columns and
# trailing delimiters, and cannot use the headings that we expect. lines.py drops comments itself, because pyarrow.csv
# knows none, and error messages need each row's line number.

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from submitter.stage import InputError

from .lines import Lines

SAMPLE_LINES = 100
SPACE = " "
DELIMITERS = ("\t", ";", "|", ",", SPACE)
"""Those least likely to occur inside a value come first."""
NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?")


@dataclass(frozen=True)
class Schema:
    """A table's columns in their usual order, each with its other accepted headings. The first two are required."""

    headings: Mapping[str, tuple[str, ...]]

    @property
    def required(self) -> list[str]:
        return list(self.headings)[:2]

    @property
    def header_advice(self) -> str:
        return f"Start the file with a header that names the columns: {', '.join(self.headings)}."

    def is_header(self, cells: list[str]) -> bool:
        return self.match(cells).keys() >= set(self.required)

    def match(self, cells: list[str]) -> dict[str, int]:
        """Return the position of each column that these cells name."""
        plain = [plain_heading(cell) for cell in cells]
        positions = {}
        for name, headings in self.headings.items():
            if found := [plain.index(heading) for heading in (name, *headings) if heading in plain]:
                positions[name] = found[0]
        return positions


@dataclass(frozen=True)
class Layout:
    """Where the data is in a file. `positions` maps each wanted column's name to its index."""

    delimiter: str
    skipped: int
    """The number of title and header lines."""
    width: int
    positions: dict[str, int]


def plain_heading(cell: str) -> str:
    """Reduce a heading to its letters and digits, in lower case."""
    return re.sub(r"[\W_]+", "", cell.lower())


def sample_lines(lines: Lines) -> list[str]:
    return [line[: csv.field_size_limit()] for line in lines[:SAMPLE_LINES].strings()]


def refuse_long_line(line: str, path: Path, number: int) -> None:
    """Refuse a line that is too long for `split_line`."""
    if len(line) > csv.field_size_limit():
        cause = f"this line is over the limit of {csv.field_size_limit():,} characters"
        raise InputError(cause, "Keep each row on a line of its own.", file=path, place=f"line {number}")


def split_line(line: str, delimiter: str) -> list[str]:
    if delimiter == SPACE:
        line = SPACE.join(line.split())
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))] or [""]


def find_layout(lines: Lines, schema: Schema, path: Path) -> Layout:
    """Work out a table's layout from its first lines, or refuse the file if that is ambiguous."""
    sample = sample_lines(lines)
    if not sample:
        raise InputError("the file has no data", f"Give it rows of {', '.join(schema.headings)}.", file=path)
    delimiter = find_delimiter(sample, schema.is_header)
    if delimiter is None:
        remedy = f"Give it columns {', '.join(schema.headings)}, separated by commas, tabs or spaces."
        raise InputError("found only one column", remedy, file=path, place=f"line {lines.numbers[0]}")
    rows = [split_line(line, delimiter) for line in sample]
    width = usual_width(rows)
    start = _count_title_rows(rows, schema, width)
    first = rows[start]
    if not _looks_like_a_header(first, rows[start + 1 :], schema):
        width = max(width, min(len(schema.headings), max(map(len, rows[start:]))))
        return Layout(delimiter, start, width, dict(zip(schema.headings, range(width), strict=False)))
    positions = _assign_columns(first, schema)
    if positions is None:
        cause = f"cannot tell which of the columns {', '.join(first)} to read"
        raise InputError(cause, schema.header_advice, file=path, place=f"line {lines.numbers[start]}")
    return Layout(delimiter, start + 1, len(first), positions)


def find_delimiter(sample: list[str], is_header: Callable[[list[str]], bool]) -> str | None:
    """Find a delimiter that splits most rows.

    Several may do so, since values can hold another one, as in `a;b`. One that gives a known header is then preferred.
    """
    body = sample[len(sample) // 2 :]  # past any title
    usual = [mark for mark in DELIMITERS if 2 * sum(len(split_line(line, mark)) > 1 for line in body) > len(body)]
    for mark in usual:
        if mark != SPACE and any(len(row := split_line(line, mark)) > 1 and is_header(row) for line in sample):
            return mark
    if usual:
        return usual[0]
    return next((mark for mark in DELIMITERS if any(len(split_line(line, mark)) > 1 for line in sample)), None)


def usual_width(rows: list[list[str]]) -> int:
    """Return the most common number of cells in a row. In a tie the later rows win, since a title comes first."""
    return Counter(len(row) for row in reversed(rows) if len(row) > 1).most_common(1)[0][0]


def _count_title_rows(rows: list[list[str]], schema: Schema, width: int) -> int:
    """Count the rows above a known header. Without such a header, count the leading text that is not a full row."""
    for index, row in enumerate(rows):
        if schema.is_header(row) and len(row) <= width + 1:
            return index
        if len(row) > 1 and all(map(NUMBER.fullmatch, row[:2])):
            break
    for index, row in enumerate(rows):
        filled = [cell for cell in row if cell]
        if (len(filled) > 1 and len(row) <= width + 1) or not filled or NUMBER.fullmatch(filled[0]):
            return index
    return 0


def _looks_like_a_header(first: list[str], rest: list[list[str]], schema: Schema) -> bool:
    if len(schema.match(first)) > 1:
        return True
    if any(map(NUMBER.fullmatch, first)):
        return False
    # Words above a column of numbers are a header too.
    columns = zip(*(row for row in rest if len(row) == len(first)), strict=True)
    return any(all(map(NUMBER.fullmatch, column)) for column in columns)


def _assign_columns(header: list[str], schema: Schema) -> dict[str, int] | None:
    """Match the columns by name, and the rest by order. Return None if that is ambiguous."""
    positions = schema.match(header)
    missing = [name for name in schema.headings if name not in positions]
    spare = [index for index, cell in enumerate(header) if cell and index not in positions.values()]
    if missing and len(spare) > len(missing):
        return None
    if not header[0] and schema.required[0] in missing and len(spare) < len(missing):
        spare.insert(0, 0)  # a data frame's index has no heading
    positions.update(zip(missing, spare, strict=False))
    return positions if positions.keys() >= set(schema.required) else None
