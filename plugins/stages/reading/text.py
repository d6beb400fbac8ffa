"""Reading a delimited text file block by block, with Arrow."""

from __future__ import annotations

import gzip
import json
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from io import BufferedReader
from itertools import islice
from pathlib import Path
from typing import Any

import numba
import numpy as np
import pyarrow as pa  # type: ignore[import-untyped]
from numba.extending import register_jitable
from pyarrow import compute, csv

from submitter.stage import InputError, decode_text

from ..arrays import Array, Int64s
from ..kernels import kernel, readonly
from ..task_helpers import log
from .header import SAMPLE_ROWS, SPACE, Layout, split_line
from .table_file import TableFile

BLOCK_BYTES = 2 << 20
"""Small enough for the CPU's cache. A wide table gets more, since each column of a block has a cost."""
SAMPLE_BYTES = 64 << 10
MAX_CELL_LENGTH = 128 << 10
GZIP_MAGIC = b"\x1f\x8b"
BLANK_OR_COMMENT = r'^[\s,;|"]*$|^\s*(#|%\s|%$)'
SPREADSHEET_ERROR = r"^#(N/A|(NULL|DIV/0|VALUE|REF|NUM)!|NAME\?)"
TRAILING_COMMENT = r'[ \t]+# [^"\t,;]*$'
WINDOWS_1252 = {0xDC00 + byte: bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(128, 256)}
"""Maps each byte that `surrogateescape` has escaped to its character in Windows-1252."""
ZERO, POINT, X = b"0.x"
SAVE_AS_TEXT = "Save it as CSV in UTF-8."


class TextTable(TableFile):
    """A CSV file or its kin. `find_layout` gets its first lines, without blank rows and comments."""

    def __init__(self, path: Path, find_layout: Callable[[list[str]], Layout]) -> None:
        self.path, self._warned = path, False
        lines = list(islice(self._numbered_lines(), SAMPLE_ROWS))
        layout = self._layout = find_layout([line for _, line in lines])
        if len(lines) <= layout.skipped:
            cause = "the file has a header and no data" if lines else "the file has no data"
            raise InputError(cause, "Export it again, with its rows.", file=path)
        self._first_line = lines[layout.skipped][0]
        rows = [split_line(line, layout.delimiter) + [""] * layout.width for _, line in lines[layout.skipped :]]
        super().__init__(path, layout.header, [[row[index] for row in rows] for index in range(layout.width)])
        self.header_place = f"line {lines[layout.skipped - bool(layout.header)][0]}"

    def blocks(self, types: Mapping[int, pa.DataType]) -> Iterator[list[pa.ChunkedArray]]:
        for first, count, block in self._blocks(BLOCK_BYTES * min(1 + self.width // 50, 16), self._first_line):
            columns = self._parse_as_it_is(block, count, types)
            if columns is None and (tidy := self._tidied(*_data_lines(block, first))):
                columns = self._parse(tidy, types, len(tidy))
            if columns:
                yield columns

    def place(self, row: int) -> str:
        for first, _, block in self._blocks(BLOCK_BYTES, self._first_line):
            numbers, _ = _data_lines(block, first)
            if row < len(numbers):
                return f"line {numbers[row]}"
            row -= len(numbers)
        return ""

    def _parse_as_it_is(
        self, block: bytes, count: int, types: Mapping[int, pa.DataType]
    ) -> list[pa.ChunkedArray] | None:
        """Parse a block in which each line is a full row. Return None if it needs tidying."""
        if not (b"#" in block or b"%" in block or (self._layout.delimiter == SPACE and _is_aligned(block))):
            with suppress(pa.ArrowInvalid):
                columns = self._parse(block, types, max(len(block) // 4, SAMPLE_BYTES))
                if len(columns[0]) == count and not all(map(_has_blanks, columns)):
                    return columns
        return None

    def _parse(self, block: bytes, types: Mapping[int, pa.DataType], step: int) -> list[pa.ChunkedArray]:
        def read(wanted: Mapping[int, pa.DataType]) -> list[pa.ChunkedArray]:
            kinds = {str(index): kind for index, kind in wanted.items()}
            table = csv.read_csv(
                pa.BufferReader(block),
                csv.ReadOptions(column_names=list(map(str, range(self.width))), block_size=step),
                csv.ParseOptions(delimiter=self._layout.delimiter),
                csv.ConvertOptions(column_types=kinds, include_columns=list(kinds), null_values=[]),
            )
            return list(table.columns)

        # `007` is not the id `7`.
        if pa.int32() in types.values() and _has_padded_number(np.frombuffer(block, np.uint8)):
            types = {index: pa.string() if kind == pa.int32() else kind for index, kind in types.items()}
        with suppress(pa.ArrowInvalid):
            return read(types)
        return read(dict.fromkeys(types, pa.string()))

    def _tidied(self, numbers: Int64s, lines: pa.Array) -> bytes:
        """Give every line the table's width, and refuse one that does not fit."""

        def refuse(bad: pa.Array, cause: Callable[[int], str], remedy: str) -> None:
            if (row := compute.index(bad, True).as_py()) >= 0:
                raise InputError(cause(row), remedy, file=self.path, place=f"line {numbers[row]}")

        delimiter, mark = self._layout.delimiter, re.escape(self._layout.delimiter)
        if delimiter in (SPACE, "\t") and self.width > 1:  # typed by hand, a file may have tabs here and spaces there
            spaced = compute.binary_join(
                compute.ascii_split_whitespace(compute.ascii_trim_whitespace(lines)), delimiter
            )
            lines = (
                spaced if delimiter == SPACE else compute.if_else(compute.match_substring(lines, "\t"), lines, spaced)
            )
        quoted = f'(^|{mark}) *("(?:[^"]|"")*")'
        lines = compute.ascii_rtrim(compute.replace_substring_regex(lines, quoted, r"\1\2"), delimiter + SPACE)
        bare = compute.replace_substring_regex(lines, quoted, r"\1")
        one_line = "Keep each row on a line of its own."
        is_open = compute.match_substring_regex(bare, f'(^|{mark})"')
        refuse(is_open, lambda _: "a quote is not closed", f"Close the quote. {one_line}")
        cells = compute.count_substring(bare, delimiter).to_numpy() + 1
        is_long = pa.array(compute.binary_length(lines).to_numpy() // cells > MAX_CELL_LENGTH)
        refuse(is_long, lambda _: f"this line is over the limit of {MAX_CELL_LENGTH:,} characters a cell", one_line)
        remedy = f"Remove the extra values, or quote a value that contains {delimiter!r}."
        refuse(
            pa.array(cells > self.width), lambda row: f"{cells[row]} values in a table of {self.width} columns", remedy
        )
        padded = compute.binary_join_element_wise(lines, compute.binary_repeat(delimiter, self.width - cells), "\n", "")
        return "".join(padded.to_pylist()).encode()

    def _numbered_lines(self) -> Iterator[tuple[int, str]]:
        for first, _, block in self._blocks(SAMPLE_BYTES):
            numbers, lines = _data_lines(block, first)
            yield from zip(numbers.tolist(), lines.to_pylist(), strict=True)

    def _blocks(self, size: int, start: int = 1) -> Iterator[tuple[int, int, bytes]]:
        """Yield UTF-8 text from line `start` on, in blocks of whole lines, each with its first line and line count."""
        line = 1
        for data in _raw_blocks(self.path, size):
            block = self._decode(data, line).encode()
            if b"\0" in block:
                raise InputError("not a text file", SAVE_AS_TEXT, file=self.path)
            block += b"" if block.endswith(b"\n") else b"\n"
            count = int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
            if (skipped := max(0, start - line)) < count:
                yield line + skipped, count - skipped, block.split(b"\n", skipped)[-1]
            line += count

    def _decode(self, data: bytes, first_line: int) -> str:
        try:
            return decode_text(data)
        except UnicodeDecodeError as error:
            place = "line " + str(first_line + decode_text(error.object[: error.start], "replace").count("\n"))
            if error.encoding != "utf-8":
                cause = f"damaged {error.encoding.upper()} text"
                raise InputError(cause, SAVE_AS_TEXT, file=self.path, place=place) from None
        # Ids and categories are only compared with each other, so a wrong code page changes only how they are shown.
        if not self._warned:
            log(f"warning: {self.path.name}, {place}: reading the bytes that are not UTF-8 as Windows-1252")
        self._warned = True
        return decode_text(data, "surrogateescape").translate(WINDOWS_1252)


def _raw_blocks(path: Path, size: int) -> Iterator[bytes]:
    with open_bytes(path) as file:
        if not json.detect_encoding(file.peek(4)[:4]).startswith("utf-8"):
            size = -1  # in UTF-16 and UTF-32, the byte of a line end may be part of another character
        while block := file.read(size):
            yield block + file.readline()


@contextmanager
def open_bytes(path: Path) -> Iterator[BufferedReader | gzip.GzipFile]:
    """Open a file that may be compressed with gzip."""
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(GZIP_MAGIC) else file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"damaged gzip data ({error})", "Copy or compress it again.", file=path) from error
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}", "Check its path and permissions.", file=path) from error


def _data_lines(block: bytes, first_line: int) -> tuple[Int64s, pa.Array]:
    """Return a block's lines without blank rows and comments, and their numbers."""
    lines = compute.split_pattern(pa.array([block], pa.string()), "\n").flatten()
    is_data = compute.or_(
        compute.invert(compute.match_substring_regex(lines, BLANK_OR_COMMENT)),
        compute.match_substring_regex(lines, SPREADSHEET_ERROR),
    )
    numbers = first_line + np.flatnonzero(is_data.to_numpy(zero_copy_only=False))
    return numbers, compute.replace_substring_regex(lines.filter(is_data), TRAILING_COMMENT, "")


def _is_aligned(block: bytes) -> bool:
    """Tell whether anything but single spaces stands between the cells."""
    is_space = np.frombuffer(block, np.uint8) <= ord(SPACE)
    return bool(b"\t" in block or is_space[0] or (is_space[1:] & is_space[:-1]).any())


def _has_blanks(cells: pa.ChunkedArray) -> bool:
    return bool(cells.type == pa.string() and compute.index(compute.ascii_trim(cells, ' \t\f,;|"'), "").as_py() >= 0)


@register_jitable
def _goes_on(byte: Any) -> Any:
    return (np.uint8(byte - ZERO) <= 9) | (byte | 32 == X)


@kernel(readonly(numba.uint8))
def _has_padded_number(text: Array) -> bool:
    """Tell whether a number starts with 0 and goes on with a digit, or with the x of a hexadecimal number."""
    found = len(text) > 1 and text[0] == ZERO and _goes_on(text[1])
    for at in range(len(text) - 2):  # without branches, so that it is vectorised
        found |= (text[at + 1] == ZERO) & _goes_on(text[at + 2]) & ~_goes_on(text[at]) & (text[at] != POINT)
    return found
