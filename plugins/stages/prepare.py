"""The `prepare` stage: read or generate a graph, and store it for the other stages."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from submitter.stage import Task

from .arrays import Floats
from .graph import FEATURES_FOLDER, GRAPH_FOLDER, Adjacency, Graph, Split, encode_ids
from .graph_settings import PrepareArgs
from .reading.features import Features, ScaledFeatures
from .reading.graph_folder import read_graph_folder
from .table import write_table
from .task_helpers import log

COMMUNITIES = 6
MEMBERS = 500
EDGES_PER_NODE = 4
SHARE_INSIDE = 0.7
"""Of the edges, those drawn within a community. The rest join any two nodes."""
WIDTH = 32
SIGNAL = 0.25
"""The spread of the communities' centres against noise of 1: too weak to classify a node by itself."""
SPLIT_SHARES = {Split.NONE: 0.4, Split.TRAIN: 0.1, Split.VAL: 0.2, Split.TEST: 0.3}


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


def planted_graph(seed: int, *, directed: bool) -> tuple[Graph, Floats]:
    random = np.random.default_rng(seed)
    count = COMMUNITIES * MEMBERS
    labels = np.repeat(np.arange(COMMUNITIES, dtype=np.int32), MEMBERS)
    targets = np.repeat(np.arange(count), EDGES_PER_NODE)
    fellows = labels[targets] * MEMBERS + random.integers(MEMBERS, size=len(targets))
    anyone = random.integers(count, size=len(targets))
    sources = np.where(random.random(len(targets)) < SHARE_INSIDE, fellows, anyone)
    centres = random.normal(scale=SIGNAL, size=(COMMUNITIES, WIDTH))
    features = centres[labels] + random.normal(size=(count, WIDTH))
    graph = Graph(
        Adjacency.from_edges(sources, targets, count, directed=directed),
        labels,
        splits=random.choice(list(SPLIT_SHARES), count, p=list(SPLIT_SHARES.values())).astype(np.uint8),
        classes=[f"community-{number}" for number in range(COMMUNITIES)],
        encoded_ids=encode_ids([str(node) for node in range(count)]),
        generated=True,
    )
    return graph, features.astype(np.float32)
