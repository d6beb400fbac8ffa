"""What all kinds of table file share: finding columns, reading them, and naming the place of a bad cell."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped]

from submitter.stage import InputError

from ..arrays import Array, Int32s
from ..task_helpers import log
from .cells import as_numbers, as_text, encode_text
from .header import Schema, plain_heading

SHOWN = 12


class TableFile(ABC):
    """A file of rows and columns. `sample` has the first cells of each column, as text."""

    header_place = ""
    list_columns: Collection[int] = ()
    """The columns whose cells are lists. As text, their items are joined by `|`."""

    def __init__(self, path: Path, header: list[str] | None, sample: list[list[str]]) -> None:
        self.path, self.header, self.sample, self.width = path, header, sample, len(sample)
        self.names = header or [str(index + 1) for index in range(self.width)]

    @abstractmethod
    def blocks(self, types: Mapping[int, pa.DataType]) -> Iterator[list[pa.ChunkedArray]]:
        """Yield some columns, a block of rows at a time. `types` are wishes: cells that do not suit keep their own."""

    def place(self, row: int) -> str:
        return f"row {row} (from 0)"

    def read(self, types: Mapping[int, pa.DataType]) -> dict[int, pa.ChunkedArray]:
        """Read whole columns."""
        return dict(zip(types, map(join_blocks, zip(*self.blocks(types), strict=True)), strict=True))

    def position(self, name: str, setting: str) -> int:
        """Find the column that a setting names, by its heading or else by its number from 1."""
        for fold in (str, plain_heading):
            if (count := (names := list(map(fold, self.names))).count(fold(name))) == 1:
                return names.index(fold(name))
            if count:
                raise self.error(f"{count} columns are called {name!r}", "Give each its own name.")
        if name.isdecimal() and 0 < int(name) <= self.width:
            return int(name) - 1
        raise self.error(f"no column is called {name!r}", f"Choose `{setting}` from {some_of(self.names)}.")

    def find(self, schema: Schema, named: Mapping[str, str | None], setting: str) -> dict[str, int]:
        """Return the position of each role whose column the user has named, or that has one of its usual headings."""
        chosen = {role: self.position(name, f"{setting}.{role}") for role, name in named.items() if name}
        if len(set(chosen.values())) < len(chosen):
            raise self.error(f"`{setting}` names one column twice", f"Choose from {some_of(self.names)}.")
        usual = schema.match(self.header or [])
        return {role: index for role, index in usual.items() if index not in chosen.values()} | chosen

    def complete(self, found: Mapping[str, int], roles: Sequence[str], spare: list[int]) -> dict[str, int] | None:
        """Give the roles that were not found to the `spare` columns, in order. Return None if that is ambiguous."""
        missing = [role for role in roles if role not in found]
        if not self.names[0] and roles[0] in missing and len(spare) < len(missing):
            spare = [0, *spare]  # a data frame's index has no heading
        if len(spare) < len(missing) or (self.header and 0 < len(missing) < len(spare)):
            return None
        return dict(zip(missing, spare, strict=False)) | dict(found)

    def others(self, used: Iterable[int]) -> list[int]:
        """Return the positions of the other columns that have a name."""
        taken = set(used)
        return [index for index, name in enumerate(self.names) if name and index not in taken]

    def error(self, cause: str, remedy: str, row: int | None = None) -> InputError:
        return InputError(cause, remedy, file=self.path, place=self.header_place if row is None else self.place(row))

    def log_columns(self, rows: int, roles: Mapping[str, Sequence[int]]) -> None:
        """Say which columns were read for what, and which were not."""
        ignored = self.others(index for positions in roles.values() for index in positions)
        kind = "" if self.header else "column "
        parts = [
            f"{role}: {kind}{some_of([self.names[index] or 'the index' for index in positions])}"
            for role, positions in {**roles, "ignored": ignored}.items()
            if positions
        ]
        start = "" if self.header else f" and no header, the first being {some_of([c[0][:20] for c in self.sample])}"
        log(f"{self.path}: {rows:,} rows{start}; {'; '.join(parts)}")


@dataclass(frozen=True)
class Column:
    """A dictionary-encoded column. Row `r` holds `values[codes[r]]`, so a repeated value is examined only once."""

    table: TableFile
    values: list[str]
    """In order of first appearance. Cells that differ only in their spelling give equal values."""
    codes: Int32s

    @classmethod
    def of(cls, table: TableFile, cells: pa.ChunkedArray) -> Column:
        values, codes = encode_text(cells)
        return cls(table, values.to_pylist(), codes)

    def decode(self, numbers: Iterable[int]) -> Int32s:
        """Return a number for each row, given a number for each of `values`."""
        return np.fromiter(numbers, np.int32, len(self.values))[self.codes]

    def refuse(self, bad_rows: Array, cause: Callable[[str], str], remedy: str) -> None:
        """Raise an `InputError` for the first row that `bad_rows` marks, if there is one."""
        if bad_rows.any():
            row = int(bad_rows.argmax())
            raise self.table.error(cause(self.values[self.codes[row]]), remedy, row)


def numbers_in(table: TableFile, position: int, cells: pa.ChunkedArray, first_row: int = 0) -> Array:
    """Return a column's numbers, with NaN for a missing one, and refuse any other cell."""
    numbers, is_bad = as_numbers(cells)
    is_bad |= np.abs(numbers) > np.finfo(np.float32).max
    if is_bad.any():
        row = int(is_bad.argmax())
        cause = f"{str(cells[row])[:80]!r} in column {table.names[position]} is not a plain 32-bit number"
        raise table.error(cause, "Write numbers as in 1234.5, without units or thousands separators.", first_row + row)
    return numbers


def join_blocks(blocks: Sequence[pa.ChunkedArray]) -> pa.ChunkedArray:
    """Join the blocks of a column, as text if their types differ."""
    if len({block.type for block in blocks}) > 1:
        blocks = list(map(as_text, blocks))
    return pa.chunked_array([chunk for block in blocks for chunk in block.chunks], blocks[0].type)


def some_of(names: Sequence[str]) -> str:
    """List names for a message, leaving out the middle of a long list."""
    return ", ".join(names if len(names) <= SHOWN else [*names[: SHOWN - 2], "...", names[-1]])
