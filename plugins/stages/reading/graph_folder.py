"""Reading the files of a graph, and combining them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np

from submitter.stage import InputError

from ..arrays import Int32s
from ..csr import build_csr
from ..data_settings import NONE, EdgesFile, FeaturesFile, LabelsFile, PrepareArgs, is_none
from ..graph import Adjacency, Graph, Links, Split
from ..links import split_links, training_adjacency
from ..task_helpers import log
from .edges import Edges
from .features import Targets, read_features
from .ids import Ids
from .labels import Goal, LabelRows, Labels
from .matrices import FeatureColumns, Features
from .node_index import NodeIndex, index_of_all, index_of_rows, read_node_list, refuse_doubtful_header
from .sources import Sources
from .splits import read_ogb_splits


@dataclass(frozen=True)
class Like:
    """The data that a model was trained on, which new data must match."""

    graph: Graph
    columns: FeatureColumns


def read_graph(args: PrepareArgs, like: Like | None = None, *, scratch: Path) -> tuple[Graph, Features]:
    """Read the graph that the arguments describe. `scratch` is a folder for temporary files."""
    sources, ids, goal = Sources(args), Ids(), _goal(args, like)
    directed = args.directed or bool(like and like.graph.directed)
    edges_path = sources.find("edges", required=True)
    assert edges_path  # the settings refuse `edges: none`
    rows = None if goal.task == "link" else _read_label_rows(args, sources, ids, required=like is None)
    features = _read_features(args, sources, ids, rows, like, scratch)
    with TemporaryFile(dir=scratch) as spool:
        edges = Edges(edges_path, args.edges or EdgesFile(), ids, spool, for_links=goal.task == "link")
        index = _number_nodes(args, sources, ids, features, rows, edges)
        known = _label_nodes(args, sources, rows, index, goal) if rows else Labels.none(index.count, goal)
        if like:  # nothing is held out of new data
            edges.splits = np.broadcast_to(np.uint8(Split.TRAIN), edges.count)
        adjacency, links = _sort_edges(edges, index, goal, directed=directed, seed=args.seed)
    graph = Graph(
        adjacency,
        known.labels,
        known.splits,
        known.classes,
        ids.stored(index.codes),
        task=goal.task or "classify",
        transform=goal.transform,
        directed=directed,
        links=links,
    )
    return graph, features or Features(np.empty((index.count, 0), np.float32))


def _goal(args: PrepareArgs, like: Like | None) -> Goal:
    if like:
        return Goal(like.graph.task, like.graph.transform, like.graph.classes)
    if args.edges and args.edges.split and args.task != "link":
        raise InputError("only link prediction splits the edges", "Set `task: link`.", place="edges.split")
    transform = args.labels.transform if args.labels else None
    return Goal("regress" if transform else args.task, transform)


def _read_label_rows(args: PrepareArgs, sources: Sources, ids: Ids, *, required: bool) -> LabelRows | None:
    settings = args.labels or LabelsFile()
    if not required and settings.file and not Path(args.locate(settings.file)).exists():
        log(f"there is no {settings.file}, so no node has a label")
        return None
    if (path := sources.find("labels", required=required)) is None:
        if required:
            raise InputError("this task needs labels", "Name their file, or set `task: link`.", place="labels")
        return None
    if sources.is_ogb(path):
        settings = settings.model_copy(update={"node": NONE, "split": NONE})
    try:
        return LabelRows(path, settings, ids)
    except InputError as error:
        if required:
            raise
        log(f"warning: no labels are read from {path}: {error.cause}")  # such as a node table without its label column
        return None


def _read_features(
    args: PrepareArgs, sources: Sources, ids: Ids, rows: LabelRows | None, like: Like | None, scratch: Path
) -> Features | None:
    if like and not like.columns.width:
        return None
    if (path := sources.find("features", required=True)) is None:
        if like:
            raise InputError("the model was trained with features", "Name their file.", place="features")
        return None
    settings = args.features or FeaturesFile()
    taken = rows.columns if rows and path.samefile(rows.table.path) else []
    if taken and args.labels and not settings.node:
        settings = settings.model_copy(update={"node": args.labels.node})
    if sources.is_ogb(path):
        settings = settings.model_copy(update={"node": NONE})
    targets = Targets(taken, rows.headings if rows else [])
    return read_features(path, settings, ids, like=like.columns if like else None, targets=targets, scratch=scratch)


def _number_nodes(
    args: PrepareArgs, sources: Sources, ids: Ids, features: Features | None, rows: LabelRows | None, edges: Edges
) -> NodeIndex:
    """Decide which nodes there are, and their order: that of the feature rows, if there are any."""
    labelled = rows.codes if rows else None
    in_order = rows.count if rows and labelled is None else None
    count = features.count if features else sources.ogb_count or edges.node_count or in_order
    if features and features.ids is not None:
        name = Path(features.path).name
        remedy = (
            f"Correct the id, or add it to {name}. If its ids are in another column or in none, set `features.node`."
        )
        index = NodeIndex(ids, features.ids, f"those of {name}", remedy)
    elif path := sources.find("nodes", required=False):
        codes = read_node_list(path, args.nodes.array if args.nodes else None, ids, count)
        index = NodeIndex(ids, codes, f"in the order of {path.name}", f"Correct the id, or add it to {path.name}.")
    elif count:
        index = index_of_rows(ids, count, labelled, rows.table.path.name if rows else "")
    else:
        index = _index_of_all(args, ids, rows, edges)
    if edges.node_count not in (None, index.count):
        cause = f"an adjacency matrix of {edges.node_count:,} nodes, where the other files have {index.count:,}"
        raise InputError(cause, "Give it a row and a column for each node.", file=edges.table.path)
    return index


def _index_of_all(args: PrepareArgs, ids: Ids, rows: LabelRows | None, edges: Edges) -> NodeIndex:
    """Any word can be a node now, so check that a header with unknown headings is not taken for a row."""

    def blocks() -> Iterator[Int32s]:
        return chain(edges.codes(), [rows.codes] if rows and rows.codes is not None else [])

    if not (args.edges and args.edges.src):
        refuse_doubtful_header(edges.table, next(edges.codes())[:, 0], blocks, "`edges.src` and `edges.dst`")
    if rows and rows.codes is not None and not (args.labels and args.labels.node):
        refuse_doubtful_header(rows.table, rows.codes[:1], blocks, "`labels.node` and `labels.label`")
    return index_of_all(ids, blocks())


def _label_nodes(args: PrepareArgs, sources: Sources, rows: LabelRows, index: NodeIndex, goal: Goal) -> Labels:
    name = args.labels.split if args.labels else None
    folder = None if is_none(name) or rows.codes is not None else sources.ogb_splits
    return rows.label_nodes(index, goal, args.seed, read_ogb_splits(folder, name, index.count) if folder else None)


def _sort_edges(
    edges: Edges, index: NodeIndex, goal: Goal, *, directed: bool, seed: int
) -> tuple[Adjacency, dict[Split, Links]]:
    links, others = {}, "repeated" if directed else "repeated or reversed"
    if goal.task == "link":
        links = split_links(
            np.hstack(list(edges.nodes(index))), edges.splits, index.count, directed=directed, seed=seed
        )
        adjacency = training_adjacency(links, index.count, directed=directed)
        kept = sum(len(part.present) for part in links.values())
        others += "" if edges.splits is None or edges.splits.all() else " or in no split"
    else:
        adjacency = Adjacency(*build_csr(lambda: edges.nodes(index), index.count, directed=directed))
        kept = len(adjacency.sources) // (1 if directed else 2)
    log(f"dropped {edges.loops:,} self-loops, and {edges.count - edges.loops - kept:,} edges that are {others}")
    return adjacency, links
