"""One shard of a table, and how the rows of a trainable table are initialised and updated."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numba import types
from numba.extending import register_jitable

from ..arrays import Array, Floats, Int64s, Keys
from ..kernels import ahead, below, derive_key, kernel, mix, prefetch, readonly
from .index import NOT_FOUND, extend_index, find_rows
from .sparse import Selection, SparseRows, merge_rows

FLOAT_STEPS = 1 << 24

_CACHE_LINE_VALUES = 16


@dataclass(frozen=True)
class Embedding:
    """The settings that make a table trainable. Every key then has a row, which starts uniform in ±`scale`."""

    seed: int = 0
    scale: float = 0.01
    optimiser: Literal["adagrad", "sgd"] = "adagrad"
    learning_rate: float = 0.05
    initial_accumulator: float = 1.0
    """For Adagrad. It keeps the first steps of a rare key small."""

    def initial_rows(self, keys: Keys, width: int) -> Floats:
        """Return the keys' initial rows. They depend only on the seed and the key, not on the owner or on timing."""
        return _uniform_rows(keys, np.uint64(derive_key(self.seed)), width, self.scale)

    def state_width(self, width: int) -> int:
        """Return how many numbers the optimiser keeps for each row."""
        return width if self.optimiser == "adagrad" else 0


@kernel(readonly(types.uint64), types.uint64, types.int64, types.float64)
def _uniform_rows(keys: Keys, stream: np.uint64, width: int, scale: float) -> Floats:
    rows = np.empty((len(keys), width), np.float32)
    for index, key in enumerate(keys):
        bits = mix(key) ^ stream
        for column in range(width):
            bits = mix(bits)
            rows[index, column] = scale * (2 * below(bits, FLOAT_STEPS) / FLOAT_STEPS - 1)
    return rows


class MissingKey(LookupError):
    """A key is not in a table of features, or belongs to another rank."""

    def __init__(self, key: int, detail: str = "") -> None:
        super().__init__(f"key {key} is not in the table{detail}")
        self.key = key
        self.detail = detail


class Shard:
    """The rows of one shard. Methods hold a lock and return copies, so the arrays can grow while others read."""

    def __init__(
        self, slots: Keys, rows: Floats, embedding: Embedding | None = None, state: Floats | None = None
    ) -> None:
        self._slots = slots
        self._rows = rows
        self._embedding = embedding
        self._state = np.empty((len(rows), 0), np.float32) if state is None else state
        self._count = len(rows)
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return self._count

    def pull(self, keys: Keys, pulled: Floats, positions: Int64s) -> None:
        """Write the leading columns of each key's row at its position in `pulled`."""
        with self._lock:
            found = find_rows(self._slots, keys)
            if found.min() == NOT_FOUND:
                missing = found == NOT_FOUND
                pulled[positions[missing]] = self._initial_rows(keys[missing])[:, : pulled.shape[1]]
                found, positions = found[~missing], positions[~missing]
            copy_rows(self._rows, found, pulled, positions)

    def preload(self, keys: Keys) -> None:
        """Create the rows that are new, and page in those that are on disk."""
        with self._lock:
            found = self._find_or_add(keys)
            if not self._rows.flags.writeable:
                self._rows[found]

    def push(self, keys: Keys, gradients: Floats) -> None:
        """Apply one step of the optimiser. The gradients of a repeated key are summed first."""
        assert self._embedding is not None
        distinct, inverse = np.unique(keys, return_inverse=True)
        step = _sum_rows(gradients, inverse, len(distinct))
        with self._lock:
            found = self._find_or_add(distinct)
            if not self._rows.flags.writeable:
                self._rows, self._state = self._rows.copy(), self._state.copy()
            if self._embedding.optimiser == "adagrad":
                self._state[found] += step * step
                step /= np.sqrt(self._state[found] + self._embedding.initial_accumulator)
            self._rows[found] -= self._embedding.learning_rate * step

    def snapshot(self) -> dict[str, Array]:
        """Return the arrays to save, by name."""
        with self._lock:
            if self._embedding is None:
                return {"slots": self._slots, "rows": self._rows}
            rows, state = self._rows[: self._count], self._state[: self._count]
            return {"slots": self._slots.copy(), "rows": rows.copy(), "state": state.copy()}

    def _initial_rows(self, keys: Keys) -> Floats:
        if self._embedding is None:
            raise MissingKey(int(keys[0]))
        return self._embedding.initial_rows(keys, self._rows.shape[1])

    def _find_or_add(self, keys: Keys) -> Int64s:
        found = find_rows(self._slots, keys)
        new_keys = np.unique(keys[found == NOT_FOUND])
        if not len(new_keys):
            return found
        new_rows = self._initial_rows(new_keys)
        count = self._count + len(new_keys)
        if count > len(self._rows):
            self._rows, self._state = _enlarged(self._rows, count), _enlarged(self._state, count)
        self._rows[self._count : count] = new_rows
        self._slots = extend_index(self._slots, self._count, new_keys)
        self._count = count
        return find_rows(self._slots, keys)


class SparseShard:
    """The rows of one shard of a sparse table. They never change."""

    def __init__(self, slots: Keys, rows: SparseRows) -> None:
        self._slots, self._rows = slots, rows

    def __len__(self) -> int:
        return len(self._rows)

    def select(self, keys: Keys, positions: Int64s) -> Selection:
        found = find_rows(self._slots, keys)
        if found.min() == NOT_FOUND:
            raise MissingKey(int(keys[found.argmin()]))
        return Selection(self._rows, found, positions)

    def pull(self, keys: Keys, pulled: Floats, positions: Int64s) -> None:
        """Write the leading columns of each key's row at its position in `pulled`."""
        rows = self._copy(keys)
        wanted = rows.columns < pulled.shape[1]
        pulled[positions] = 0
        pulled[np.repeat(positions, np.diff(rows.offsets))[wanted], rows.columns[wanted]] = rows.values[wanted]

    def preload(self, keys: Keys) -> None:
        """Page in the rows that are on disk."""
        self._copy(keys)

    def snapshot(self) -> dict[str, Array]:
        """Return the arrays to save, by name."""
        rows = self._rows
        return {"slots": self._slots, "offsets": rows.offsets, "columns": rows.columns, "values": rows.values}

    def _copy(self, keys: Keys) -> SparseRows:
        return merge_rows([self.select(keys, np.arange(len(keys)))], len(keys), self._rows.width)


def _enlarged(rows: Floats, min_rows: int) -> Floats:
    larger = np.zeros((max(min_rows, 2 * len(rows)), rows.shape[1]), np.float32)
    larger[: len(rows)] = rows
    return larger


@register_jitable
def prefetch_row(values: Floats, start: int, width: int) -> None:
    """Start loading a row's first few cache lines. The processor prefetches the rest by itself."""
    leading = min(width, 4 * _CACHE_LINE_VALUES)
    for column in range(0, leading, _CACHE_LINE_VALUES):
        prefetch(values, start + column)
    prefetch(values, start + leading - 1)


@kernel(readonly(types.float32, 2), readonly(types.int64), types.float32[:, ::1], readonly(types.int64))
def copy_rows(rows: Floats, found: Int64s, pulled: Floats, positions: Int64s) -> None:
    """Copy `rows[found]` to `pulled[positions]`, as many columns as `pulled` has. Bounds are not checked."""
    for index in range(len(found)):
        prefetch_row(rows, ahead(found, index, 32) * rows.shape[1], pulled.shape[1])
        row, position = np.uint64(found[index]), np.uint64(positions[index])
        for column in range(pulled.shape[1]):
            pulled[position, column] = rows[row, column]


@kernel(readonly(types.float32, 2), readonly(types.int64), types.int64)
def _sum_rows(rows: Floats, groups: Int64s, group_count: int) -> Floats:
    sums = np.zeros((group_count, rows.shape[1]), np.float32)
    for index, group in enumerate(groups):
        for column in range(rows.shape[1]):
            sums[group, column] += rows[index, column]
    return sums
