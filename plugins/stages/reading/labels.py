"""Reading the labels file: which columns hold what, and each node's label and split."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped]

from submitter.stage import InputError

from ..arrays import Array
from ..data_settings import LabelsFile, TaskName, is_none
from ..graph import NO_LABEL, Split, has_label
from ..task_helpers import log
from . import targets
from .cells import MISSING, TRUTH, plain_cell
from .header import Schema, plain_heading
from .ids import Ids, id_type
from .matrices import is_sparse, open_data
from .node_index import NODE_HEADINGS, NodeIndex
from .splits import draw_splits, may_be_splits, read_splits, split_of
from .table_file import Column, TableFile, numbers_in, some_of
from .tables import ArrayTable

LABELS = Schema(
    {
        "node": NODE_HEADINGS,
        "label": ("label", "class", "category", "target", "y"),
        "split": ("split", "set", "subset", "partition"),
    }
)


@dataclass(frozen=True)
class Goal:
    """What the labels are read for. `classes` are those of a trained model, if the data is new data for it."""

    task: TaskName | None
    transform: str | None
    classes: list[str] | None = None


@dataclass(frozen=True)
class Labels:
    classes: list[str]
    labels: Array
    splits: Array

    @classmethod
    def none(cls, count: int, goal: Goal) -> Labels:
        classes = goal.classes or []
        return cls(classes, _unlabelled(count, goal.task, len(classes)), np.zeros(count, np.uint8))


class LabelRows:
    """The rows of the labels file. Without a node column, there is a row for each node in order."""

    def __init__(self, path: Path, settings: LabelsFile, ids: Ids) -> None:
        named = {"node": settings.node, "label": next(iter(settings.label), None), "split": settings.split}
        absent = {role for role, name in named.items() if role != "label" and is_none(name)}
        named = {role: name for role, name in named.items() if role not in absent}
        table = open_data(path, settings.array, "labels", LABELS.named(named).find_layout)
        if not isinstance(table, TableFile):
            table = ArrayTable(path, (table.toarray() if is_sparse(table) else table).T)
            absent |= {"node", "split"} - {role for role, name in named.items() if name}
        self.table: TableFile = table
        found = {role: at for role, at in table.find(LABELS, named, "labels").items() if role not in absent}
        label = [table.position(name, "labels.label") for name in settings.label]
        self._split = [] if "split" in absent else _split_columns(table, found, label, "node" not in absent)
        self._node, self._label = _node_and_label(table, found, label, self._split, "node" not in absent)
        types = dict.fromkeys([*self._label, *self._split], pa.string())
        if len(self._label) > 1:
            types |= dict.fromkeys(self._label, pa.float64())
        self._cells = table.read(types | {node: id_type(table, node) for node in self._node})
        self.count = len(self._cells[self._label[0]])
        self.codes = ids.encode(self._cells[self._node[0]]) if self._node else None
        self._splits = self._read_splits(is_named="split" in found)
        if self._splits is None:  # a column that began empty is no split after all, so it could be the labels
            _node_and_label(table, found, label, [], "node" not in absent)
        self._ids = ids
        table.log_columns(self.count, {"node": self._node, "label": self._label, "split": self._split})

    @property
    def columns(self) -> list[int]:
        """The columns that must not be taken for features."""
        return [*self._label, *self._split]

    @property
    def headings(self) -> list[str]:
        """The headings of the label columns, except those such as `0` or `y`, which a feature may have too."""
        names = (plain_heading(self.table.names[at]) for at in self._label if self.table.header)
        return [name for name in names if len(name) > 1 and not name.isdecimal()]

    def _read_splits(self, *, is_named: bool) -> Array | None:
        table = self.table
        if not is_named and self._split and _mask_split(table.names[self._split[0]]) > 0:
            masks = np.array([numbers_in(table, at, self._cells[at]) > 0 for at in self._split])
            for row in np.flatnonzero(masks.sum(axis=0) > 1)[:1]:
                raise table.error("the node is in two splits", "Keep it in one.", row)
            return np.asarray(np.dot([_mask_split(table.names[at]) for at in self._split], masks), np.uint8)
        for at in self._split:
            column = Column.of(table, self._cells[at])
            splits = column.decode(map(split_of, column.values))
            if is_named or np.count_nonzero(splits > 0) > np.count_nonzero(splits < 0):
                self._split = [at]
                return read_splits(column, " If this column is not the split, set `labels.split: none`.")
        self._split = []
        return None

    def label_nodes(self, index: NodeIndex, goal: Goal, seed: int, node_splits: Array | None) -> Labels:
        """Give every node its label and split. `node_splits` is a split that another file has."""
        path, is_new_data = self.table.path, goal.classes is not None
        if self.codes is None and self.count != index.count:
            remedy = "Give it a row for each node, or a column of node ids that `labels.node` names."
            raise InputError(f"{self.count:,} labels for {index.count:,} nodes", remedy, file=path)
        nodes = np.arange(self.count, dtype=np.int32) if self.codes is None else index.nodes(self.codes, self.table)
        given = self._splits if node_splits is None else node_splits[nodes]
        row_splits = np.full(self.count, Split.TRAIN, np.uint8) if given is None else given
        classes, row_labels = self._read_labels(goal, row_splits)
        labels, splits = _unlabelled(index.count, goal.task, len(classes)), np.zeros(index.count, np.uint8)
        labels[nodes], splits[nodes] = row_labels, row_splits
        differs = splits[nodes] != row_splits
        if goal.task == "multilabel":  # each of a node's classes may have a row of its own
            repeated = np.bincount(nodes)[nodes] > 1
            np.maximum.at(labels, nodes[repeated], row_labels[repeated])
        else:
            differs |= ~np.isclose(labels[nodes], row_labels, rtol=0, atol=0, equal_nan=True)
        for row in np.flatnonzero(differs)[:1]:
            cause = f"node {self._ids.text(index.codes[nodes[row]])!r} is listed again with another label or split"
            remedy = "Keep one line for each node. If a node can have several classes, set `task: multilabel`."
            raise self.table.error(cause, remedy, row)
        labelled = has_label(labels, goal.task)
        if is_new_data:
            return Labels(classes, labels, np.zeros_like(splits) if given is None else splits)
        return Labels(classes, labels, _checked_splits(None if given is None else splits, labelled, seed, path))

    def _read_labels(self, goal: Goal, splits: Array) -> tuple[list[str], Array]:
        table, first = self.table, self._label[0]
        if len(self._label) > 1:
            return self._read_label_matrix(goal)
        cells = self._cells[first]
        if goal.task == "regress":
            amounts = numbers_in(table, first, cells)
            return [], targets.transform_amounts(table, amounts, goal.transform, advise=goal.classes is None)
        column = Column.of(table, cells)
        if isinstance(table, ArrayTable) and {"-1", "0"} <= set(column.values):
            log(f"{table.path.name}: -1 is taken to mean that a node has no label")  # an array has no empty cells
            column = Column(table, ["" if name == "-1" else name for name in column.values], column.codes)
        if goal.task == "multilabel":
            return targets.read_class_sets(column, goal.classes)
        if goal.task is None:
            targets.refuse_doubtful_classes(column, splits)
        return targets.read_classes(column, splits, goal.classes)

    def _read_label_matrix(self, goal: Goal) -> tuple[list[str], Array]:
        table, positions = self.table, self._label
        names = [table.names[at] if table.header else str(number) for number, at in enumerate(positions)]
        remedy = "Set `task: multilabel` if a node can have several classes, or name one column in `labels.label`."
        if goal.task not in ("multilabel", "classify"):
            raise table.error(f"there are {len(names):,} label columns: {some_of(names)}", remedy)
        if goal.classes is not None:
            if not set(goal.classes) <= set(names):
                raise table.error("the label columns differ from the model's", "Set `labels: none`.")
            positions, names = [positions[names.index(name)] for name in goal.classes], goal.classes
        rows = targets.read_indicators(table, np.stack([numbers_in(table, at, self._cells[at]) for at in positions], 1))
        if goal.task == "multilabel":
            return names, rows
        for row in np.flatnonzero(rows.sum(axis=1) > 1)[:1]:
            raise table.error("the node has several classes", remedy, row)
        return names, np.where(rows.max(axis=1) > 0, rows.argmax(axis=1), NO_LABEL)


def _split_columns(table: TableFile, found: dict[str, int], label: list[int], may_have_ids: bool) -> list[int]:
    """Return the column of the split, or its masks, or else the columns whose first cells could be splits."""
    if "split" in found:
        return [found["split"]]
    spare = table.others([*found.values(), *label])
    needed = (may_have_ids and "node" not in found) + ("label" not in found)
    return (
        [at for at in spare if _mask_split(table.names[at]) > 0]
        or [at for at in spare[:needed] if spare[needed:] and min(map(split_of, table.sample[at])) > 0]
        or [at for at in spare[needed:] if may_be_splits(table.sample[at])]
    )


def _node_and_label(
    table: TableFile, found: dict[str, int], label: list[int], split: list[int], may_have_ids: bool
) -> tuple[list[int], list[int]]:
    """Return the node column, if there is one, and the label columns. `label` has those that the user named."""
    spare = table.others([*found.values(), *label, *split])
    has_room = len(spare) + (not table.names[0]) > ("label" not in found)
    starts_with_flags = len(table.sample[0]) > 2 and _is_binary(table.sample[0])
    has_ids = "node" in found or (may_have_ids and has_room and not starts_with_flags)
    # Several columns of 0s and 1s are the labels, unless another is called so. `y` may just follow `x`.
    heading = plain_heading(table.names[found["label"]]) if "label" in found else None
    if not label and heading in (None, "y"):
        ids = found.get("node", 0) if has_ids else None
        flags = [at for at in table.others(split) if at != ids and _is_binary(table.sample[at])]
        several = flags if has_ids or table.header else spare
        if len(several) > 1 and found.get("label", several[0]) in several:
            label, found, spare = several, found | {"label": several[0]}, [at for at in spare if at not in several]
    positions = table.complete(found, ["node", "label"] if has_ids else ["label"], spare)
    if positions is None:
        cause = f"cannot tell which of the columns {some_of(table.names)} to read"
        raise table.error(cause, "Name them in `labels.node` and `labels.label`.")
    return [positions["node"]] if has_ids else [], label or [positions["label"]]


def _checked_splits(splits: Array | None, labelled: Array, seed: int, path: Path) -> Array:
    if splits is None:
        splits = draw_splits(labelled, seed)
        log(f"{path.name} has no split column: drew 60% train, 20% val and 20% test (seed {seed})")
    elif (unlabelled := ~labelled & (splits == Split.TRAIN)).any():
        splits[unlabelled] = Split.NONE
        log(f"warning: {unlabelled.sum():,} training nodes have no label, and are left out of their split")
    if Split.TRAIN not in splits:
        remedy = "Label more nodes and mark some as train; or drop the split column, to draw a split."
        raise InputError("no labelled node is in split 'train'", remedy, file=path)
    for split, effect in ((Split.VAL, "the last epoch is kept"), (Split.TEST, "there is no test score")):
        if not labelled[splits == split].any():
            log(f"no labelled node is in split {split.name.lower()!r}, so {effect}")
    return splits


def _unlabelled(count: int, task: TaskName | None, class_count: int) -> Array:
    if task == "regress":
        return np.full(count, np.nan, np.float32)
    return (
        np.full((count, class_count), NO_LABEL, np.int8) if task == "multilabel" else np.full(count, NO_LABEL, np.int32)
    )


def _mask_split(heading: str) -> int:
    """Return the split of a column such as `train_mask`, as PyG and DGL name them."""
    name = plain_heading(heading)
    return split_of(name.removesuffix("mask")) if name.endswith("mask") else Split.NONE


def _is_binary(cells: list[str]) -> bool:
    values = {TRUTH.get(cell, cell) for cell in map(plain_cell, map(str.lower, cells))} - MISSING - {"-1"}
    return bool(values) and values <= {"0", "1"}
