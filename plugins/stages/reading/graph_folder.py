"""Finding the files of a graph folder, and combining them into a graph."""

from __future__ import annotations

from pathlib import Path

from submitter.stage import InputError

from ..graph import Adjacency, Graph, encode_ids
from .columns import read_columns
from .features import Features, read_features
from .labels import label_nodes
from .layout import Schema
from .nodes import NODE_HEADINGS, index_from_list, infer_index

EDGES = Schema(
    {
        "src": ("source", "from", "srcid", "sourceid", "fromnodeid", "node1", "id1"),
        "dst": ("target", "to", "dest", "destination", "dstid", "targetid", "tonodeid", "node2", "id2"),
    }
)
LABELS = Schema(
    {
        "node": NODE_HEADINGS,
        "label": ("class", "category", "target", "y"),
        "split": ("set", "subset", "partition"),
    }
)
TEXT_ENDINGS = tuple(f"{kind}{compression}" for kind in (".csv", ".tsv", ".txt") for compression in ("", ".gz"))
MATRIX_ENDINGS = (".npy", ".npz")
CONTENTS = "A graph folder holds edges.csv, labels.csv, and features.npy or features.npz."


def read_graph_folder(folder: Path, *, directed: bool, seed: int) -> tuple[Graph, Features]:
    edges_path = _require(folder, "edges", TEXT_ENDINGS)
    labels_path = _require(folder, "labels", TEXT_ENDINGS)
    features = read_features(_require(folder, "features", MATRIX_ENDINGS))
    columns = read_columns(labels_path, LABELS)
    edges = read_columns(edges_path, EDGES)
    if nodes_path := _find(folder, "nodes", TEXT_ENDINGS):
        index = index_from_list(nodes_path, features.count)
    else:
        index = infer_index(columns["node"], list(edges.values()), features.count)

    known = label_nodes(columns, index.rows(columns["node"]), features.count, seed)
    sources, targets = index.rows(edges["src"]), index.rows(edges["dst"])
    adjacency = Adjacency.from_edges(sources, targets, features.count, directed=directed)
    return Graph(adjacency, known.labels, known.splits, known.classes, encode_ids(index.ids)), features


def _require(folder: Path, stem: str, endings: tuple[str, ...]) -> Path:
    path = _find(folder, stem, endings)
    if path is None:
        raise InputError(f"there is no {stem}{endings[0]}", CONTENTS, file=folder)
    return path


def _find(folder: Path, stem: str, endings: tuple[str, ...]) -> Path | None:
    names = {stem + ending for ending in endings}
    try:
        found = sorted(path for path in folder.iterdir() if path.name.lower() in names)
    except OSError as error:
        remedy = f"Set `data` to a graph folder. {CONTENTS}"
        raise InputError(str(error.strerror), remedy, file=folder.absolute()) from error
    if len(found) > 1:
        cause = f"both {found[0].name} and {found[1].name} could hold the {stem}"
        raise InputError(cause, "Keep one of them.", file=folder)
    return found[0] if found else None
