"""Writing a table's folder piece by piece."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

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
OPEN_SHARDS = 64

Appender = Callable[[Array | SparseRows], None]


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

    def checked_rows(asked: Keys) -> Array | SparseRows:
        rows = rows_of(asked)
        if isinstance(rows, SparseRows):
            return checked_sparse(rows, len(asked), width)
        if (shape := np.shape(rows)) != (len(asked), width):
            raise ValueError(f"{len(asked)} keys need rows of shape {(len(asked), width)}, not {shape}")
        return np.asarray(rows)

    writer, shares = table_writer(folder, sparse=sparse), partition(keys, shards)
    # Shards take turns, so that they move through a source larger than memory together, and it is read only once.
    for first in range(0, shards, OPEN_SHARDS):
        with ExitStack() as files:
            open_shards = []
            for number, positions in enumerate(shares[first : first + OPEN_SHARDS], first):
                writer.add(f"slots-{number}", build_index(owned := keys[positions]))
                appending = _appending_sparse(writer, number) if sparse else _appending_dense(writer, number, width)
                open_shards.append((owned, files.enter_context(appending)))
            for start in range(0, max(map(len, shares)), step):
                for owned, append in open_shards:
                    if start < len(owned):
                        append(checked_rows(owned[start : start + step]))
    writer.finish(shards=shards, width=width, sparse=sparse)


@contextmanager
def _appending_dense(writer: FolderWriter, shard: int, width: int) -> Iterator[Appender]:
    with writer.appending(f"rows-{shard}", np.float32, (width,)) as add_rows:
        yield lambda piece: add_rows(piece.dense() if isinstance(piece, SparseRows) else piece)


@contextmanager
def _appending_sparse(writer: FolderWriter, shard: int) -> Iterator[Appender]:
    stored = 0

    def append(piece: Array | SparseRows) -> None:
        nonlocal stored
        rows = piece if isinstance(piece, SparseRows) else SparseRows.from_dense(piece)
        add_offsets(stored + rows.offsets[1:])
        add_columns(rows.columns)
        add_values(rows.values)
        stored += len(rows.values)

    with (
        writer.appending(f"offsets-{shard}", np.int64) as add_offsets,
        writer.appending(f"columns-{shard}", np.int32) as add_columns,
        writer.appending(f"values-{shard}", np.float32) as add_values,
    ):
        add_offsets(np.zeros(1, np.int64))
        yield append


def table_writer(folder: AnyPath, *, sparse: bool) -> FolderWriter:
    return FolderWriter(folder, KIND, SPARSE_FORMAT if sparse else FIRST_FORMAT)


def rows_per_piece(width: int) -> int:
    """Return how many dense rows to hold in memory at a time."""
    return max(1, PIECE_BYTES // (max(1, width) * np.dtype(np.float32).itemsize))
