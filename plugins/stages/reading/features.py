"""Reading `features.npy` or `features.npz`, and scaling its rows."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from submitter.stage import InputError

from ..arrays import Array
from ..data_settings import Scaling
from ..table import rows_per_piece

SAVE_AS_MATRIX = "Save a matrix of numbers, one row per node, with numpy.save or scipy.sparse.save_npz."


class Features:
    """A dense or sparse feature matrix, which is read as dense rows a piece at a time."""

    def __init__(self, matrix: Any) -> None:
        """`matrix` is a two-dimensional NumPy array, which may be memory-mapped, or a SciPy CSR matrix."""
        self._matrix = matrix
        self.count: int = matrix.shape[0]
        self.width: int = matrix.shape[1]

    def rows(self, nodes: Array | slice) -> Array:
        rows = self._matrix[nodes]
        return np.asarray(rows.toarray() if sparse.issparse(rows) else rows, np.float64)

    def pieces(self) -> Iterator[tuple[int, Array]]:
        """Yield the matrix in pieces, each with the number of its first row."""
        step = rows_per_piece(self.width)
        return ((start, self.rows(slice(start, start + step))) for start in range(0, self.count, step))


class ScaledFeatures:
    """Scales features as they are read.

    The scaling `rows` gives each row an absolute sum of 1, and `columns` gives each column mean 0 and variance 1.
    """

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
    """Tell whether the features are mostly zero and never negative, as in a bag of words."""
    nonzero = 0
    for _, piece in features.pieces():
        if piece.min() < 0:
            return False
        nonzero += int(np.count_nonzero(piece))
    return 2 * nonzero < features.count * features.width


def _divide(values: Array, scale: Array) -> Array:
    return values / np.where(scale > 0, scale, 1)


def read_features(path: Path) -> Features:
    """Load a feature matrix, and check that it holds only finite numbers."""
    try:
        matrix = _load(path)
    except (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile, zlib.error) as error:
        # NumPy's own message would advise turning pickle on.
        detail = "Python objects and pickles are not loaded" if "pickle" in str(error) else error
        raise InputError(f"not a NumPy or SciPy matrix: {detail}", SAVE_AS_MATRIX, file=path) from error
    if matrix.ndim == 1:
        matrix = matrix.reshape(-1, 1)
    if matrix.ndim != 2 or 0 in matrix.shape or matrix.dtype.kind not in "biuf":
        raise InputError(f"holds {matrix.dtype} values of shape {matrix.shape}", SAVE_AS_MATRIX, file=path)

    features = Features(matrix)
    for start, piece in features.pieces():
        usable = np.abs(piece) <= np.finfo(np.float32).max
        if not usable.all():
            row, column = np.argwhere(~usable)[0]
            cause = f"{piece[row, column]} is not a finite 32-bit number"
            place = f"row {start + row}, column {column} (from 0)"
            raise InputError(cause, "Fill in or clip such values.", file=path, place=place)
    return features


def _load(path: Path) -> Any:
    if not zipfile.is_zipfile(path):
        return np.load(path, mmap_mode="r", allow_pickle=False)
    with np.load(path, allow_pickle=False) as archive:
        if "format" in archive.files:
            matrix = sparse.csr_matrix(sparse.load_npz(path))
            matrix.check_format()
            return matrix
        if len(archive.files) != 1:
            raise ValueError(f"expected one array, found {', '.join(archive.files) or 'none'}")
        return np.asarray(archive[archive.files[0]])
