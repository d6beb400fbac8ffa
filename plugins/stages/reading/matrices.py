"""Loading NumPy and SciPy files, and the feature matrix that any kind of file becomes."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from submitter.stage import InputError

from ..arrays import Array, Int32s
from .header import Layout
from .table_file import TableFile, some_of
from .tables import ArrayTable, open_table

JSON_ENDINGS = (".json", ".json.gz")
MATRIX_ENDINGS = (".npy", ".npz")
SAVE_AS_MATRIX = "Save a matrix of numbers with numpy.save or scipy.sparse.save_npz."


@dataclass(frozen=True)
class FeatureColumns:
    """The columns of the features that a model was trained on."""

    width: int
    names: list[str]
    lists: str | None


@dataclass(frozen=True)
class Features:
    matrix: Any
    """A two-dimensional NumPy array, which may be memory-mapped, or a SciPy CSR matrix that is mostly zero."""
    path: Path | str = ""
    ids: Int32s | None = None
    """The code of each row's node id, if the file has ids."""
    names: list[str] = field(default_factory=list)
    """The names of the columns, if the file has any."""
    lists: str | None = None
    """How the lists of a JSON map were read."""
    order: Array | None = None
    """Each node's row, if a dense matrix has them in another order."""

    @property
    def count(self) -> int:
        return int(self.matrix.shape[0])

    @property
    def width(self) -> int:
        return int(self.matrix.shape[1])

    @property
    def is_sparse(self) -> bool:
        return is_sparse(self.matrix)

    def rows(self, nodes: Array | slice) -> Array:
        """Return some rows as a dense array of floats, which may be a view."""
        nodes = nodes if self.order is None else self.order[nodes]
        # `take` is faster than indexing, but would first copy a matrix in any other layout.
        can_take = not (self.is_sparse or isinstance(nodes, slice)) and self.matrix.flags.c_contiguous
        rows = self.matrix.take(nodes, axis=0) if can_take else self.matrix[nodes]
        return np.asarray(rows.toarray() if self.is_sparse else rows, np.float32 if rows.dtype == np.float32 else float)


def is_sparse(matrix: Any) -> bool:
    return not isinstance(matrix, np.ndarray)


def compact(matrix: Any) -> Any:
    """Return a SciPy matrix in CSR form without repeated entries, or as an array if most of it is filled."""
    matrix = matrix.tocsr()
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return matrix if 2 * matrix.nnz < matrix.shape[0] * matrix.shape[1] else matrix.toarray()


def open_data(path: Path, array: str | None, setting: str, find_layout: Callable[[list[str]], Layout]) -> Any:
    """Open a file as a `TableFile`, or else as a matrix. An archive of equally long vectors is a table."""
    if path.name.lower().endswith(JSON_ENDINGS):
        raise InputError(f"JSON is read only for features, not for {setting}", "Save it as CSV or Parquet.", file=path)
    if path.suffix.lower() not in MATRIX_ENDINGS:
        return open_table(path, find_layout)
    try:
        loaded = _load(path, array, setting)
    except (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile, zlib.error) as error:
        # NumPy's own message would advise turning pickle on.
        detail = "Python objects and pickles are not loaded" if "pickle" in str(error) else error
        raise InputError(f"not a NumPy or SciPy matrix: {detail}", SAVE_AS_MATRIX, file=path) from error
    if isinstance(loaded, TableFile):
        return loaded
    if loaded.ndim not in (1, 2) or 0 in loaded.shape or loaded.dtype.kind not in "biufUS":
        raise InputError(f"holds {loaded.dtype} values of shape {loaded.shape}", SAVE_AS_MATRIX, file=path)
    return loaded.reshape(-1, 1) if loaded.ndim == 1 else loaded


def _load(path: Path, array: str | None, setting: str) -> Any:
    if not zipfile.is_zipfile(path):
        return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
    with np.load(path, allow_pickle=False) as archive:
        names = archive.files
        if "format" in names:
            from scipy import sparse  # slow to import

            matrix = sparse.csr_matrix(sparse.load_npz(path))
            matrix.check_format()
            return matrix
        if array in names or (len(names) == 1 and not array):
            return np.asarray(archive[array or names[0]])
        columns = [np.asarray(archive[name]) for name in names if not array]
    if len({column.shape for column in columns}) == 1 and all(c.ndim == 1 and c.size for c in columns):
        return ArrayTable(path, columns, names)
    cause = f"expected {f'the array {array!r}' if array else 'one array'}, found {some_of(names) or 'none'}"
    raise InputError(cause, f"Name the array to read in `{setting}.array`.", file=path)
