"""Reading or drawing the split that each node or edge is in."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped]

from submitter.stage import InputError

from ..arrays import Array
from ..graph import Split
from ..task_helpers import log
from .cells import MISSING
from .header import Layout
from .table_file import Column, numbers_in, some_of
from .tables import TEXT_ENDINGS, open_table

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), Split.TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev"), Split.VAL),
    **dict.fromkeys(("test", "testing"), Split.TEST),
    **dict.fromkeys(("unlabelled", "unlabeled", "unused", *MISSING), Split.NONE),
}
UNKNOWN = -1
HELD_OUT_SHARE = 0.2


def split_of(name: str) -> int:
    return SPLIT_NAMES.get(name.lower(), UNKNOWN)


def may_be_splits(cells: Iterable[str]) -> bool:
    """Tell whether most cells that are not empty name a split."""
    splits = [split for split in map(split_of, cells) if split != Split.NONE]
    return 2 * splits.count(UNKNOWN) <= len(splits)


def read_splits(column: Column, other_remedy: str) -> Array:
    splits = column.decode(map(split_of, column.values))
    column.refuse(splits == UNKNOWN, "unknown split {!r}".format, f"Use train, val, test or none.{other_remedy}")
    return splits.astype(np.uint8)


def draw_splits(labelled: Array, seed: int) -> Array:
    """Put a random share of the labelled nodes in validation, as many in test, and the rest in training."""
    splits = np.where(labelled, Split.TRAIN, Split.NONE).astype(np.uint8)
    order = np.random.default_rng(seed).permutation(np.flatnonzero(labelled))
    count = max(1, round(len(order) * HELD_OUT_SHARE))
    splits[order[:count]] = Split.VAL
    splits[order[count : 2 * count]] = Split.TEST
    return splits


def read_ogb_splits(folder: Path, name: str | None, count: int) -> Array:
    """Read `NAME/train.csv.gz` and its like in OGB's `split` folder, which list node numbers."""
    schemes = sorted(path.name for path in folder.glob("[!.]*") if path.is_dir())
    if name not in schemes and (name or len(schemes) != 1):
        cause = f"no split is called {name!r}" if name else f"found {len(schemes)} splits"
        raise InputError(cause, f"Set `labels.split` to one of {some_of([*schemes, 'none'])}.", file=folder)
    folder /= name or schemes[0]
    splits = np.zeros(count, np.uint8)
    for path in sorted(folder.iterdir()):
        if (split := split_of(path.name.partition(".")[0])) > 0 and path.name.lower().endswith(TEXT_ENDINGS):
            nodes = read_whole_numbers(path, count)
            for row in np.flatnonzero(splits[nodes])[:1]:
                raise InputError(f"node {nodes[row]} is in two splits", "Keep it in one.", file=path)
            splits[nodes] = split
    log(f"{folder}: the split")
    return splits


def read_whole_numbers(path: Path, limit: int) -> Array:
    """Read a list of numbers below `limit`, one a line."""
    table = open_table(path, lambda _: Layout(",", 0, 1))
    numbers = numbers_in(table, 0, table.read({0: pa.float64()})[0])
    for row in np.flatnonzero(~((numbers >= 0) & (numbers < limit) & (numbers % 1 == 0)))[:1]:
        raise table.error(f"{numbers[row]:.12g} is out of range", f"Write a whole number from 0 to {limit - 1}.", row)
    return numbers.astype(np.int64)
