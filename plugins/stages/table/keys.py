"""Table keys, and the shard and rank that each belongs to."""

from __future__ import annotations

from itertools import pairwise

import numpy as np
from numba import types
from numpy.typing import ArrayLike

from ..arrays import Int64s, Keys
from ..kernels import below, kernel, mix, readonly


def as_keys(keys: ArrayLike) -> Keys:
    """Check keys, and convert them to a uint64 array."""
    # Without a dtype, NumPy converts a list that has keys on both sides of 2**63 to floats.
    array = keys if isinstance(keys, np.ndarray) else np.array(keys, np.uint64)
    if array.ndim != 1 or (array.size and array.dtype.kind != "u" and (array.dtype.kind != "i" or array.min() < 0)):
        raise ValueError("keys must be a flat sequence of integers from 0 to 2**64 - 1")
    return np.ascontiguousarray(array.view(np.uint64) if array.dtype == np.int64 else array, np.uint64)


def locate(keys: ArrayLike, shards: int, ranks: int = 1) -> tuple[Int64s, Int64s]:
    """Return each key's rank and shard.

    shard = (splitmix64(key) >> 32) * shards >> 32, and rank = shard % ranks. The shard does not depend on the number of
    ranks, so a saved table can be loaded by any number of them.
    """
    shard = _shards_of(as_keys(keys), shards)
    return shard % ranks, shard


def partition(keys: Keys, shards: int, ranks: int | None = None) -> list[Int64s]:
    """Return the positions of the keys that belong to each shard, or to each rank if `ranks` is given."""
    if (ranks or shards) == 1:
        return [np.arange(len(keys))]
    numbers = _shards_of(keys, shards)
    if ranks:
        numbers = (np.arange(shards) % ranks)[numbers]
    positions, ends = _sort_by_shard(numbers, ranks or shards)
    return [positions[start:end] for start, end in pairwise([0, *ends.tolist()])]


@kernel(readonly(types.uint64), types.int64)
def _shards_of(keys: Keys, shards: int) -> Int64s:
    numbers = np.empty(len(keys), np.int64)
    for position, key in enumerate(keys):
        numbers[position] = below(mix(key), shards)
    return numbers


@kernel(readonly(types.int64), types.int64)
def _sort_by_shard(numbers: Int64s, shards: int) -> tuple[Int64s, Int64s]:
    """Sort positions by shard with a counting sort. Return them, and the index at which each shard's positions end."""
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
