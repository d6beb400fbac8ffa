"""Turning label cells into what a task learns: classes, amounts or sets of classes."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection

import numpy as np

from submitter.stage import InputError

from ..arrays import Array, Int32s
from ..graph import NO_LABEL, Split
from ..task_helpers import log
from .cells import MISSING, plain_cell
from .header import NUMBER
from .table_file import Column, TableFile

FEW_CLASSES = 20
AMOUNT = re.compile(r"[$€£]?[-+]?[\d.,]*\d([eE][-+]?\d+)? ?[$€£%]?")
SEPARATORS = ("|", ";", ",")
WITHHELD = ("unknown", "unlabelled", "unlabeled", "missing")
SKEWED = 2
"""Amounts are very skewed if their mean is over this many times their median."""


def refuse_doubtful_classes(column: Column, splits: Array) -> None:
    """Ask for the task if the labels of the nodes in a split look like amounts, or like several classes in a cell."""
    is_label = (splits != Split.NONE) & (column.decode(name.lower() in MISSING for name in column.values) == 0)
    names = _names_in(column, is_label)
    for mark in SEPARATORS:
        # `|` always separates classes. Other marks do so in brackets, or if their parts also stand alone.
        joined = {name for name in names if mark in name and not AMOUNT.fullmatch(name)}
        is_list = any(name[0] + name[-1] == "[]" for name in joined)
        stands_alone = any(part in names for name in joined for part in _split_cell(name, mark))
        if joined and (mark == "|" or is_list or stands_alone):
            remedy = "Set `task: multilabel`, or `task: classify` if each such cell is one class."
            rows = column.decode(name in joined for name in column.values) == 1
            column.refuse(rows, "label {!r} looks like several classes".format, remedy)
    if names and all(map(AMOUNT.fullmatch, names)) and not _are_class_numbers(names, int(is_label.sum())):
        cause = f"the labels look like amounts: {len(names):,} different numbers, such as {max(names, key=len)}"
        remedy = "Set `task: regress`, or `task: classify` if each number is a class."
        raise InputError(cause, remedy, file=column.table.path)


def _are_class_numbers(names: Collection[str], rows: int) -> bool:
    """Classes are numbered from 0 or 1 with few gaps, or else they are few and each has several nodes."""
    if not all(re.fullmatch(r"[-+]?\d{1,18}", name) for name in names):
        return False
    numbers, count = list(map(int, names)), len(names)
    is_numbering = abs(min(numbers)) <= 1 and max(numbers) <= 1.25 * count
    if count <= FEW_CLASSES:
        return is_numbering or count <= max(2, rows // 2)
    return is_numbering and count <= rows // 2


def read_classes(column: Column, splits: Array, known: list[str] | None) -> tuple[list[str], Int32s]:
    """Return the class names and each row's class. Only nodes in a split define classes; others may have any label."""
    in_training, in_a_split = _names_in(column, splits == Split.TRAIN), _names_in(column, splits != Split.NONE)
    # Test nodes whose labels are withheld may carry a mark, which no training node has.
    used = in_a_split - {""} - {name for name in in_a_split - in_training if name.lower() in (*MISSING, "-1")}
    classes = _sorted(used) if known is None else known
    if known is None and {"-1", "0"} <= set(classes):
        column.refuse(
            (splits != Split.NONE) & (column.decode(name == "-1" for name in column.values) == 1),
            "label {} could be a class, or mean that the node has none".format,
            "Leave the label empty if the node has none. Otherwise give the class another name.",
        )
    _warn_of_names(classes, used)
    codes = {name: code for code, name in enumerate(classes)}
    return classes, column.decode(codes.get(name, NO_LABEL) for name in column.values)


def read_class_sets(column: Column, known: list[str] | None) -> tuple[list[str], Array]:
    """Return the class names, and a row of 0s and 1s for each cell such as `a|b`."""
    mark = next((mark for mark in SEPARATORS if any(mark in cell for cell in column.values)), None)
    mark = mark or (" " if all(re.fullmatch(r"[\d \[\]]*", cell) for cell in column.values) else "|")
    sets = [None if cell.lower() in MISSING else _split_cell(cell, mark) for cell in column.values]
    used = {name for names in sets for name in names or ()}
    classes = _sorted(used) if known is None else known
    _warn_of_names(classes, used)
    codes = {name: code for code, name in enumerate(classes)}
    rows = np.zeros((len(sets), len(classes)), np.int8)
    for row, names in zip(rows, sets, strict=True):
        if names is None:
            row[:] = NO_LABEL
        else:
            row[[codes[name] for name in names if name in codes]] = 1
    return classes, rows[column.codes]


def read_indicators(table: TableFile, numbers: Array) -> Array:
    """Check a matrix with a column of 0s and 1s for each class. A row that is empty throughout has no label."""
    unlabelled = (np.isnan(numbers) | (numbers == NO_LABEL)).all(axis=1, keepdims=True)
    for row, column in np.argwhere(~((numbers == 0) | (numbers == 1) | unlabelled))[:1]:
        cause = f"{numbers[row, column]:g} does not say whether the node has a class"
        raise table.error(cause, "Write 0 or 1 in each label column, or name just one in `labels.label`.", row)
    return np.where(unlabelled, NO_LABEL, numbers).astype(np.int8)


def transform_amounts(table: TableFile, amounts: Array, transform: str | None, *, advise: bool) -> Array:
    if transform:
        for row in np.flatnonzero(amounts <= 0)[:1]:
            remedy = "Remove `labels.transform`, or leave such labels empty."
            raise table.error(f"{amounts[row]:g} has no logarithm", remedy, row)
        return np.log(amounts).astype(np.float32)
    given = amounts[~np.isnan(amounts)]
    if advise and len(given) and given.min() > 0 and given.mean() > SKEWED * (median := np.median(given)):
        log(
            f"hint: the amounts are very skewed (median {median:g}, largest {given.max():g}). "
            "With `labels: {transform: log}`, their logarithms are learned."
        )
    return amounts.astype(np.float32)


def _names_in(column: Column, rows: Array) -> set[str]:
    return {column.values[code] for code in np.flatnonzero(np.bincount(column.codes[rows]))}


def _split_cell(cell: str, mark: str) -> list[str]:
    parts = (plain_cell(part).strip("'") for part in cell.removeprefix("[").removesuffix("]").split(mark))
    return [part for part in parts if part]


def _sorted(names: set[str]) -> list[str]:
    # Among numbers, "NA" is a missing value. Among words, it may mean North America.
    numbers = {name for name in names if name.lower() not in MISSING}
    if all(map(NUMBER.fullmatch, numbers)):
        return sorted(numbers, key=lambda name: (float(name), name))
    return sorted(names)


def _warn_of_names(classes: list[str], used: set[str]) -> None:
    seen: dict[str, str] = {}
    for name in classes:
        plain = " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".")
        if seen.setdefault(plain, name) != name:
            log(f"warning: labels {seen[plain]!a} and {name!a} look alike, but count as two classes")
    for name in (name for name in classes if name.lower() in (*MISSING, *WITHHELD)):
        log(f"warning: {name!r} counts as a class. If it means that a node has no label, leave those cells empty.")
    if new := sorted(name for name in used - set(classes) if name.lower() not in MISSING):
        log(f"warning: dropped {len(new):,} labels that the model does not know, such as {new[0]!r}")
