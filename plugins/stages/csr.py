"""Sorting edges into compressed sparse row (CSR) form, in little more memory than the result takes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import pairwise

import numpy as np
from numba import types

from .arrays import Int32s, Int64s
from .kernels import ahead, kernel, prefetch, readonly

EdgeBlocks = Callable[[], Iterable[Int32s]]
"""Goes through the edges anew at each call, in arrays of shape (2, edges): the sources, and then the targets."""
SORT_EDGES = 1 << 13
"""About this many edges are sorted at a time, so that they stay in the CPU's cache."""


def build_csr(blocks: EdgeBlocks, node_count: int, *, directed: bool) -> tuple[Int64s, Int32s]:
    """Return the offsets and the sorted sources of each node's edges, without repeats and self-loops."""

    def directions() -> Iterable[tuple[Int32s, Int32s]]:
        for sources, targets in blocks():
            yield sources, targets
            if not directed:
                yield targets, sources

    # Node v is counted at v + 2, so that v + 1 comes to hold its start, and after the filling its end.
    offsets = np.zeros(node_count + 2, np.int64)
    for sources, targets in directions():
        _count(sources, targets, offsets[2:])
    np.cumsum(offsets, out=offsets)
    neighbours = np.empty(offsets[-1], np.int32)
    for sources, targets in directions():
        _fill(sources, targets, offsets[1:], neighbours)
    return _sort_rows(offsets[:-1], neighbours)


def _sort_rows(offsets: Int64s, neighbours: Int32s) -> tuple[Int64s, Int32s]:
    """Sort each row and drop its repeats, in place. NumPy's sort of many rows at once beats a loop over the rows."""
    cuts = np.searchsorted(offsets, np.arange(0, len(neighbours), SORT_EDGES))
    distinct, kept = np.zeros_like(offsets), 0
    for first, last in pairwise(np.unique([*cuts, len(offsets) - 1]).tolist()):
        keys = _pack(offsets[first : last + 1], neighbours)
        keys.sort()
        kept += _unpack(keys, distinct[first + 1 :], neighbours[kept:])
    return np.cumsum(distinct, out=distinct), neighbours[:kept]


@kernel(readonly(types.int32), readonly(types.int32), types.int64[::1])
def _count(sources: Int32s, targets: Int32s, counts: Int64s) -> None:
    for edge, target in enumerate(targets):
        if not (0 <= target < len(counts) and 0 <= sources[edge] < len(counts)):
            raise IndexError("an edge has a node that is not in the graph")
        prefetch(counts, ahead(targets, edge))
        counts[target] += sources[edge] != target


@kernel(readonly(types.int32), readonly(types.int32), types.int64[::1], types.int32[::1])
def _fill(sources: Int32s, targets: Int32s, ends: Int64s, neighbours: Int32s) -> None:
    for edge, target in enumerate(targets):
        prefetch(ends, ahead(targets, edge))
        prefetch(neighbours, ends[ahead(targets, edge, 48)])
        if sources[edge] != target:
            neighbours[ends[target]] = sources[edge]
            ends[target] += 1


@kernel(readonly(types.int64), readonly(types.int32))
def _pack(offsets: Int64s, neighbours: Int32s) -> Int64s:
    """Return a key for each edge of these rows, with the row in its high half and the neighbour in its low half."""
    keys = np.empty(offsets[-1] - offsets[0], np.int64)
    for row in range(len(offsets) - 1):
        for edge in range(offsets[row], offsets[row + 1]):
            keys[edge - offsets[0]] = row << 32 | neighbours[edge]
    return keys


@kernel(readonly(types.int64), types.int64[::1], types.int32[::1])
def _unpack(keys: Int64s, counts: Int64s, neighbours: Int32s) -> int:
    """Write out the neighbour of each distinct key, and count them by row. Return how many there are."""
    kept, previous = 0, -1
    for key in keys:
        if key != previous:
            neighbours[kept] = key & 0xFFFFFFFF
            counts[key >> 32] += 1
            kept += 1
        previous = key
    return kept
