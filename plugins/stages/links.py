"""Holding edges out of a graph for link prediction, and drawing pairs of nodes that are not linked."""

from __future__ import annotations

import numpy as np

from submitter.stage import InputError

from .arrays import Array, Int32s, Int64s
from .graph import Adjacency, Links, Split
from .task_helpers import log

HELD_OUT_SHARES = {Split.VAL: 0.05, Split.TEST: 0.10}


def split_links(edges: Int32s, splits: Array | None, nodes: int, *, directed: bool, seed: int) -> dict[Split, Links]:
    """Share out the distinct `edges`, of shape (2, edges), as their `splits` say or else at random.

    An edge and its reverse go to the same split, since either would give the other away.
    """
    random = np.random.default_rng(seed)
    not_a_loop = edges[0] != edges[1]
    sources, targets = edges[:, not_a_loop].astype(np.int64)
    pairs, pair_of_edge = np.unique(_pair_keys(sources, targets, nodes), return_inverse=True)
    if splits is None:
        pair_splits = _draw_splits(len(pairs), random)
        log(f"held out 5% of the edges for validation and 10% for test (seed {seed})")
    else:
        pair_splits = np.zeros(len(pairs), np.uint8)
        np.maximum.at(pair_splits, pair_of_edge, splits[not_a_loop])
        if moved := np.count_nonzero(pair_splits[pair_of_edge] != splits[not_a_loop]):
            log(f"warning: {moved:,} edges, or their reverses, are also in a later split, and count only there")
    keys = pairs
    if directed:
        keys, first = np.unique(sources * nodes + targets, return_index=True)
        pair_splits = pair_splits[pair_of_edge[first]]
    train, val, test = (keys[pair_splits == split] for split in (Split.TRAIN, Split.VAL, Split.TEST))
    if not len(train):
        raise InputError("no edge is left for training", "Give more edges, or mark some as train.", place="edges")
    absent = _draw_absent(len(val) + len(test), pairs, nodes, random)
    parts = {
        Split.TRAIN: (train, absent[:0]),
        Split.VAL: (val, absent[: len(val)]),
        Split.TEST: (test, absent[len(val) :]),
    }
    return {split: Links(*(_as_pairs(keys, nodes) for keys in part)) for split, part in parts.items()}


def training_adjacency(links: dict[Split, Links], nodes: int, *, directed: bool) -> Adjacency:
    sources, targets = links[Split.TRAIN].present.T
    return Adjacency.from_edges(sources, targets, nodes, directed=directed)


def _pair_keys(sources: Int64s, targets: Int64s, nodes: int) -> Int64s:
    keys: Int64s = np.minimum(sources, targets) * nodes + np.maximum(sources, targets)
    return keys


def _as_pairs(keys: Int64s, nodes: int) -> Int32s:
    return np.stack(np.divmod(keys, nodes), axis=1).astype(np.int32)


def _draw_splits(count: int, random: np.random.Generator) -> Array:
    splits = np.full(count, Split.TRAIN, np.uint8)
    val, test = (max(1, round(count * share)) for share in HELD_OUT_SHARES.values())
    splits[:val], splits[val : val + test] = Split.VAL, Split.TEST
    return random.permutation(splits)


def _draw_absent(count: int, linked: Int64s, nodes: int, random: np.random.Generator) -> Int64s:
    """Draw distinct pairs that are not among the sorted keys `linked`, in either direction."""
    free = nodes * (nodes - 1) // 2 - len(linked)
    if free < count:
        cause = f"only {free:,} pairs of nodes are not linked, and validation and test need {count:,}"
        raise InputError(cause, "Hold out fewer edges, with a column that `edges.split` names.", place="edges")
    absent = np.empty(0, np.int64)
    while len(absent) < count:
        drawn = np.concatenate([absent, random.integers(nodes * nodes, size=2 * count)])
        sources, targets = np.divmod(drawn, nodes)
        keys, first = np.unique(_pair_keys(sources, targets, nodes), return_index=True)
        is_free = linked[np.searchsorted(linked, keys) % len(linked)] != keys
        absent = drawn[np.sort(first[is_free & (sources != targets)[first]])[:count]]
    return absent
