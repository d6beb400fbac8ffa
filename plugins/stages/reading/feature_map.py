"""Reading features from a JSON map of nodes."""

from __future__ import annotations

import json
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped]

from submitter.stage import InputError, decode_text

from ..arrays import Array
from ..task_helpers import log
from .ids import Ids
from .matrices import FeatureColumns, Features, compact
from .node_index import refuse_repeats
from .text import open_bytes

MAX_WIDTH = 1 << 26
FORMS = 'Map each node to a list of feature numbers or words, to a vector, or to a map such as {"age": 31}.'


class _Pairs(list[tuple[str, Any]]):
    """A JSON object, with any repeated keys."""


def read_feature_map(path: Path, lists: str | None, ids: Ids, like: FeatureColumns | None) -> Features:
    """Read a map whose values are vectors, lists of the features that a node has, or maps from feature to value."""
    nodes, entries = zip(*_load(path), strict=True)
    codes = ids.encode(pa.chunked_array([nodes], pa.string()))
    refuse_repeats(ids, codes, path, lambda row: f"entry {row + 1}")
    rows = [entry if isinstance(entry, list) else [] if entry is None else [entry] for entry in entries]
    offsets = np.cumsum([0, *map(len, rows)])
    items, values = list(chain.from_iterable(rows)), None

    def refuse(is_bad: list[bool] | Array, cause: str) -> None:
        for at in np.flatnonzero(is_bad)[:1]:
            node = nodes[int(np.searchsorted(offsets, at, "right")) - 1]
            raise InputError(f"{str(items[at])[:80]} {cause}", FORMS, file=path, place=f"node {node!r}")

    if not items:
        raise InputError("no node has features", "Set `features: none` to learn embeddings instead.", file=path)
    if isinstance(items[0], tuple):
        refuse([type(item) is not tuple or not _is_number(item[1]) for item in items], "is not a name with a number")
        items, values = map(list, zip(*items, strict=True))
    names: list[str] = []
    if isinstance(items[0], str):
        refuse([type(item) is not str for item in items], "is not text, as the first feature is")
        names = like.names if like and like.names else sorted(set(items))
        positions = {name: position for position, name in enumerate(names)}
        columns, width, lists = np.array([positions.get(name, len(names)) for name in items]), len(names), None
    else:
        refuse([not _is_number(item) for item in items], "is not a finite 32-bit number")
        numbers = np.array(items, np.float64)
        is_index = (numbers >= 0) & (numbers < MAX_WIDTH) & (numbers % 1 == 0)
        lists = lists or (like and like.lists) or _guess_lists(rows, entries, bool(is_index.all()), path)
        if lists == "vectors":
            for node, row in zip(nodes, rows, strict=True):
                if len(row) != len(rows[0]):
                    cause = f"{len(row)} values, where the first node has {len(rows[0])}"
                    raise InputError(cause, "Give every vector the same length.", file=path, place=f"node {node!r}")
            log(f"{path}: {len(rows):,} nodes, each with a vector")
            return Features(numbers.reshape(len(rows), -1), path, codes, lists=lists)
        refuse(~is_index, f"is not a feature number from 0 to {MAX_WIDTH - 1:,}")
        columns, width = numbers.astype(np.int64), like.width if like else int(numbers.max()) + 1
    log(f"{path}: {len(rows):,} nodes, each with the {'names' if names else 'numbers'} of its features")
    return Features(_sparse_matrix(offsets, columns, values, width), path, codes, names, lists)


def _load(path: Path) -> _Pairs:
    with open_bytes(path) as file:
        try:
            pairs = json.loads(decode_text(file.read()), object_pairs_hook=_Pairs)
        except (ValueError, RecursionError) as error:
            raise InputError(f"not JSON ({error})", "Save it as JSON in UTF-8.", file=path) from None
    if not (isinstance(pairs, _Pairs) and pairs):
        raise InputError("expected a map from nodes to their features", FORMS, file=path)
    return pairs


def _is_number(item: object) -> bool:
    return isinstance(item, int | float) and abs(item) <= 3.4e38


def _guess_lists(rows: list[list[Any]], entries: tuple[Any, ...], may_be_indices: bool, path: Path) -> str:
    """Vectors have one length. Indices are whole numbers, which a row does not repeat."""
    if len(set(map(len, rows))) > 1:
        return "indices" if may_be_indices else "vectors"
    is_scalar = not isinstance(entries[0], list)
    if is_scalar or not may_be_indices or any(len(set(row)) < len(row) or float in map(type, row) for row in rows):
        return "vectors"
    cause = f"every list has {len(rows[0]):,} whole numbers, which could be feature numbers or a vector"
    raise InputError(cause, "Set `features.lists` to indices or to vectors.", file=path)


def _sparse_matrix(offsets: Array, columns: Array, values: list[float] | None, width: int) -> Any:
    """Without `values`, a feature that a node has is 1. Columns from `width` on are dropped."""
    from scipy import sparse  # slow to import

    if unknown := np.count_nonzero(columns >= width):
        log(f"warning: dropped {unknown:,} values of features that the model does not know")
    data = np.ones(len(columns), bool) if values is None else np.array(values, np.float64)
    matrix = sparse.csr_matrix((data, np.minimum(columns, width), offsets), (len(offsets) - 1, width + 1))
    return compact(matrix[:, :width])
