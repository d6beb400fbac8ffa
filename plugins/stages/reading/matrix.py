"""Reading `features.npy` or `features.npz`."""

from __future__ import annotations

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from submitter.stage import InputError

from ..features import Features

SAVE_AS_MATRIX = "Save a matrix of numbers, one row per node, with numpy.save or scipy.sparse.save_npz."


def read_features(path: Path) -> Features:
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
