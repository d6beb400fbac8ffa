"""Writing a table's folder piece by piece."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import ArrayLike

from ..arrays import Array, Keys
from ..storage import FIRST_FORMAT, AnyPath, FolderWriter
from .index import build_index
from .keys import as_keys, partition
from .sparse import SPARSE_PIECE_ROWS, SparseRows, checked_sparse

KIND = "table"
SPARSE_FORMAT = 2
PIECE_BYTES = 32 << 20


def write_table(
    folder: AnyPath,
    keys: ArrayLike,
    rows_of: Callable[[Keys], Array | SparseRows],
    width: int,
    shards: int = 1,
    *,
    sparse: bool = False,
    piece_rows: int | None = None,
) -> None:
    """Save a table that need not fit in memory: `rows_of` is asked for a few keys, or `piece_rows`, at a time.

    The table is stored in the form that `sparse` says, whether `rows_of` returns arrays or `SparseRows`.
    """
    keys = as_keys(keys)
    step = piece_rows or (SPARSE_PIECE_ROWS if sparse else rows_per_piece(width))

    def pieces(owned: Keys) -> Iterator[Array | SparseRows]:
        for start in range(0, len(owned), step):
            asked = owned[start : start + step]
            rows = rows_of(asked)
            if isinstance(rows, SparseRows):
                yield checked_sparse(rows, len(asked), width)
            elif (shape := np.shape(rows)) == (len(asked), width):
                yield np.asarray(rows)
            else:
                raise ValueError(f"{len(asked)} keys need rows of shape {(len(asked), width)}, not {shape}")

    writer = table_writer(folder, sparse=sparse)
    for number, positions in enumerate(partition(keys, shards)):
        owned = keys[positions]
        writer.add(f"slots-{number}", build_index(owned))
        if sparse:
            _add_sparse_rows(writer, number, pieces(owned))
        else:
            dense = (rows.dense() if isinstance(rows, SparseRows) else rows for rows in pieces(owned))
            writer.add_pieces(f"rows-{number}", dense, np.float32, (width,))
    writer.finish(shards=shards, width=width, sparse=sparse)


def _add_sparse_rows(writer: FolderWriter, shard: int, pieces: Iterator[Array | SparseRows]) -> None:
    with (
        writer.appending(f"offsets-{shard}", np.int64) as add_offsets,
        writer.appending(f"columns-{shard}", np.int32) as add_columns,
        writer.appending(f"values-{shard}", np.float32) as add_values,
    ):
        add_offsets(np.zeros(1, np.int64))
        stored = 0
        for piece in pieces:
            rows = piece if isinstance(piece, SparseRows) else SparseRows.from_dense(piece)
            add_offsets(stored + rows.offsets[1:])
            add_columns(rows.columns)
            add_values(rows.values)
            stored += len(rows.values)


def table_writer(folder: AnyPath, *, sparse: bool) -> FolderWriter:
    return FolderWriter(folder, KIND, SPARSE_FORMAT if sparse else FIRST_FORMAT)


def rows_per_piece(width: int) -> int:
    """Return how many dense rows to hold in memory at a time."""
    return max(1, PIECE_BYTES // (max(1, width) * np.dtype(np.float32).itemsize))
