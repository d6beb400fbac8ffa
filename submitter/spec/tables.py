"""Reads sample sheets and shot lists, as spreadsheets save them and people type them: CSV or TSV."""

from __future__ import annotations

import csv
import os
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from ..errors import InputError
from .text import MAX_ARGUMENT_BYTES, MAX_ITEMS, is_too_long, read_text

MAX_COLUMNS = 1_000
_MAX_LINES = 3 * MAX_ITEMS
_NEAR = 50  # how many lines from the first one with text the header may be
_SEPARATORS = ",\t;|"
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")
_TOO_WIDE = f"it is over the limit of {MAX_COLUMNS:,} columns", "Keep the columns that the pipeline uses."
_TOO_LONG = "a cell is over the system's limit of 128 KB", "Close any open quote, or put the text in a file."
_BAD_QUOTE = "a quote is not closed at the end of its cell", 'Quote the whole cell, and write "" for a " inside it.'
_is_blank = re.compile(r'[\s,;|"]*\Z').match
_is_comment = re.compile(r'[ "]*#').match
_is_marked_header = re.compile(r"#(\S.*\t.*|\S*[,;|]\S*)\s*\Z").match  # unlike prose, which has spaces


class Table(NamedTuple):
    """The cells of a sheet as text, by column name."""

    columns: dict[str, list[str]]
    lines: Sequence[int]
    """The line of the file, from 1, at which each row starts."""
    header_line: int


def find_column(name: str, known: Iterable[str]) -> str | None:
    """Return the name if it is known, or else the only one that differs in case, spaces, hyphens or underscores."""
    folded = _fold(name)
    alike = {other for other in known if _fold(other) == folded}
    return name if name in alike else alike.pop() if len(alike) == 1 else None


def read_table(path: str | os.PathLike[str], wanted: Collection[str] = ()) -> Table:
    """Read a CSV or TSV file. The `wanted` column names only help to find the header and the separator."""
    if os.fspath(path).lower().endswith(_WORKBOOKS):
        raise InputError("is a spreadsheet's own format", "Save the sheet as CSV (UTF-8).", file=path)
    sheet = _Sheet(path, wanted)
    start, separator = sheet.header_by_names() or sheet.header_by_shape()
    names = sheet.unmarked(sheet.cells(start, separator))
    # Count before any cell is kept, so that a sheet over the limit does not fill the memory.
    if len(sheet.lines) > MAX_ITEMS + 1:
        for at, _ in islice(sheet.rows(start, separator), MAX_ITEMS, None):
            raise sheet.error(at, f"it is over the limit of {MAX_ITEMS:,} rows", "Split the sheet.")
    lines: list[int] = []
    cells: list[str] = []  # flat, since a list for each row would keep the garbage collector busy
    for at, row in sheet.rows(start, separator):
        lines.append(at + 1)
        cells += row
    named = list(filter(None, names))
    return Table({name: cells[index :: len(named)] for index, name in enumerate(named)}, lines, start + 1)


def _fold(name: str) -> str:
    return re.sub(r"[\s_-]", "_", unicodedata.normalize("NFC", name).casefold())


def _filled(cells: list[str]) -> int:
    return len(cells) - cells.count("")


class _Sheet:
    """The lines of a file. `at` and `start` are indexes into them."""

    def __init__(self, path: str | os.PathLike[str], wanted: Collection[str]) -> None:
        self.path, self.wanted, text = path, set(map(_fold, wanted)), read_text(path)
        if text.count("\n") > _MAX_LINES:
            cause = f"it is over the limit of {MAX_ITEMS:,} rows or {_MAX_LINES:,} lines"
            raise self.error(_MAX_LINES, cause, "Split the sheet.")
        if text.startswith("```"):  # copied from a web page with its code fence
            text = re.sub(r"\A```\w*$|^```\s*\Z", "", text, flags=re.MULTILINE)
        self.lines: list[str] = re.findall(r".*\n|.+", text)
        for at, line in enumerate(self.lines):
            if len(line) > MAX_ITEMS and sum(map(line.count, _SEPARATORS)) > MAX_ITEMS:  # too many to split first
                raise self.error(at, *_TOO_WIDE)
        self.separators = "\t,;|" if "\t" in text or os.fspath(path).lower().endswith(".tsv") else _SEPARATORS
        if declared := re.match(r'(?i)"?sep=(.)"?[,;|\t ]*(\n|\Z)', text):
            self.separators, self.lines[0] = declared[1], "\n"
            if declared[1] not in _SEPARATORS:
                raise self.error(0, f"{declared[1]!r} cannot be the separator", "Use commas, tabs, ; or |.")
        plain = (at for at, line in enumerate(self.lines) if not _is_blank(line) and not _is_comment(line))
        top = next(plain, len(self.lines))
        near = range(max(top - _NEAR, 0), min(top + _NEAR, len(self.lines)))
        self.head = [at for at in near if not _is_blank(self.lines[at])]
        self.plain = [at for at in self.head if not _is_comment(self.lines[at])]

    def error(self, at: int, cause: str, remedy: str) -> InputError:
        return InputError(cause, remedy, file=self.path, place=f"line {at + 1}")

    def records(self, at: int, separator: str) -> Iterator[tuple[int, list[str]]]:
        """Yield each record from a line on, with the line at which it starts."""
        lines = self.lines
        while at < len(lines):
            start, rest = at, map(lines.__getitem__, range(at, len(lines)))
            reader = csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=True)
            try:
                for row in reader:
                    end = start + reader.line_num
                    if end > at + 1 or 4 * len(lines[at]) > MAX_ARGUMENT_BYTES:
                        self._check_large(at, end, row, separator)
                    yield at, list(map(str.strip, row))
                    at = end
            except csv.Error as error:
                # Most programs write TSV without quoting, so there a quote that does not enclose a cell is text.
                row = list(map(str.strip, lines[at].split(separator)))
                if separator != "\t" or any(re.fullmatch(r'"[^"]*"', cell) for cell in row):
                    too_long = "limit" in str(error) and start + reader.line_num == at + 1
                    raise self.error(at, *(_TOO_LONG if too_long else _BAD_QUOTE)) from None
                self._check_large(at, at + 1, row, separator)
                yield at, row
                at += 1

    def _check_large(self, at: int, end: int, row: list[str], separator: str) -> None:
        if any(map(is_too_long, row)):
            raise self.error(at, *_TOO_LONG)
        tabs = {self.lines[at].count("\t"), self.lines[end - 1].count("\t")}
        if separator == "\t" and end > at + 1 and tabs == {len(row) - 1}:  # each line could be a whole row
            cause = f"the quotes here and on line {end} may be text, or may enclose one cell"
            raise self.error(at, cause, 'Write "" for a " and quote its cell, or keep the cell on one line.')

    def cells(self, at: int, separator: str) -> list[str]:
        """Return the record at a line. Bad quotes give a rough answer here, since `rows` refuses them."""
        try:
            return next(self.records(at, separator))[1]
        except InputError:
            return [] if self.lines[at].lstrip().startswith('"') else self.lines[at].split(separator)

    def unmarked(self, names: list[str]) -> list[str]:
        """Drop the # that starts a header, unless it is a name or part of a wanted one."""
        if not names or _fold(names[0]) in self.wanted:
            return names
        return [names[0].lstrip("#").strip() or names[0], *names[1:]]

    def header_by_names(self) -> tuple[int, str] | None:
        """Find the line with most wanted names, unless what is above it could be a header and rows."""
        hits = {
            (at, separator): len(self.wanted.intersection(map(_fold, self.unmarked(self.cells(at, separator)))))
            for at in (self.head if self.wanted else ())
            for separator in self.separators
        }
        if not (most := max(hits.values(), default=0)):
            return None
        best = [at for (at, _), count in hits.items() if count == most]
        start = next((at for at in best if at in self.plain or _is_marked_header(self.lines[at])), best[0])
        separator = self._separator(start, [each for each in self.separators if hits[start, each] == most])
        width, set_apart = _filled(self.cells(start, separator)), start - 1 not in self.head
        for at in self.plain:
            above = _filled(self.cells(at, separator)) if at < start else 0
            if above >= width and not (above == 1 and (set_apart or " " in self.lines[at].strip())):
                return None
        return start, separator

    def header_by_shape(self) -> tuple[int, str]:
        """Find the first line that is neither a comment nor a title with an empty row under it."""
        if not self.plain and not (self.head and _is_marked_header(self.lines[self.head[-1]])):
            raise self.error(0, "there is no header", "Write the column names, then one row on each line.")
        start = (self.plain or self.head[-1:])[0]
        wide = next((at for at in self.plain if any(_filled(self.cells(at, s)) > 1 for s in self.separators)), start)
        if wide > start and wide - 1 not in self.plain and not re.search(r"(^|[,;|\t])[ \"]*\d", self.lines[wide]):
            start = wide
        separator = self._separator(start, self.separators)
        names = self.cells(start, separator)
        comments = [at for at in self.head if at < start and at not in self.plain]
        rivals = [at for at in comments if _filled(self.cells(at, separator)) >= _filled(names)]
        if len(names) == 1:  # any comment has one cell, so only a single word looks like a header
            rivals = [at for at in rivals if " " not in self.lines[at].strip("# \n")]
        if len(rivals) == 1 and _is_marked_header(self.lines[rivals[0]]):
            return rivals[0], separator
        if rivals:
            remedy = "Remove the # if it is the header, or else remove the line."
            raise self.error(rivals[0], "this line may be a comment or the header", remedy)
        below = next((at for at in self.plain if at > start), start)
        if below > start + 1 and (_filled(names) == 1 or (", " in self.lines[start] and ", " not in self.lines[below])):
            remedy = "Start it with '# ' if it is a title, or else remove the gap under it."
            raise self.error(start, "this line may be a title or the header", remedy)
        return start, separator

    def _separator(self, start: int, choices: Sequence[str]) -> str:
        """Choose the separator that splits the header, and the rows under it likewise."""
        widths = {each: width for each in choices if (width := len(self.cells(start, each))) > 1}
        if len(widths) < 2:
            return next(iter(widths or choices))
        if "\t" in widths and not re.search(r"[,;|] *\t", self.lines[start]):  # else the tabs only align the cells
            return "\t"
        widths.pop("\t", None)
        below = [at for at in self.plain if at > start]
        fits = {each: sum(len(self.cells(at, each)) == width for at in below) for each, width in widths.items()}
        best = [each for each in fits if fits[each] == max(fits.values())]
        if len(best) > 1:
            cause = f"the separator may be {' or '.join(map(repr, best))}"
            raise self.error(start, cause, f"Name it in a first line, such as sep={best[-1]}")
        return best[0]

    def rows(self, start: int, separator: str) -> Iterator[tuple[int, list[str]]]:
        """Check the header, and yield the cells under its names for each row of data."""
        records = self.records(start, separator)
        header = self.unmarked(next(records)[1])
        named = [index for index, name in enumerate(header) if name]
        names = [header[index] for index in named]
        if len(names) > MAX_COLUMNS:
            raise self.error(start, *_TOO_WIDE)
        if not names:
            raise self.error(start, "the header has no names", "Name each column.")
        if twice := [name for name in names if names.count(name) > 1]:
            raise self.error(start, f"two columns are named {twice[0]!r}", "Rename or remove one of them.")
        width, lower_case = len(header), {name.lower() for name in names}
        title = f" If line {start + 1} is a title, start it with '# '."
        for at, row in records:
            if not any(row):
                continue
            if row[0][:1] == "#" and self.lines[at].lstrip()[0] == "#":
                if (len(row) == 1 and named[-1]) or self.unmarked(row) == header:
                    continue
                remedy = "Remove the line to leave it out, or put its first cell in double quotes to keep it."
                raise self.error(at, "a line that starts with # may be a comment or a row", remedy)
            if not named[-1] < len(row) <= width:
                cause = f"the row has {len(row)} cell{'s' * (len(row) > 1)}, but the header has {width}"
                remedy = f"Give each row one cell for each column, even if empty. Quote a cell that has {separator!r}."
                raise self.error(at, cause, remedy + title)
            if len(names) < width:
                if stray := [index for index, cell in enumerate(row) if cell and not header[index]]:
                    cause = f"column {stray[0] + 1} has the value {row[stray[0]][:40]!r} but no name"
                    raise self.error(at, cause, f"Name the column on line {start + 1}, or empty it.{title}")
                row = [row[index] for index in named]
            if row[0].lower() in lower_case and self._repeats_header(at, row, names):
                continue
            if separator == "|" and at == start + 1 and re.fullmatch(r"[|:\s]*---[-|:\s]*", self.lines[at]):
                continue  # the rule under the header of a Markdown table
            yield at, row

    def _repeats_header(self, at: int, row: list[str], names: list[str]) -> bool:
        """Whether the row is the header again, as in concatenated files. Another header is refused."""
        cells, folded = list(map(_fold, row)), list(map(_fold, names))
        if row == names or (len(row) > 1 and cells == folded):
            return True
        if len(set(cells) & set(folded)) > max(len(row) // 2, 1) or row[0] == names[0]:
            remedy = "Give every part of the sheet the same columns in the same order, or change the row's first cell."
            raise self.error(at, "the row looks like a header that differs from the first one", remedy)
        return False
