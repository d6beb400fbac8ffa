"""The `prepare` stage: read or generate a graph, and store it for the other stages."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from submitter.stage import Task

from .arrays import Floats
from .data_settings import PrepareArgs
from .graph import FEATURES_FOLDER, GRAPH_FOLDER, Adjacency, Graph, Split, encode_ids
from .reading.features import Features, ScaledFeatures
from .reading.graph_folder import read_graph_folder
from .table import write_table
from .task_helpers import log

# The generated graph.
COMMUNITIES = 6
MEMBERS = 500
EDGES_PER_NODE = 4
SHARE_INSIDE = 0.7
"""The share of edges that are drawn within a community. The rest join any two nodes."""
WIDTH = 32
SIGNAL = 0.25
"""The spread of the communities' mean features. The noise is 1, so a node's own features cannot classify it."""
SPLIT_SHARES = {Split.NONE: 0.4, Split.TRAIN: 0.1, Split.VAL: 0.2, Split.TEST: 0.3}


def prepare(args: PrepareArgs, task: Task) -> None:
    if args.data:
        folder = Path(args.data).expanduser()
        graph, features = read_graph_folder(folder, directed=args.directed, seed=args.seed)
    else:
        log(f"no data given: using a generated graph of {COMMUNITIES} communities (seed {args.seed})")
        graph, matrix = generate_graph(args.seed, directed=args.directed)
        features = Features(matrix)
    scaled = ScaledFeatures(features, args.scaling)
    nodes = np.arange(features.count, dtype=np.uint64)
    write_table(task.out / FEATURES_FOLDER, nodes, scaled.rows, features.width, args.shards)
    graph.save(task.out / GRAPH_FOLDER)
    _log_summary(graph, directed=args.directed)
    log(f"{features.width:,} features in {args.shards} shards, scaling: {scaled.scaling}")


def _log_summary(graph: Graph, *, directed: bool) -> None:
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


def generate_graph(seed: int, *, directed: bool) -> tuple[Graph, Floats]:
    """Generate a graph of communities and its features, for trying the pipeline without data."""
    random = np.random.default_rng(seed)
    count = COMMUNITIES * MEMBERS
    labels = np.repeat(np.arange(COMMUNITIES, dtype=np.int32), MEMBERS)
    targets = np.repeat(np.arange(count), EDGES_PER_NODE)
    same_community = labels[targets] * MEMBERS + random.integers(MEMBERS, size=len(targets))
    any_node = random.integers(count, size=len(targets))
    sources = np.where(random.random(len(targets)) < SHARE_INSIDE, same_community, any_node)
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
