"""Pulling from dense shards that never change, in the order of the keys and without sorting them by shard.

A pull is bound by the latency of memory. So one kernel finds the rows' addresses, another copies from them, and both
ask for memory well before they need it.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from numba import types
from numpy.typing import NDArray

from ..arrays import Floats, Keys
from ..kernels import ahead, array_at, below, kernel, mix, prefetch, readonly
from .index import EMPTY, find_row, prefetch_slots
from .keys import locate
from .shard import MissingKey, prefetch_row

DIRECT_AFTER_SHARE = 1 / 8
"""Building the direct index reads the whole hash index. So it waits until this share of the rows has been pulled."""
DIRECT_SPREAD = 8
"""The direct index takes keys below this multiple of their count. It is then no larger than the hash index."""

_SLOTS, _SLOT_COUNT, _ROWS, _ROW_COUNT = range(4)
_NO_ADDRESS = 0
_NO_SHARD = np.full((1, 2), EMPTY), np.empty((0, 0), np.float32)


class Gatherer:
    """Copies rows out of shards, given by number as their index and rows. Any number of threads may use it."""

    def __init__(self, shards: Mapping[int, tuple[Keys, Floats]], shard_count: int, width: int) -> None:
        for number, (slots, rows) in shards.items():  # the kernels trust these addresses
            is_index = slots.dtype == np.uint64 and slots.shape[1:] == (2,) and slots.size and slots.flags.c_contiguous
            if not (is_index and rows.dtype == np.float32 and rows.shape[1:] == (width,) and rows.flags.c_contiguous):
                raise ValueError(f"shard {number} does not hold an index and float32 rows of width {width}")
        self._shards = dict(shards)
        every_shard = (shards.get(number, _NO_SHARD) for number in range(shard_count))
        self._layout = np.array(
            [(slots.ctypes.data, len(slots), rows.ctypes.data, len(rows)) for slots, rows in every_shard], np.uint64
        )
        self._row_bytes = np.uint64(width * np.dtype(np.float32).itemsize)
        self._count = sum(len(rows) for _, rows in shards.values())
        self._keys_until_direct = DIRECT_AFTER_SHARE * self._count
        self._direct: NDArray[np.uint32] | None = None
        """For keys that are small numbers, as node numbers are: each key's row in its shard plus one, or else zero."""

    def pull_into(self, rows: Floats, keys: Keys) -> None:
        """Fill `rows` with the leading columns of the keys' rows. The caller has checked its shape."""
        self._keys_until_direct -= len(keys)
        if self._keys_until_direct < 0:
            self._keys_until_direct = np.inf
            self._direct = self._build_direct_index()
        if self._direct is None:
            addresses = _look_up_hashed(self._layout, keys, self._row_bytes)
        else:
            addresses = _look_up_directly(self._layout, self._direct, keys, self._row_bytes)
        if (copied := _copy_from(addresses, rows)) < len(keys):
            shard = int(locate(keys[copied:][:1], len(self._layout))[1][0])
            raise MissingKey(int(keys[copied]), "" if shard in self._shards else other_ranks_shard(shard))

    def _build_direct_index(self) -> NDArray[np.uint32] | None:
        if self._count >= 2**32 - 1:
            return None
        direct = np.zeros(DIRECT_SPREAD * self._count + 1, np.uint32)  # pages that stay zero take no memory
        return direct if all(_add_directly(direct, slots) for slots, _ in self._shards.values()) else None


def other_ranks_shard(number: int) -> str:
    """Return the detail of a `MissingKey` whose shard this rank does not hold."""
    return f": another rank owns its shard, {number}"


@kernel(types.uint32[::1], readonly(types.uint64, 2))
def _add_directly(direct: NDArray[np.uint32], slots: Keys) -> bool:
    """Copy a hash index into a direct one, whose last element stays zero. Return False if a key is too large."""
    last = np.uint64(len(direct) - 1)
    for slot in range(len(slots)):
        # No branch skips the free slots, since it would be mispredicted half the time. EMPTY + 1 is zero.
        key, row = slots[slot, 0], slots[slot, 1]
        if (key >= last) & (row != EMPTY):
            return False
        direct[min(key, last)] = row + np.uint64(1)
    return True


@kernel(readonly(types.uint64, 2), types.int64, types.uint64, types.uint64)
def _address(layout: Keys, shard: int, row: np.uint64, row_bytes: np.uint64) -> np.uint64:
    is_found = row < layout[shard, _ROW_COUNT]
    return np.uint64(layout[shard, _ROWS] + row * row_bytes) if is_found else np.uint64(_NO_ADDRESS)


@kernel(readonly(types.uint64, 2), readonly(types.uint32), readonly(types.uint64), types.uint64)
def _look_up_directly(layout: Keys, direct: NDArray[np.uint32], keys: Keys, row_bytes: np.uint64) -> Keys:
    addresses = np.empty(len(keys), np.uint64)
    for position, key in enumerate(keys):
        prefetch(direct, np.int64(ahead(keys, position, 64)))
        row = np.uint64(direct[min(key, np.uint64(len(direct) - 1))]) - np.uint64(1)
        addresses[position] = _address(layout, int(below(mix(key), len(layout))), row, row_bytes)
    return addresses


@kernel(readonly(types.uint64, 2), types.int64)
def _slots_of(layout: Keys, shard: int) -> Keys:
    return array_at(layout[shard, _SLOTS], (np.int64(layout[shard, _SLOT_COUNT]), 2), np.uint64)


@kernel(readonly(types.uint64, 2), readonly(types.uint64), types.uint64)
def _look_up_hashed(layout: Keys, keys: Keys, row_bytes: np.uint64) -> Keys:
    addresses = np.empty(len(keys), np.uint64)
    for position, key in enumerate(keys):
        later = ahead(keys, position, 48)
        prefetch_slots(_slots_of(layout, int(below(mix(later), len(layout)))), later)
        shard = int(below(mix(key), len(layout)))
        addresses[position] = _address(layout, shard, find_row(_slots_of(layout, shard), key), row_bytes)
    return addresses


@kernel(readonly(types.uint64), types.float32[:, ::1])
def _copy_from(addresses: Keys, pulled: Floats) -> int:
    """Copy rows up to the first that has no address, and return how many there were."""
    width = pulled.shape[1]
    for position, address in enumerate(addresses):
        if address == _NO_ADDRESS:
            return position
        prefetch_row(array_at(ahead(addresses, position, 32), width, np.float32), 0, width)
        row = array_at(address, width, np.float32)
        for column in range(width):
            pulled[position, column] = row[column]
    return len(addresses)
