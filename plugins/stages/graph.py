"""A prepared graph: its edges, and each node's id, label and split."""

from __future__ import annotations

import json
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

import numpy as np
from numba import types

from .arrays import Array, Int32s, Int64s
from .data_settings import TaskName
from .kernels import ahead, kernel, prefetch, readonly
from .storage import FolderReader, FolderWriter

NO_LABEL = -1
GRAPH_FOLDER = "graph"
FEATURES_FOLDER = "features"


class Split(IntEnum):
    """The part of the data that a node belongs to."""

    NONE = 0
    TRAIN = 1
    VAL = 2
    TEST = 3


@dataclass(frozen=True)
class Adjacency:
    """The edges in compressed sparse row (CSR) form.

    The in-neighbours of node `v` are `sources[offsets[v]:offsets[v + 1]]`. They are distinct, and never include `v`.
    """

    offsets: Int64s
    sources: Int32s

    @property
    def node_count(self) -> int:
        return len(self.offsets) - 1

    def degrees(self, nodes: Int32s) -> Int64s:
        return _degrees(self.offsets, nodes)

    @classmethod
    def from_edges(cls, sources: Array, targets: Array, node_count: int, *, directed: bool) -> Adjacency:
        from .csr import build_csr  # loads kernels that only `prepare` needs

        edges = np.array([sources, targets], np.int32)
        return cls(*build_csr(lambda: [edges], node_count, directed=directed))


@dataclass(frozen=True)
class Links:
    """Pairs of nodes to predict links between, as arrays of shape (pairs, 2)."""

    present: Int32s
    absent: Int32s
    """As many pairs that are not linked. Training has none, since it draws its own."""


@dataclass(frozen=True)
class Graph:
    """A prepared graph. Nodes are numbered from 0, and a node's number is its key in the feature table."""

    adjacency: Adjacency
    labels: Array
    """For `classify`, a class number or NO_LABEL. For `regress`, a float32 or NaN. For `multilabel`, an int8 row with
    0 or 1 for each class, or NO_LABEL throughout. For `link`, NO_LABEL."""
    splits: Array
    classes: list[str]
    encoded_ids: Array
    """The user's node ids, kept as bytes because only the predictions need them."""
    generated: bool = False
    identity: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Changes each time the graph is prepared, so that a checkpoint of an earlier graph is not resumed."""
    task: TaskName = "classify"
    transform: str | None = None
    """With "log", `labels` holds the natural logarithms of the user's amounts."""
    directed: bool = False
    links: Mapping[Split, Links] = field(default_factory=dict)
    """For `link`, the pairs of each split. `adjacency` then holds only the training edges."""

    @property
    def labelled(self) -> Array:
        """Whether each node has a label."""
        return has_label(self.labels, self.task)

    def nodes_in(self, split: Split) -> Int32s:
        """Return the nodes of a split that have a label."""
        return np.flatnonzero((self.splits == split) & self.labelled).astype(np.int32)

    def node_ids(self) -> list[str]:
        return list(json.loads(self.encoded_ids.tobytes()))

    def save(self, folder: Path) -> None:
        writer = FolderWriter(folder, "graph")
        writer.add("offsets", self.adjacency.offsets)
        writer.add("sources", self.adjacency.sources)
        writer.add("labels", self.labels)
        writer.add("splits", self.splits)
        writer.add("ids", self.encoded_ids)
        for split, links in self.links.items():
            writer.add(f"links-{split.name.lower()}", links.present)
            writer.add(f"non-links-{split.name.lower()}", links.absent)
        facts = ("classes", "generated", "identity", "task", "transform", "directed")
        writer.finish(**{name: getattr(self, name) for name in facts})

    @classmethod
    def load(cls, folder: Path) -> Graph:
        stored = FolderReader(folder, "graph")
        adjacency = Adjacency(stored["offsets"], stored["sources"])
        links = {
            split: Links(stored[f"links-{split.name.lower()}"], stored[f"non-links-{split.name.lower()}"])
            for split in (Split.TRAIN, Split.VAL, Split.TEST)
            if stored.facts.get("task") == "link"
        }
        labels, splits = stored["labels"], stored["splits"]
        return cls(adjacency, labels, splits, encoded_ids=stored["ids"], links=links, **stored.facts)


def has_label(labels: Array, task: TaskName | None) -> Array:
    """Tell for each node whether it has a label. `labels` are as in `Graph.labels`."""
    is_given = ~np.isnan(labels) if task == "regress" else labels != NO_LABEL
    return np.asarray(is_given.reshape(len(labels), -1).any(axis=1))


@kernel(readonly(types.int64), readonly(types.int32))
def _degrees(offsets: Int64s, nodes: Int32s) -> Int64s:
    degrees = np.empty(len(nodes), np.int64)
    for position, node in enumerate(nodes):
        if not 0 <= node < len(offsets) - 1:
            raise IndexError("a batch has a node that is not in the graph")
        prefetch(offsets, ahead(nodes, position))
        degrees[position] = offsets[node + 1] - offsets[node]
    return degrees


def encode_ids(ids: list[str]) -> Array:
    return np.frombuffer(json.dumps(ids).encode(), np.uint8)
