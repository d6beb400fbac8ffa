"""Opening a table in any format: text, Parquet or NumPy."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped]

from submitter.stage import InputError

from ..arrays import Array
from .cells import as_text, is_list
from .header import SAMPLE_ROWS, Layout
from .table_file import TableFile
from .text import TextTable, open_bytes

TEXT_ENDINGS = tuple(f"{kind}{compression}" for kind in (".csv", ".tsv", ".txt") for compression in ("", ".gz"))
PARQUET_ENDINGS = (".parquet", ".pq")
PARQUET_MAGIC = b"PAR1"
BLOCK_CELLS = 1 << 20


def open_table(path: Path, find_layout: Callable[[list[str]], Layout]) -> TableFile:
    """Open a text file, a Parquet file, or a folder of Parquet files."""
    if not path.is_dir():
        with open_bytes(path) as file:
            if file.read(len(PARQUET_MAGIC)) != PARQUET_MAGIC and path.suffix.lower() not in PARQUET_ENDINGS:
                return TextTable(path, find_layout)
    return ParquetTable(path)


class ParquetTable(TableFile):
    def __init__(self, path: Path) -> None:
        self.path = path
        head = next(self._batches(None, SAMPLE_ROWS), None)
        if head is None:
            raise InputError("the file has no data", "Export it again, with its rows.", file=path)
        self._schema = schema = head.schema
        self.list_columns = [index for index, kind in enumerate(schema.types) if is_list(kind)]
        sample = list(map(_sample_of, head.columns))
        self._unreadable = {index for index, cells in enumerate(sample) if not cells}
        header = ["" if name.startswith("__index_level_") else name for name in schema.names]
        super().__init__(path, header, [cells or [""] * len(head) for cells in sample])

    def blocks(self, types: Mapping[int, pa.DataType]) -> Iterator[list[pa.ChunkedArray]]:
        for index in types.keys() & self._unreadable:
            cause = f"column {self.names[index]} holds {self._schema.types[index]} values"
            raise self.error(cause, "Use a column of text or numbers.")
        names = [self._schema.names[index] for index in types]
        cells = sum(1 + self.sample[index][0].count("|") for index in types)
        for batch in self._batches(names, 1 + BLOCK_CELLS // cells):
            if sorted(batch.schema.names) != sorted(names):
                raise self.error("the parts have different columns, or two of one name", "Export it again.")
            yield [pa.chunked_array([batch[name]]) for name in names]

    def _batches(self, names: list[str] | None, rows: int) -> Iterator[pa.RecordBatch]:
        from pyarrow import parquet  # slow to import

        try:
            for part in sorted(self.path.glob("[!._]*")) if self.path.is_dir() else [self.path]:
                with parquet.ParquetFile(part, pre_buffer=False) as file:
                    yield from filter(len, file.iter_batches(rows, columns=names))
        except (pa.ArrowException, OSError) as error:
            remedy = "Name a file, or a folder that holds only Parquet files. If it is one, export it again."
            raise InputError(f"cannot be read as Parquet ({error})", remedy, file=self.path) from error


class ArrayTable(TableFile):
    """A table whose columns are one-dimensional arrays, which may be memory-mapped."""

    def __init__(self, path: Path, columns: Sequence[Array] | Array, header: list[str] | None = None) -> None:
        self._columns = columns
        super().__init__(path, header, [_sample_of(_to_arrow(column[:SAMPLE_ROWS])) for column in columns])

    def blocks(self, types: Mapping[int, pa.DataType]) -> Iterator[list[pa.ChunkedArray]]:
        step = 1 + BLOCK_CELLS // len(types)
        for start in range(0, len(self._columns[0]), step):
            yield [_to_arrow(self._columns[index][start : start + step]) for index in types]


def _to_arrow(values: Array) -> pa.ChunkedArray:
    kind = np.promote_types(values.dtype, np.float32) if values.dtype.kind == "f" else values.dtype.newbyteorder("=")
    return pa.chunked_array([np.ascontiguousarray(values, kind)])


def _sample_of(cells: pa.ChunkedArray) -> list[str]:
    try:
        return list(as_text(cells).to_pylist())
    except pa.ArrowException:  # such as an image, in a column that is probably not wanted
        return []
