"""Reading the columns of a delimited text file, with one spelling for each value."""

from __future__ import annotations

import dataclasses
import re
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped]
from pyarrow import compute, csv

from submitter.stage import InputError

from ..arrays import Array, Int32s, Int64s
from ..task_helpers import log
from .layout import SPACE, Layout, Schema, find_layout, refuse_long_line, split_line
from .lines import Lines, read_lines

BLOCK_BYTES = 16 << 20

_FLOAT_SPELLING = re.compile(r"-?\d{1,20}\.0+|-?\d(\.\d{1,30})?[eE]\+[01]?\d")


@dataclass(frozen=True)
class Column:
    """A dictionary-encoded column. Row `r` holds `values[codes[r]]`, so a repeated value is examined only once."""

    path: Path
    line_numbers: Int64s
    values: list[str]
    """In order of first appearance. Cells that differ only in their spelling give equal values."""
    codes: Int32s

    def decode(self, numbers: Iterable[int]) -> Int32s:
        """Return a number for each row, given a number for each of `values`."""
        return np.fromiter(numbers, np.int32, len(self.values))[self.codes]

    def text(self, row: int) -> str:
        return self.values[int(self.codes[row])]

    def refuse(self, bad_rows: Array, cause: Callable[[str], str], remedy: str) -> None:
        """Raise an `InputError` for the first row that `bad_rows` marks, if there is one."""
        if bad_rows.any():
            row = int(bad_rows.argmax())
            place = f"line {self.line_numbers[row]}"
            raise InputError(cause(self.text(row)), remedy, file=self.path, place=place)


def read_columns(path: Path, schema: Schema) -> dict[str, Column]:
    """Read the columns of `schema` from a file, and log where they were found."""
    lines = read_lines(path)
    layout = find_layout(lines, schema, path)
    columns = parse_columns(lines, layout, path)
    roles = ", ".join(f"{name} in column {index + 1}" for name, index in layout.positions.items())
    log(f"{path.name}: {len(lines) - layout.skipped:,} rows from line {lines.numbers[layout.skipped]}; {roles}")
    return columns


def parse_columns(lines: Lines, layout: Layout, path: Path) -> dict[str, Column]:
    """Parse the columns that `layout` names."""
    body = lines[layout.skipped :]
    if not len(body):
        raise InputError("the file has a header and no data", "Export it again, with its rows.", file=path)
    table = _parse(_single_spaced(body) if layout.delimiter == SPACE else body, layout, path)
    columns = {}
    for name, index in layout.positions.items():
        encoded = table[str(index)].dictionary_encode().combine_chunks()
        table = table.drop_columns(str(index))
        pa.default_memory_pool().release_unused()  # or Arrow keeps the memory from Python and NumPy
        values = list(map(plain_cell, encoded.dictionary.to_numpy(zero_copy_only=False)))
        columns[name] = Column(path, body.numbers, values, encoded.indices.to_numpy())
    return columns


def _parse(lines: Lines, layout: Layout, path: Path) -> pa.Table:
    """Parse the rows with Arrow. Those with too few or too many cells are fitted here, and put back in order."""
    irregular: dict[int, str] = {}

    def keep_irregular(row: csv.InvalidRow) -> str:
        irregular[row.number - 1] = row.text
        return "skip"

    names = [str(index) for index in range(layout.width)]
    wanted = {str(index): pa.large_string() for index in layout.positions.values()}
    try:
        table = csv.read_csv(
            pa.BufferReader(lines.joined()),
            # Arrow reports the numbers of invalid rows only when it uses one thread.
            csv.ReadOptions(column_names=names, use_threads=False, block_size=BLOCK_BYTES),
            csv.ParseOptions(delimiter=layout.delimiter, invalid_row_handler=keep_irregular),
            csv.ConvertOptions(column_types=wanted, include_columns=list(wanted)),
        )
    except pa.ArrowInvalid as error:
        _refuse_open_quotes(lines, path)
        raise InputError(f"not a table ({error})", "Save it as CSV.", file=path) from error
    if len(table) + len(irregular) != len(lines):
        _refuse_open_quotes(lines, path)
        raise InputError("a quoted value spans several lines", "Keep each row on one line.", file=path)
    if not irregular:
        return table

    rows = [_fit_to_width(text, layout, path, lines.numbers[row]) for row, text in irregular.items()]
    fitted = pa.table({name: [row[int(name)] for row in rows] for name in wanted}, table.schema)
    is_fitted = np.zeros(len(lines), bool)
    is_fitted[list(irregular)] = True
    order = np.where(is_fitted, len(table) + is_fitted.cumsum(), (~is_fitted).cumsum()) - 1
    return pa.concat_tables([table, fitted]).take(order)


def _fit_to_width(line: str, layout: Layout, path: Path, number: int) -> list[str]:
    """Split a line and pad it to the table's width. Extra cells are refused unless they are empty."""
    refuse_long_line(line, path, number)
    cells = split_line(line, layout.delimiter)
    if len(cells) == 1 and layout.delimiter == "\t":  # typed by hand, with tabs here and spaces there
        cells = split_line(line, SPACE)
    if any(cells[layout.width :]):
        cause = f"{len(cells)} values in a table of {layout.width} columns"
        remedy = f"Remove the extra values, or quote a value that contains {layout.delimiter!r}."
        raise InputError(cause, remedy, file=path, place=f"line {number}")
    return cells + [""] * (layout.width - len(cells))


def _refuse_open_quotes(lines: Lines, path: Path) -> None:
    unbalanced = np.flatnonzero(compute.count_substring(lines.text, '"').to_numpy() % 2)
    if len(unbalanced):
        remedy = "Close the quote, and keep each row on one line."
        place = f"line {lines.numbers[unbalanced[0]]}"
        raise InputError("a quote is not closed", remedy, file=path, place=place)


def _single_spaced(lines: Lines) -> Lines:
    """Trim each line, and replace each run of white space by one space."""
    words = compute.ascii_split_whitespace(compute.ascii_trim_whitespace(lines.text.view(pa.large_string())))
    space, line_end, nothing = (pa.scalar(text, pa.large_string()) for text in (SPACE, "\n", ""))
    text = compute.binary_join_element_wise(compute.binary_join(words, space), line_end, nothing)
    return dataclasses.replace(lines, text=text.view(pa.large_binary()))


def plain_cell(text: str) -> str:
    """Normalise a cell, so that a value has one spelling whichever program saved it."""
    if text.isascii() and text.isalnum():
        return text
    text = text.strip()
    if len(text) > 1 and text[0] == text[-1] == '"':  # Arrow keeps the quotes after a space, as in `a, "b"`
        text = text[1:-1]
    # macOS stores an accent apart from its letter, and web pages have no-break spaces.
    return _as_whole_number(unicodedata.normalize("NFC", text).replace("\xa0", " "))


def _as_whole_number(text: str) -> str:
    """Undo a float's spelling: pandas saves 3 as 3.0 if its column has a gap, and R 100000 as 1e+05."""
    if _FLOAT_SPELLING.fullmatch(text) and (number := Decimal(text)) == int(number):
        return str(int(number))
    return text
