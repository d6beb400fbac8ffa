"""A feature matrix, dense or sparse, served as scaled float32 rows a piece at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse

from .arrays import Array
from .settings import Scaling
from .table import rows_per_piece


class Features:
    def __init__(self, matrix: Any) -> None:
        """`matrix` is a two-dimensional NumPy array, which may be memory-mapped, or a SciPy CSR matrix."""
        self._matrix = matrix
        self.count: int = matrix.shape[0]
        self.width: int = matrix.shape[1]

    def rows(self, nodes: Array | slice) -> Array:
        rows = self._matrix[nodes]
        return np.asarray(rows.toarray() if sparse.issparse(rows) else rows, np.float64)

    def pieces(self) -> Iterator[tuple[int, Array]]:
        step = rows_per_piece(self.width)
        return ((start, self.rows(slice(start, start + step))) for start in range(0, self.count, step))


class ScaledFeatures:
    """`rows` scales each row to an absolute sum of 1; `columns`, each column to mean 0 and variance 1."""

    def __init__(self, features: Features, scaling: Scaling) -> None:
        self._features = features
        if scaling == "auto":
            scaling = "rows" if _looks_like_counts(features) else "columns"
        self.scaling = scaling
        if scaling == "columns":
            self._mean = sum(piece.sum(axis=0) for _, piece in features.pieces()) / features.count
            squares = sum(np.square(piece - self._mean).sum(axis=0) for _, piece in features.pieces())
            self._deviation = np.sqrt(squares / features.count)

    def rows(self, nodes: Array) -> Array:
        rows = self._features.rows(nodes.astype(np.int64))
        if self.scaling == "rows":
            return _divide(rows, np.abs(rows).sum(axis=1, keepdims=True))
        if self.scaling == "columns":
            return _divide(rows - self._mean, self._deviation)
        return rows


def _looks_like_counts(features: Features) -> bool:
    """Mostly zeros and nothing negative, as in a bag of words."""
    nonzero = 0
    for _, piece in features.pieces():
        if piece.min() < 0:
            return False
        nonzero += int(np.count_nonzero(piece))
    return 2 * nonzero < features.count * features.width


def _divide(values: Array, scale: Array) -> Array:
    return values / np.where(scale > 0, scale, 1)
