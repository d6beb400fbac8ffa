"""Reading each node's class and split from the labels file."""

from __future__ import annotations

import unicodedata
from dataclasses import dataclass

import numpy as np

from submitter.stage import InputError

from ..arrays import Array, Int32s
from ..graph import NO_LABEL, Split
from ..task_helpers import log
from .columns import Column
from .layout import NUMBER

MISSING_NUMBER = frozenset({"na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?", "-"})
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), Split.TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev"), Split.VAL),
    **dict.fromkeys(("test", "testing"), Split.TEST),
    **dict.fromkeys(("", "unlabelled", "unlabeled", "unused", *MISSING_NUMBER), Split.NONE),
}
UNKNOWN_SPLIT = -1
HELD_OUT_SHARE = 0.2


@dataclass(frozen=True)
class Labels:
    classes: list[str]
    labels: Int32s
    splits: Array


def label_nodes(columns: dict[str, Column], nodes: Int32s, node_count: int, seed: int) -> Labels:
    """Give every node its class and split. `nodes` holds the node number for each row of `columns`."""
    label, split = columns["label"], columns.get("split")
    row_splits = _read_splits(split) if split else np.full(len(nodes), Split.TRAIN)
    classes, row_labels = _read_classes(label, row_splits != Split.NONE)
    labels = np.full(node_count, NO_LABEL, np.int32)
    splits = np.full(node_count, Split.NONE, np.uint8)
    labels[nodes], splits[nodes] = row_labels, row_splits
    columns["node"].refuse(
        (labels[nodes] != row_labels) | (splits[nodes] != row_splits),
        "node {!r} is listed again with another label or split".format,
        "Keep one line for each node.",
    )

    unlabelled = (labels == NO_LABEL) & (splits != Split.NONE)
    splits[unlabelled] = Split.NONE
    if split is None:
        _draw_split(splits, seed)
        log(f"{label.path.name} has no split column: drew 60% train, 20% val and 20% test (seed {seed})")
    elif unlabelled.any():
        log(f"warning: {unlabelled.sum():,} nodes have no label, and are left out of their split")
    for needed in (Split.TRAIN, Split.VAL, Split.TEST):
        if needed not in splits:
            remedy = "Mark labelled nodes as train, val and test; or drop the split column, to draw a split."
            raise InputError(f"no labelled node is in split {needed.name.lower()!r}", remedy, file=label.path)
    return Labels(classes, labels, splits)


def _read_splits(column: Column) -> Int32s:
    splits = column.decode(SPLIT_NAMES.get(name.lower(), UNKNOWN_SPLIT) for name in column.values)
    column.refuse(splits == UNKNOWN_SPLIT, "unknown split {!r}".format, "Use train, val, test or none.")
    return splits


def _read_classes(column: Column, in_a_split: Array) -> tuple[list[str], Int32s]:
    """Return the class names and each row's class. Only nodes in a split define classes; others may have any label."""
    names = column.values
    used = {names[code] for code in np.unique(column.codes[in_a_split])} - {""}
    # Among numbers, "NA" is a missing value. Among words, it may mean North America.
    numbers = {name for name in used if name.lower() not in MISSING_NUMBER}
    classes = sorted(numbers, key=lambda name: (float(name), name)) if _all_numbers(numbers) else sorted(used)
    if "-1" in classes and "0" in classes:
        column.refuse(
            in_a_split & (column.decode(name == "-1" for name in names) == 1),
            "label {} could be a class, or mean that the node has none".format,
            "Leave the label empty if the node has none. Otherwise give the class another name.",
        )
    _warn_of_lookalikes(classes)
    codes = {name: code for code, name in enumerate(classes)}
    return classes, column.decode(codes.get(name, NO_LABEL) for name in names)


def _warn_of_lookalikes(classes: list[str]) -> None:
    seen: dict[str, str] = {}
    for name in classes:
        plain = " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".")
        if seen.setdefault(plain, name) != name:
            log(f"warning: labels {seen[plain]!a} and {name!a} look alike, but count as two classes")


def _all_numbers(names: set[str]) -> bool:
    return all(map(NUMBER.fullmatch, names))


def _draw_split(splits: Array, seed: int) -> None:
    """Move a random share of the labelled nodes to validation, and as many to test."""
    labelled = np.random.default_rng(seed).permutation(np.flatnonzero(splits))
    count = max(1, round(len(labelled) * HELD_OUT_SHARE))
    splits[labelled[:count]] = Split.VAL
    splits[labelled[count : 2 * count]] = Split.TEST
