"""Measuring a feature matrix, and scaling its rows as they are stored."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from submitter.stage import InputError

from .arrays import Array, Keys
from .data_settings import Scaling
from .reading.matrices import Features
from .storage import load_archive, save_archive
from .table import SparseRows, write_table

SCALING_FILE = "scaling.npz"
PIECE_VALUES = 1 << 16
"""Dense rows are worked on in pieces of about this many values, which stay in the CPU's cache."""
LARGEST = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Scaler:
    """The scaling `rows` gives each row an absolute sum of 1. `columns` subtracts `mean` and divides by `spread`."""

    scaling: Scaling
    mean: Array
    spread: Array

    @classmethod
    def fit(cls, features: Features, scaling: Scaling) -> Scaler:
        """Choose the scaling, and measure what it needs. This also checks the values."""
        if not features.width:
            return cls("none", np.empty(0), np.empty(0))
        mean, deviation, looks_like_counts = (_measure_sparse if features.is_sparse else _measure_dense)(features)
        chosen = scaling if scaling != "auto" else "rows" if looks_like_counts else "columns"
        if chosen != "columns":
            return cls(chosen, np.empty(0), np.empty(0))
        # A constant column is kept, since it may be all that the nodes have.
        is_constant = deviation == 0
        spread = np.where(is_constant, np.maximum(np.abs(mean), 1), deviation)
        if features.is_sparse and scaling == "auto":  # subtracting the mean would fill in the zeros
            return cls(chosen, np.zeros_like(mean), np.where(is_constant, spread, np.hypot(mean, deviation)))
        return cls(chosen, np.where(is_constant, 0, mean), spread)

    def keeps_sparse(self, features: Features) -> bool:
        return features.is_sparse and not self.mean.any()

    def store(self, features: Features, folder: Path, shards: int) -> None:
        """Write the scaled features as a table."""
        nodes, sparse = np.arange(features.count, dtype=np.uint64), self.keeps_sparse(features)
        rows_of = partial(self._sparse_rows if sparse else self._dense_rows, features)
        step = None if sparse else _rows_in_cache(features)
        write_table(folder, nodes, rows_of, features.width, shards, sparse=sparse, piece_rows=step)

    def _dense_rows(self, features: Features, nodes: Keys) -> Array:
        rows = features.rows(nodes.astype(np.int64)).astype(float)
        if self.scaling == "rows":
            rows /= _unless_zero(np.abs(rows).sum(axis=1, keepdims=True))
        elif self.scaling == "columns":
            rows -= self.mean
            rows /= self.spread
        return rows

    def _sparse_rows(self, features: Features, nodes: Keys) -> SparseRows:
        rows = features.matrix[nodes.astype(np.int64)]
        values = rows.data.astype(np.float64)
        if self.scaling == "rows":
            row_of_value = np.repeat(np.arange(rows.shape[0]), np.diff(rows.indptr))
            values /= _unless_zero(np.bincount(row_of_value, np.abs(values)))[row_of_value]
        elif self.scaling == "columns":
            values /= self.spread[rows.indices]
        offsets, columns = rows.indptr.astype(np.int64), rows.indices.astype(np.int32)
        return SparseRows(offsets, columns, values.astype(np.float32), rows.shape[1])

    def save(self, folder: Path, **facts: object) -> None:
        arrays = {"mean": self.mean, "spread": self.spread}
        save_archive(folder / SCALING_FILE, "scaling", arrays, scaling=self.scaling, **facts)

    @classmethod
    def load(cls, folder: Path) -> tuple[Scaler | None, dict[str, Any]]:
        """Return the scaler of a prepared folder, if it stored one, and the facts that were saved with it."""
        if not (folder / SCALING_FILE).exists():
            return None, {}
        arrays, facts = load_archive(folder / SCALING_FILE, "scaling")
        return cls(facts["scaling"], arrays["mean"], arrays["spread"]), facts


def _measure_dense(features: Features) -> tuple[Array, Array, bool]:
    """Return each column's mean and deviation, and whether the values are mostly zero and never negative."""
    sums, squares = np.zeros((2, features.width))
    nonzero, lowest = 0, 0.0
    # Measured from the first row, large values lose no precision, and a constant column gives exactly 0.
    origin, step = features.rows(slice(1))[0].astype(float), _rows_in_cache(features)
    for start in range(0, features.count, step):
        rows = features.rows(slice(start, start + step))
        if not (rows.max() <= LARGEST and (lowest := min(lowest, rows.min())) >= -LARGEST):
            row, column = np.argwhere(~(np.abs(rows) <= LARGEST))[0]
            raise _not_finite(features, rows[row, column], start + row, column)
        if lowest >= 0:
            nonzero += int(np.count_nonzero(rows))
        rows = rows.astype(float)
        rows -= origin
        sums += np.einsum("rc->c", rows)
        squares += np.einsum("rc,rc->c", rows, rows)
    shift = sums / features.count
    deviation = np.sqrt(np.maximum(squares / features.count - shift**2, 0))
    return origin + shift, deviation, lowest >= 0 and 2 * nonzero < features.count * features.width


def _measure_sparse(features: Features) -> tuple[Array, Array, bool]:
    matrix, count, width = features.matrix, features.count, features.width
    values, columns = matrix.data.astype(np.float64), matrix.indices
    for at in np.flatnonzero(~(np.abs(values) <= LARGEST))[:1]:
        raise _not_finite(features, values[at], int(np.searchsorted(matrix.indptr, at, "right")) - 1, columns[at])
    origin, zeros = features.rows(slice(1))[0].astype(float), count - np.bincount(columns, minlength=width)
    shifted = values - origin[columns]
    shift = (np.bincount(columns, shifted, width) - zeros * origin) / count
    variance = (np.bincount(columns, shifted**2, width) + zeros * origin**2) / count - shift**2
    return origin + shift, np.sqrt(np.maximum(variance, 0)), bool(values.min(initial=0) >= 0)


def _not_finite(features: Features, value: float, row: int, column: int) -> InputError:
    cause, place = f"{value} is not a finite 32-bit number", f"row {row}, column {column} (from 0)"
    return InputError(cause, "Fill in or clip such values.", file=features.path, place=place)


def _rows_in_cache(features: Features) -> int:
    return 1 + PIECE_VALUES // max(features.width, 1)


def _unless_zero(scale: Array) -> Array:
    return np.where(scale > 0, scale, 1)
