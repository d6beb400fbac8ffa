"""A sharded table of float32 rows under uint64 keys."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from numba import types
from numpy.typing import ArrayLike

from .arrays import Array, Floats, Int64s, Keys
from .kernels import below, kernel, mix, readonly
from .storage import FolderReader, FolderWriter

EMPTY = np.uint64(2**64 - 1)
"""Marks a free slot in place of a row number, so that no key is reserved."""
NOT_FOUND = -1
PIECE_BYTES = 32 << 20


class RowSource(Protocol):
    @property
    def width(self) -> int: ...

    def pull(self, keys: ArrayLike) -> Floats:
        """One row per key, in the caller's order."""


class MissingKey(LookupError):
    def __init__(self, key: int, detail: str = "") -> None:
        super().__init__(f"key {key} is not in the table{detail}")
        self.key = key


def locate(keys: ArrayLike, shards: int, ranks: int = 1) -> tuple[Int64s, Int64s]:
    """Each key's owning rank and shard.

    shard = (splitmix64(key) >> 32) * shards >> 32, and rank = shard % ranks. The shard does not depend
    on the rank count, so a saved table loads under any.
    """
    shard = _shards_of(_as_keys(keys), shards)
    return shard % ranks, shard


@dataclass(frozen=True)
class Shard:
    slots: Keys
    """(key, row number) pairs in an open-addressing hash table that is at most half full."""
    rows: Floats


class Table:
    """The shards that one rank owns. Work on a shard is serial; shards run on up to `threads` threads."""

    def __init__(self, shards: Mapping[int, Shard], shard_count: int, width: int, threads: int = 1) -> None:
        self.shard_count = shard_count
        self.width = width
        self._shards = shards
        self._map = map if threads == 1 else ThreadPoolExecutor(threads).map

    def __len__(self) -> int:
        return sum(len(shard.rows) for shard in self._shards.values())

    @classmethod
    def from_rows(cls, keys: ArrayLike, rows: Array, shards: int = 1, threads: int = 1) -> Table:
        keys = _as_keys(keys)
        if rows.ndim != 2 or len(rows) != len(keys):
            raise ValueError(f"{len(keys)} keys need as many rows, not an array of shape {rows.shape}")
        built = {
            number: Shard(_index(keys[positions]), np.ascontiguousarray(rows[positions], np.float32))
            for number, positions in enumerate(_partition(keys, shards))
        }
        return cls(built, shards, rows.shape[1], threads)

    @classmethod
    def load(cls, folder: Path, *, rank: int = 0, ranks: int = 1, threads: int = 1) -> Table:
        """Memory-map the shards that `rank` owns."""
        stored = FolderReader(folder, "table")
        count = stored.facts["shards"]
        owned = {n: Shard(stored[f"slots-{n}"], stored[f"rows-{n}"]) for n in range(rank, count, ranks)}
        return cls(owned, count, stored.facts["width"], threads)

    def save(self, folder: Path) -> None:
        if len(self._shards) < self.shard_count:
            raise ValueError("only a table that holds all its shards can be saved")
        shards = ((shard.slots, [shard.rows]) for _, shard in sorted(self._shards.items()))
        _write(folder, shards, self.shard_count, self.width)

    def pull(self, keys: ArrayLike) -> Floats:
        """One row per key, in the caller's order. Raises `MissingKey`."""
        wanted = _as_keys(keys)
        pulled = np.empty((len(wanted), self.width), np.float32)

        def serve(number: int, positions: Int64s) -> None:
            if not len(positions):
                return
            shard = self._shards.get(number)
            if shard is None:
                raise MissingKey(int(wanted[positions[0]]), f": another rank owns its shard, {number}")
            found = _find(shard.slots, wanted[positions])
            if found.min() == NOT_FOUND:
                raise MissingKey(int(wanted[positions[found.argmin()]]))
            _copy_rows(shard.rows, found, pulled, positions)

        list(self._map(serve, range(self.shard_count), _partition(wanted, self.shard_count)))
        return pulled


def write_table(folder: Path, keys: ArrayLike, rows_of: Callable[[Keys], Array], width: int, shards: int = 1) -> None:
    """Save a table that need not fit in memory: `rows_of` is asked for a few keys at a time."""
    keys = _as_keys(keys)
    step = rows_per_piece(width)

    def pieces(owned: Keys) -> Iterable[Array]:
        return (rows_of(owned[start : start + step]) for start in range(0, len(owned), step))

    keys_by_shard = (keys[positions] for positions in _partition(keys, shards))
    _write(folder, ((_index(owned), pieces(owned)) for owned in keys_by_shard), shards, width)


def rows_per_piece(width: int) -> int:
    return max(1, PIECE_BYTES // (width * np.dtype(np.float32).itemsize))


def _write(folder: Path, shards: Iterable[tuple[Keys, Iterable[Array]]], count: int, width: int) -> None:
    writer = FolderWriter(folder, "table")
    for number, (slots, pieces) in enumerate(shards):
        writer.add(f"slots-{number}", slots)
        writer.add_pieces(f"rows-{number}", pieces, np.float32, (width,))
    writer.finish(shards=count, width=width)


def _as_keys(keys: ArrayLike) -> Keys:
    # Left to itself, NumPy makes floats of a list that has keys on both sides of 2**63.
    array = keys if isinstance(keys, np.ndarray) else np.array(keys, np.uint64)
    if array.ndim != 1 or (array.size and (array.dtype.kind not in "iu" or array.min() < 0)):
        raise ValueError("keys must be a flat sequence of integers from 0 to 2**64 - 1")
    return np.ascontiguousarray(array, np.uint64)


def _partition(keys: Keys, shards: int) -> list[Int64s]:
    """For each shard, the positions of its keys."""
    positions, ends = _sort_by_shard(_shards_of(keys, shards), shards)
    return np.split(positions, ends[:-1])


def _index(keys: Keys) -> Keys:
    slots = np.full((1 << (2 * len(keys)).bit_length(), 2), EMPTY, np.uint64)
    repeated = _insert(slots, keys)
    if repeated != NOT_FOUND:
        raise ValueError(f"key {keys[repeated]} is given twice")
    return slots


@kernel(readonly(types.uint64), types.int64)
def _shards_of(keys: Keys, shards: int) -> Int64s:
    numbers = np.empty(len(keys), np.int64)
    for position, key in enumerate(keys):
        numbers[position] = below(mix(key), shards)
    return numbers


@kernel(readonly(types.int64), types.int64)
def _sort_by_shard(numbers: Int64s, shards: int) -> tuple[Int64s, Int64s]:
    """A counting sort: the positions in shard order, and where each shard's run ends."""
    cursors = np.zeros(shards + 1, np.int64)
    for number in numbers:
        cursors[number + 1] += 1
    for shard in range(shards):
        cursors[shard + 1] += cursors[shard]
    positions = np.empty(len(numbers), np.int64)
    for position, number in enumerate(numbers):
        positions[cursors[number]] = position
        cursors[number] += 1
    return positions, cursors[:shards]


@kernel(types.uint64, types.int64, types.int64)
def _slot(key: np.uint64, probe: int, slot_count: int) -> np.uint64:
    """Linear probing from the hash's low bits, since the high ones chose the shard."""
    return (mix(key) + np.uint64(probe)) & np.uint64(slot_count - 1)


@kernel(types.uint64[:, ::1], readonly(types.uint64))
def _insert(slots: Keys, keys: Keys) -> int:
    """Fill `slots`. Returns the position of the first repeated key, or NOT_FOUND."""
    for row, key in enumerate(keys):
        for probe in range(len(slots)):
            slot = _slot(key, probe, len(slots))
            if slots[slot, 1] == EMPTY:
                slots[slot, 0] = key
                slots[slot, 1] = row
                break
            if slots[slot, 0] == key:
                return row
    return NOT_FOUND


@kernel(readonly(types.uint64, 2), readonly(types.uint64))
def _find(slots: Keys, keys: Keys) -> Int64s:
    """The row numbers of `keys`. EMPTY, read as signed, is NOT_FOUND."""
    found = np.empty(len(keys), np.int64)
    pending = np.arange(len(keys))
    # Each round probes once for every pending key, without a branch, so that the cache misses overlap.
    for probe in range(len(slots)):
        collided = np.empty(len(pending), np.bool_)
        for place, index in enumerate(pending):
            slot = _slot(keys[index], probe, len(slots))
            found[index] = np.int64(slots[slot, 1])
            collided[place] = (slots[slot, 0] != keys[index]) & (slots[slot, 1] != EMPTY)
        count = 0
        for place, index in enumerate(pending):
            pending[count] = index
            count += collided[place]
        if count == 0:
            break
        pending = pending[:count]
    return found


@kernel(readonly(types.float32, 2), readonly(types.int64), types.float32[:, ::1], readonly(types.int64))
def _copy_rows(rows: Floats, found: Int64s, pulled: Floats, positions: Int64s) -> None:
    for index in range(len(found)):
        row, position = np.uint64(found[index]), np.uint64(positions[index])
        for column in range(rows.shape[1]):
            pulled[position, column] = rows[row, column]
