"""Working out a text table's delimiter, title and header from its first lines."""

# No library does this. pyarrow.csv and numpy.loadtxt must be told the delimiter and the rows to skip. csv.Sniffer fails
# on titles, aligned columns and trailing delimiters, and cannot use the headings that we expect.

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

SAMPLE_ROWS = 100
SPACE = " "
DELIMITERS = ("\t", ";", "|", ",", SPACE)
"""Those least likely to occur inside a value come first."""
NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?")


@dataclass(frozen=True)
class Layout:
    """Where the data is in a text file."""

    delimiter: str
    skipped: int
    """The number of title and header lines."""
    width: int
    header: list[str] | None = None


@dataclass(frozen=True)
class Schema:
    """The roles of a table's columns in their usual order, each with its headings. The first two mark a header."""

    headings: Mapping[str, tuple[str, ...]]
    is_matrix: bool = False
    """Whether a first row of 0, 1, 2, ... is more likely a header than data."""

    def named(self, names: Mapping[str, str | None]) -> Schema:
        """Return the schema with the user's own headings. A column's number is not a heading."""
        own = {role: (plain_heading(name),) for role, name in names.items() if name and not name.isdecimal()}
        return Schema({**self.headings, **own}, self.is_matrix)

    def match(self, cells: Sequence[str]) -> dict[str, int]:
        """Return the position of each role that these cells name."""
        plain = [plain_heading(cell) for cell in cells]
        found = {role: [plain.index(name) for name in names if name in plain] for role, names in self.headings.items()}
        return {role: positions[0] for role, positions in found.items() if positions}

    def is_header(self, cells: list[str]) -> bool:
        return self.match(cells).keys() >= set(list(self.headings)[:2])

    def find_layout(self, sample: list[str]) -> Layout:
        delimiter = find_delimiter(sample, self.is_header) or ","
        rows = [split_line(line, delimiter) for line in sample] or [[""]]
        width = usual_width(rows)
        start = self._count_title_rows(rows, width)
        if self._looks_like_a_header(rows[start], rows[start + 1 :]):
            return Layout(delimiter, start + 1, len(rows[start]), rows[start])
        return Layout(delimiter, start, max(width, min(len(self.headings), max(map(len, rows[start:])))))

    def _count_title_rows(self, rows: list[list[str]], width: int) -> int:
        """Count the rows above a known header. Without one, count the leading text that is not a full row."""
        for index, row in enumerate(rows):
            if self.is_header(row) and len(row) <= width + 1 and (len(row) > 1 or width == 1):
                return index
            if len(row) > 1 and all(map(NUMBER.fullmatch, row[:2])):
                break
        for index, row in enumerate(rows):
            filled = [cell for cell in row if cell]
            if (len(filled) > (width > 1) and len(row) <= width + 1) or not filled or NUMBER.fullmatch(filled[0]):
                return index
        return 0

    def _looks_like_a_header(self, first: list[str], rest: list[list[str]]) -> bool:
        if len(found := self.match(first)) >= min(2, len(first), len(self.headings)):
            return True
        # pandas numbers the columns that have no names, and leaves its index without one.
        counted = [str(number) for number in range(len(first))]
        has_index = len(first) > 1 and first == ["", *counted[:-1]]
        if has_index or (len(first) > 2 and first == counted and self.is_matrix):
            return True
        if any(map(NUMBER.fullmatch, first)):
            return False
        if "node" in found:
            return True
        # Words above a column of numbers are a header too.
        if len(first) == 1:
            return 2 * sum(bool(NUMBER.fullmatch(row[0])) for row in rest) > len(rest)
        columns = zip(*(row for row in rest if len(row) == len(first)), strict=True)
        return any(all(map(NUMBER.fullmatch, column)) for column in columns)


def plain_heading(cell: str) -> str:
    """Reduce a heading to its letters and digits, in lower case."""
    return re.sub(r"[\W_]+", "", cell.lower())


def split_line(line: str, delimiter: str) -> list[str]:
    if delimiter == SPACE:
        line = SPACE.join(line.split())
    cells = line.split(delimiter)
    if '"' in line:
        with suppress(csv.Error):  # a cell is too long, so the delimiter is probably another one
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def find_delimiter(sample: list[str], is_header: Callable[[list[str]], bool]) -> str | None:
    """Find a delimiter that splits most rows.

    Several may do so, since values can hold another one, as in `a;b`. One that gives a known header is then preferred,
    and a comma in every line to the `|` of labels such as `a|b`.
    """
    body = sample[len(sample) // 2 :]  # past any title
    usual = [mark for mark in DELIMITERS if 2 * sum(len(split_line(line, mark)) > 1 for line in body) > len(body)]
    signs = [mark for mark in usual if mark != SPACE]
    for mark in signs:
        if any(len(row := split_line(line, mark)) > 1 and is_header(row) for line in sample):
            return mark
    if usual[:1] == ["|"] and not all("|" in line for line in sample) and all("," in line for line in sample):
        return ","
    if usual:
        return usual[0]
    return next((mark for mark in DELIMITERS if any(len(split_line(line, mark)) > 1 for line in sample)), None)


def usual_width(rows: list[list[str]]) -> int:
    """Return the most common number of cells in a row. In a tie the later rows win, since a title comes first."""
    widths = Counter(len(row) for row in reversed(rows) if len(row) > 1)
    return widths.most_common(1)[0][0] if widths else 1
