"""A hash index from uint64 keys to row numbers. Its (key, row) slots use open addressing, and are at most half full."""

from __future__ import annotations

import numpy as np
from numba import types

from ..arrays import Int64s, Keys
from ..kernels import ahead, kernel, mix, prefetch, readonly

EMPTY = np.uint64(2**64 - 1)
"""Marks a free slot in place of a row number, so that no key is reserved."""
NOT_FOUND = -1


def build_index(keys: Keys) -> Keys:
    """Build an index in which `keys[n]` has row `n`."""
    slots = np.full((1 << (2 * len(keys)).bit_length(), 2), EMPTY, np.uint64)
    repeated = _insert(slots, keys, 0)
    if repeated != NOT_FOUND:
        raise ValueError(f"key {keys[repeated]} is given twice")
    return slots


def extend_index(slots: Keys, count: int, new_keys: Keys) -> Keys:
    """Add distinct new keys to an index of `count` keys. It is changed in place if it has room."""
    if slots.flags.writeable and 2 * (count + len(new_keys)) < len(slots):
        _insert(slots, new_keys, count)
        return slots
    used = slots[slots[:, 1] != EMPTY]
    old_keys = np.empty(count, np.uint64)
    old_keys[used[:, 1]] = used[:, 0]
    return build_index(np.concatenate([old_keys, new_keys]))


@kernel(types.uint64, types.int64, types.int64)
def _slot(key: np.uint64, probe: int, slot_count: int) -> np.uint64:
    """Return the slot for a linear probe. It uses the hash's low bits, since the high bits choose the shard."""
    return (mix(key) + np.uint64(probe)) & np.uint64(slot_count - 1)


@kernel(readonly(types.uint64, 2), types.uint64)
def prefetch_slots(slots: Keys, key: np.uint64) -> None:
    """Start loading a key's slot and the next three. They seldom all lie in one cache line."""
    first = 2 * np.int64(_slot(key, 0, len(slots)))
    prefetch(slots, first)
    prefetch(slots, first + 7)


@kernel(types.uint64[:, ::1], readonly(types.uint64), types.int64)
def _insert(slots: Keys, keys: Keys, first_row: int) -> int:
    """Insert keys into `slots`. Return the position of the first repeated key, or NOT_FOUND."""
    for row, key in enumerate(keys):
        prefetch_slots(slots, ahead(keys, row, 48))
        for probe in range(len(slots)):
            slot = _slot(key, probe, len(slots))
            if slots[slot, 1] == EMPTY:
                slots[slot, 0] = key
                slots[slot, 1] = first_row + row
                break
            if slots[slot, 0] == key:
                return row
    return NOT_FOUND


@kernel(readonly(types.uint64, 2), types.uint64)
def find_row(slots: Keys, key: np.uint64) -> np.uint64:
    """Return a key's row number, or EMPTY."""
    for probe in range(len(slots)):
        slot = _slot(key, probe, len(slots))
        if slots[slot, 0] == key or slots[slot, 1] == EMPTY:
            return np.uint64(slots[slot, 1])
    return EMPTY


@kernel(readonly(types.uint64, 2), readonly(types.uint64))
def find_rows(slots: Keys, keys: Keys) -> Int64s:
    """Return each key's row number. A missing key gives NOT_FOUND, which is EMPTY read as a signed number."""
    found = np.empty(len(keys), np.int64)
    for position, key in enumerate(keys):
        prefetch_slots(slots, ahead(keys, position, 48))
        found[position] = np.int64(find_row(slots, key))
    return found
