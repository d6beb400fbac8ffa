"""Rows that are mostly zero, kept as their other values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numba import types

from ..arrays import Array, Floats, Int32s, Int64s
from ..kernels import kernel, readonly

SPARSE_PIECE_ROWS = 4096
"""How many sparse rows are written or sent at a time. Their width says nothing about their size."""


@dataclass(frozen=True)
class SparseRows:
    """Rows in compressed sparse row (CSR) form. Within a row, no column is repeated."""

    offsets: Int64s
    columns: Int32s
    values: Floats
    width: int

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @classmethod
    def from_dense(cls, rows: Array) -> SparseRows:
        numbers, columns = np.nonzero(rows)
        offsets = np.searchsorted(numbers, np.arange(len(rows) + 1))
        return cls(offsets, columns.astype(np.int32), rows[numbers, columns].astype(np.float32), rows.shape[1])

    def dense(self) -> Floats:
        rows = np.zeros((len(self), self.width), np.float32)
        rows[np.repeat(np.arange(len(self)), np.diff(self.offsets)), self.columns] = self.values
        return rows


def checked_sparse(rows: SparseRows, count: int, width: int) -> SparseRows:
    """Check that these are `count` well-formed rows of `width` columns, and convert them to the declared types."""
    offsets, columns, values = rows.offsets, rows.columns, rows.values
    if offsets.shape != (count + 1,) or rows.width != width:
        raise ValueError(f"{count} keys need sparse rows of shape {(count, width)}, not {(len(rows), rows.width)}")
    if offsets[0] or (offsets[1:] < offsets[:-1]).any() or not columns.shape == values.shape == (offsets[-1],):
        raise ValueError("the offsets of sparse rows must rise from 0 to the number of their columns and values")
    if len(columns) and not 0 <= columns.min() <= columns.max() < width:
        raise ValueError(f"the columns of sparse rows must be from 0 to {width - 1}")
    return SparseRows(
        np.ascontiguousarray(offsets, np.int64),
        np.ascontiguousarray(columns, np.int32),
        np.ascontiguousarray(values, np.float32),
        width,
    )


class Selection(NamedTuple):
    """The rows `found` of `source`, and their `positions` in a result."""

    source: SparseRows
    found: Int64s
    positions: Int64s


def merge_rows(selections: Sequence[Selection], count: int, width: int) -> SparseRows:
    """Copy selections whose positions together are 0 to `count` - 1 into one result."""
    offsets = np.zeros(count + 1, np.int64)
    for source, found, positions in selections:
        offsets[positions + 1] = source.offsets[found + 1] - source.offsets[found]
    np.cumsum(offsets, out=offsets)
    columns, values = np.empty(offsets[-1], np.int32), np.empty(offsets[-1], np.float32)
    for source, found, positions in selections:
        spans = source.offsets[found], offsets[positions], offsets[positions + 1]
        _copy_spans(source.columns, columns, *spans)
        _copy_spans(source.values.view(np.int32), values.view(np.int32), *spans)
    return SparseRows(offsets, columns, values, width)


@kernel(readonly(types.int32), types.int32[::1], *[readonly(types.int64)] * 3)
def _copy_spans(source: Int32s, target: Int32s, source_starts: Int64s, starts: Int64s, ends: Int64s) -> None:
    for index in range(len(starts)):
        # Slices stay within their arrays, whatever a damaged file says.
        span, rest = target[starts[index] : ends[index]], source[source_starts[index] :]
        for position in range(min(len(span), len(rest))):
            span[position] = rest[position]
