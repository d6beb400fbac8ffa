"""Opening a table in any format: text, Parquet or NumPy."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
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
        from pyarrow import dataset  # slow to import

        self.path = path
        with self._reading():
            self._dataset = dataset.dataset(path, format="parquet", partitioning="hive")
            head = self._dataset.head(SAMPLE_ROWS, batch_size=SAMPLE_ROWS, use_threads=False)
        if not len(head):
            raise InputError("the file has no data", "Export it again, with its rows.", file=path)
        header = ["" if name.startswith("__index_level_") else name for name in head.column_names]
        sample = list(map(_sample_of, head.columns))
        self._unreadable = {index: head.schema.types[index] for index, cells in enumerate(sample) if not cells}
        super().__init__(path, header, [cells or [""] * len(head) for cells in sample])
        self.list_columns = [index for index, kind in enumerate(head.schema.types) if is_list(kind)]

    def blocks(self, types: Mapping[int, pa.DataType]) -> Iterator[list[pa.ChunkedArray]]:
        for index in types.keys() & self._unreadable.keys():
            cause = f"column {self.names[index]} holds {self._unreadable[index]} values"
            raise self.error(cause, "Use a column of text or numbers.")
        names, step = [self._dataset.schema.names[index] for index in types], 1 + BLOCK_CELLS // max(len(types), 8)
        with self._reading():
            for batch in self._dataset.to_batches(names, batch_size=step, batch_readahead=0, fragment_readahead=0):
                if len(batch):
                    yield [pa.chunked_array([column]) for column in batch.columns]

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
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
