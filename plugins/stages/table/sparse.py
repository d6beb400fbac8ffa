"""Rows that are mostly zero, kept as their other values."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..arrays import Floats, Int32s, Int64s


@dataclass(frozen=True)
class SparseRows:
    """Rows in compressed sparse row (CSR) form. Within a row, no column is repeated."""

    offsets: Int64s
    columns: Int32s
    values: Floats
    width: int

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def dense(self) -> Floats:
        rows = np.zeros((len(self), self.width), np.float32)
        rows[np.repeat(np.arange(len(self)), np.diff(self.offsets)), self.columns] = self.values
        return rows
