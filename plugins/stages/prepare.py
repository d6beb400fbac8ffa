"""The `prepare` stage: read or generate a graph, and store it for the other stages."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from submitter.stage import Task

from .arguments import PrepareArgs
from .features import Features, ScaledFeatures
from .graph import FEATURES_FOLDER, GRAPH_FOLDER, Graph, Split
from .log import log
from .planted import planted_graph
from .reading.folder import read_graph_folder
from .table import write_table


def prepare(args: PrepareArgs, task: Task) -> None:
    if args.data:
        folder = Path(args.data).expanduser()
        graph, features = read_graph_folder(folder, directed=args.directed, seed=args.seed)
    else:
        log(f"no data given: using a generated graph with planted communities (seed {args.seed})")
        graph, matrix = planted_graph(args.seed, directed=args.directed)
        features = Features(matrix)
    scaled = ScaledFeatures(features, args.scaling)
    nodes = np.arange(features.count, dtype=np.uint64)
    write_table(task.out / FEATURES_FOLDER, nodes, scaled.rows, features.width, args.shards)
    graph.save(task.out / GRAPH_FOLDER)
    _describe(graph, directed=args.directed)
    log(f"{features.width:,} features in {args.shards} shards, scaling: {scaled.scaling}")


def _describe(graph: Graph, *, directed: bool) -> None:
    adjacency = graph.adjacency
    edges = len(adjacency.sources) // (1 if directed else 2)
    isolated = np.count_nonzero(np.diff(adjacency.offsets) == 0)
    log(
        f"{adjacency.node_count:,} nodes ({isolated:,} without neighbours), "
        f"{edges:,} distinct {'directed' if directed else 'undirected'} edges"
    )
    sizes = np.bincount(graph.splits, minlength=len(Split))
    log(
        f"{len(graph.classes):,} classes; {sizes[Split.TRAIN]:,} training, "
        f"{sizes[Split.VAL]:,} validation and {sizes[Split.TEST]:,} test nodes"
    )
